"""What the primitives that take one step after another must return."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ._data import Array
from ._reference_optional import OPTIONAL, cell_parts


def _recurrent_forward(x: Array, *operands: Array, cell: str, reverse: bool) -> tuple[Any, ...]:
    input_weight, hidden_weight, input_bias, hidden_bias, h, c, *lengths = operands
    y, last_h, last_c = OPTIONAL["recurrent"](x, *operands, cell=cell, reverse=reverse)
    size, (kind, gate, squash) = h.shape[1], cell_parts(cell)
    gates, before, extra = np.zeros((*x.shape[:2], len(input_bias))), 0 * y, 0 * y
    for step in reversed(range(len(x))) if reverse else range(len(x)):
        a, r = x[step] @ input_weight.T + input_bias, h @ hidden_weight.T + hidden_bias
        gates[step], before[step] = gate(a + r), h
        third, reset = slice(2 * size, 3 * size), gates[step, :, :size]
        if kind == "lstm":
            gates[step, :, third], extra[step] = squash(a + r)[:, third], c
        elif kind == "gru":
            extra[step] = r[:, third]
            gates[step, :, third] = squash(a[:, third] + reset * r[:, third])
        elif kind == "gru_reset_first":
            extra[step] = reset * h
            recalled = extra[step] @ hidden_weight[third].T + hidden_bias[third]
            gates[step, :, third] = squash(a[:, third] + recalled)
        else:
            gates[step] = squash(a + r)
        live = [(each > step).astype(int) for each in lengths]
        _, h, c = OPTIONAL["recurrent"](
            x[step : step + 1], *operands[:4], h, c, *live, cell=cell, reverse=False
        )
    return y, last_h, last_c, gates, before, extra


def _cell_back(
    cell: str, g: Array, gc: Array, gates: Array, before: Array, extra: Array, weight: Array
) -> tuple[Any, ...]:
    """One sample at one step. `gates` has a row for each gate, and `weight` a matrix."""

    def slope_of(y: Any) -> Any:
        return y > 0 if cell.endswith("relu") else 1 - y**2

    (kind, _, squash), direct = cell_parts(cell), 0 * g
    slopes = 0.2 * ((gates > 0) & (gates < 1)) if cell.endswith("hard") else gates * (1 - gates)
    if kind == "lstm":
        admit, keep, candidate, emit = gates
        shown = squash(keep * extra + admit * candidate)
        gc = gc + g * emit * slope_of(shown)
        slopes[2] = slope_of(candidate)
        fed = recalled = slopes * [gc * candidate, gc * extra, gc * admit, g * shown]
        gc = gc * keep
    elif kind.startswith("gru"):
        reset, keep, candidate = gates
        of_candidate, direct = g * (1 - keep) * slope_of(candidate), g * keep
        of_reset = of_candidate * extra if kind == "gru" else of_candidate @ weight[2] * before
        fed = np.array([of_reset * slopes[0], g * (before - candidate) * slopes[1], of_candidate])
        if kind != "gru":
            through = fed[0] @ weight[0] + fed[1] @ weight[1] + fed[2] @ weight[2] * reset
            return fed, fed, direct + through, gc
        recalled = np.array([fed[0], fed[1], of_candidate * reset])
    else:
        fed = recalled = g * slope_of(gates)
    return fed, recalled, direct + np.einsum("gi,gij->j", recalled, weight), gc


def _recurrent_backward(gy: Array, *operands: Array, cell: str, reverse: bool) -> tuple[Any, ...]:
    gh, gc, gates, before, extra, weight, *lengths = (x.copy() for x in operands)
    size, fed, recalled = gy.shape[2], 0 * gates, 0 * gates
    for sample in range(len(gh)):
        steps = range(min(lengths[0][sample], len(gy)) if lengths else len(gy))
        for at in ((step, sample) for step in (steps if reverse else reversed(steps))):
            kept = gates[at].reshape(-1, size), before[at], extra[at]
            *shares, gh[sample], gc[sample] = _cell_back(
                cell, gh[sample] + gy[at], gc[sample], *kept, weight.reshape(-1, size, size)
            )
            fed[at], recalled[at] = (share.ravel() for share in shares)
    return fed, recalled, gh, gc


def _top_k(x: Array, k: int, axis: int, descending: bool) -> Any:
    def first(row: Array) -> list[int]:
        keys = [(value != value, value if value == value else 0) for value in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)[:k]

    return np.apply_along_axis(first, axis, x).astype(np.int64)


def _overlap(a: Array, b: Array) -> Any:
    (low_a, high_a), (low_b, high_b) = (np.sort(box.reshape(2, 2), 0) for box in (a, b))
    shared = (np.minimum(high_a, high_b) - np.maximum(low_a, low_b)).clip(0).prod()
    return shared / ((high_a - low_a).prod() + (high_b - low_b).prod() - shared)


def _suppress_boxes(boxes: Array, scores: Array, limit: int, overlap: float, floor: float) -> Any:
    chosen = np.full((*scores.shape[:2], limit), -1, np.int64)
    for image, category in np.ndindex(*scores.shape[:2]):
        row, kept = scores[image, category], list[int]()
        for box in np.argsort(-row, kind="stable"):
            with_this = functools.partial(_overlap, boxes[image, box])
            if row[box] > floor and not any(with_this(boxes[image, i]) > overlap for i in kept):
                kept.append(int(box))
        chosen[image, category, : len(kept)] = kept[:limit]
    return chosen


def _forest(
    x: Array, nodes: Array, thresholds: Array, roots: Array, values: Array, depth: int, targets: int
) -> Any:
    sums = np.zeros((len(x), targets))
    for row, columns in enumerate(np.concatenate([x, -x], 1)):
        for at, target in roots:
            for _ in range(depth):
                at = nodes[at, 1] + (columns[nodes[at, 0]] >= thresholds[at])
            sums[row, target : target + values.shape[1]] += values[nodes[at, 2]]
    return sums


SEQUENTIAL: dict[str, Callable[..., Any]] = {
    "recurrent_forward": _recurrent_forward,
    "recurrent_backward": _recurrent_backward,
    "top_k": _top_k,
    "suppress_boxes": _suppress_boxes,
    "forest": _forest,
    "cumprod": np.cumprod,
    "inverse": np.linalg.inv,
    "determinant": np.linalg.det,
    "from_front": lambda x, size: np.where((x < 0) & (x >= -size), x + size, x),
}
