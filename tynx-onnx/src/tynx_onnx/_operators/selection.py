"""Sorting, and operators whose results' sizes depend on their inputs' values.

The latter choose positions on the host, and take the values with tensor code.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import slice_axis
from tynx.extend.primitives import gather, take
from tynx_onnx._ir import values
from tynx_onnx._ir.values import Known, Narrow, Value
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import axis_of, reshaped


@lowers("TopK", ignores=("sorted",))
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    axis = axis_of(axis, x.ndim)
    indices = primitives.top_k(x.detach(), k=k, axis=axis, descending=bool(largest))
    return gather(x, indices, axis=axis), indices


@lowers("NonZero", since=9, eager=True)
def non_zero(ctx: Context, x: NDArray[Any]) -> Tensor:
    places = np.flatnonzero(x.astype(bool, copy=False))
    found = np.empty((x.ndim, places.size), np.int64)
    # NumPy divides by one number several times faster than it finds coordinates.
    for axis in reversed(range(x.ndim)):
        outer = places // max(x.shape[axis], 1)
        np.subtract(places, outer * x.shape[axis], out=found[axis])
        places = outer
    return ctx.tensor(found)


@lowers("Compress", since=9, eager=True, moves=True)
def compress(ctx: Context, x: Value, condition: NDArray[Any], *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise ValueError(f"expected a 1-d condition, got shape {list(condition.shape)}")
    whole = values.as_array(x) if type(x) is Known else values.as_stored(x, ctx.device)
    data = whole.values if isinstance(whole, Narrow) else whole
    if axis is None:
        data, axis = data.reshape(math.prod(data.shape)), 0
    axis = axis_of(axis, data.ndim)
    [places] = condition[: data.shape[axis]].nonzero()
    if not isinstance(data, Tensor):
        return Known(data.take(places, axis), ctx.dtype(0), is_new=True)
    taken = take(data, ctx.tensor(places.astype(np.int64, copy=False)), axis=axis)
    return Narrow(taken, whole.dtype) if isinstance(whole, Narrow) else taken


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


def _suppressed_on_host(
    boxes: NDArray[Any], scores: NDArray[Any], limit: int, overlap: float, floor: float
) -> NDArray[Any]:
    low, high = (pick(boxes[..., :2], boxes[..., 2:]) for pick in (np.minimum, np.maximum))
    chosen = np.full((*scores.shape[:2], limit), -1)
    for image, category in np.ndindex(*scores.shape[:2]):
        row = scores[image, category]
        order = np.flatnonzero(row > floor)
        order = order[np.argsort(-row[order], kind="stable")]
        kept = _survivors(low[image], high[image], order, limit, overlap)
        chosen[image, category, : len(kept)] = kept
    return chosen


@lowers("NonMaxSuppression", since=10, eager=True, gradient=False)
def non_max_suppression(
    ctx: Context,
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float = -math.inf,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(
            f"expected boxes (batch, n, 4) and scores (batch, classes, n), got "
            f"{list(boxes.shape)} and {list(scores.shape)}"
        )
    boxes, scores = boxes.detach().float(), scores.detach().float()
    if center_point_box:
        centres, halves = slice_axis(boxes, 2, 0, 2), slice_axis(boxes, 2, 2, 2) / 2
        boxes = primitives.concat(centres - halves, centres + halves, axis=2)
    limit = max(min(max_output_boxes_per_class, int(scores.shape[2])), 0)
    overlap, floor = float(iou_threshold), float(score_threshold)
    if boxes.device.type == "cpu":
        found = primitives.suppress_boxes(boxes, scores, limit=limit, overlap=overlap, floor=floor)
        chosen = found.numpy()
    else:  # One box after another is no work for a GPU, and the count must reach the host anyway.
        chosen = _suppressed_on_host(boxes.numpy(), scores.numpy(), limit, overlap, floor)
    places = np.flatnonzero(chosen >= 0)
    selected = np.empty((places.size, 3), np.int64)
    selected[:, 0], selected[:, 1] = np.divmod(places // max(limit, 1), max(scores.shape[1], 1))
    selected[:, 2] = chosen.reshape(-1)[places]
    return ctx.tensor(selected)
