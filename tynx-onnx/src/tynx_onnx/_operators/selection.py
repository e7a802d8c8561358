"""Sorting, and operators whose results' sizes depend on their inputs' values.

The latter choose positions on the host, and take the values with tensor code.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend import arrays
from tynx.extend.arrays import slice_axis
from tynx.extend.primitives import argsort, gather, max_, take
from tynx.extend.sizes import hint
from tynx_onnx._ir import values
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import axis_of, constant, counting, moved, reshaped
from tynx_onnx._operators.padding import pad

# Below this, sorting everything costs TopK no more than sorting twice.
_SHORTEST_RUN = 8


def _first_in_order(x: Tensor, k: int, axis: int, descending: bool) -> Tensor:
    return slice_axis(argsort(x, axis=axis, descending=descending), axis, 0, k)


def _greatest_of_many(x: Tensor, k: int, run: int) -> Tensor:
    """The k greatest along the last axis lie in the k runs with the greatest maxima."""
    lead, last, runs = x.shape[:-1], x.ndim - 1, -(-x.shape[-1] // run)
    x = pad(x, [0, runs * run - x.shape[-1]], arrays.lowest(x.dtype), [last])
    peaks = max_(reshaped(x, *lead, runs, run), axes=(last + 1,), keepdims=False)
    best = _first_in_order(peaks, k, last, True)
    best = gather(best, argsort(best, axis=last, descending=False), axis=last)  # Ties go by index.
    candidates = reshaped(best.unsqueeze(-1) * run + counting(run, x), *lead, k * run)
    chosen = _first_in_order(gather(x, candidates, axis=last), k, last, True)
    return gather(candidates, chosen, axis=last)


@lowers("TopK", ignores=("sorted",))
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    axis = axis_of(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"expected k from 0 to {x.shape[axis]}, got {k}")
    run = math.isqrt(hint(x.shape[axis]) // max(hint(k), 1))
    if largest and run >= _SHORTEST_RUN and x.shape[axis] >= k * run:
        found = _greatest_of_many(moved(x.detach(), axis, x.ndim - 1), k, run)
        indices = moved(found, x.ndim - 1, axis)
    else:
        indices = _first_in_order(x, k, axis, bool(largest))
    return gather(x, indices, axis=axis), indices


@lowers("NonZero", since=9, eager=True)
def non_zero(ctx: Context, x: NDArray[Any]) -> Tensor:
    return ctx.tensor(np.ascontiguousarray(np.argwhere(x.astype(bool)).T, np.int64))


@lowers("Compress", since=9, eager=True, moves=True)
def compress(x: Tensor, condition: NDArray[Any], *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ValueError(f"expected a 1-d condition, got shape {list(condition.shape)}")
    if axis is None:
        x, axis = reshaped(x, math.prod(x.shape)), 0
    axis = axis_of(axis, x.ndim)
    return take(x, constant(np.flatnonzero(condition[: x.shape[axis]]), x, "int64"), axis=axis)


@lowers("Unique", since=11, eager=True)
def unique(
    ctx: Context, x: Value, *, axis: int | None = None, sorted: int = 1
) -> tuple[Tensor | NDArray[Any], ...]:
    array = values.as_array(x)
    array, axis = (array.reshape(-1), 0) if axis is None else (array, axis_of(axis, array.ndim))
    # Ranks stand in for the elements, so that slices of any type compare as integers.
    comparable = array.astype(np.float32) if ctx.dtype(0) == "bfloat16" else array
    ranks = np.unique(comparable, return_inverse=True)[1].reshape(array.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=axis)
    inverse = inverse.reshape(-1)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    indices = [ctx.tensor(values.astype(np.int64)) for values in (first, inverse, counts)]
    if ctx.dtype(0) == "string":
        return np.take(array, first, axis), *indices
    return take(reshaped(ctx.tensor(x), *array.shape), indices[0], axis=axis), *indices


def _survivors(
    low: NDArray[Any], high: NDArray[Any], order: NDArray[Any], limit: int, threshold: float
) -> list[int]:
    """Take the best box and drop those that overlap it, again and again."""
    areas, kept = (high - low).prod(1), list[int]()
    while order.size and len(kept) < limit:
        best, order = order[0], order[1:]
        kept.append(int(best))
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = sides.clip(0).prod(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            order = order[~(shared / (areas[best] + areas[order] - shared) > threshold)]
    return kept


@lowers("NonMaxSuppression", since=10, eager=True)
def non_max_suppression(
    ctx: Context,
    boxes: NDArray[Any],
    scores: NDArray[Any],
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(
            f"expected boxes (batch, n, 4) and scores (batch, classes, n), got "
            f"{list(boxes.shape)} and {list(scores.shape)}"
        )
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    chosen = []
    for image, category in np.ndindex(*scores.shape[:2]):
        row = scores[image, category]
        order = (
            np.arange(row.size)
            if score_threshold is None
            else np.flatnonzero(row > score_threshold)
        )
        order = order[np.argsort(-row[order], kind="stable")]
        kept = _survivors(low[image], high[image], order, max_output_boxes_per_class, iou_threshold)
        chosen += [(image, category, box) for box in kept]
    return ctx.tensor(np.array(chosen, np.int64).reshape(-1, 3))
