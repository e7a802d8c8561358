"""Primitives that choose: the first few in order, boxes that don't overlap, the leaves of trees."""

from __future__ import annotations

import math

from tynx import _dtypes
from tynx._engine.primitive import Operand, Primitive, Result
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import (
    FLOAT,
    NUMBER,
    common_dtype,
    expect_axis,
    expect_dtype,
    expect_shape,
    replaced,
    valid_shape,
)
from tynx._primitives.elementwise import keep_where, maximum, minimum, where
from tynx._primitives.indexing import gather, index_add, take
from tynx._primitives.movement import concat, expand, permute, reshape, slice_axis
from tynx._primitives.reduction import argmax, argsort, max_
from tynx._primitives.sources import filled, positions, zeros_as

# Below this, sorting everything costs no more than sorting twice.
_SHORTEST_RUN = 8


def _top_k_rule(x: Operand, k: int, axis: int, descending: bool) -> Result:
    expect_axis(axis, x)
    common_dtype(NUMBER, x)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"expected k from 0 to {x.shape[axis]}, got {k}")
    return replaced(x.shape, axis, k), _dtypes.int64


def _first(x: Tensor, k: int, axis: int, descending: bool) -> Tensor:
    return slice_axis(argsort(x, axis=axis, descending=descending), axis, 0, k)


def _top_k(x: Tensor, k: int, axis: int, descending: bool) -> Tensor:
    """The k greatest of many lie in the k runs with the greatest maxima."""
    size, last = x.shape[axis], x.ndim - 1
    run = math.isqrt(size // max(k, 1)) if type(size) is type(k) is int else 0
    if not descending or run < _SHORTEST_RUN or not k:
        return _first(x, k, axis, descending)
    x = permute(x, axes=(*replaced(tuple(range(x.ndim)), axis), axis))
    lead, runs = x.shape[:-1], -(-size // run)
    filler = filled((*lead, runs * run - size), _dtypes.lowest(x.dtype), x.dtype, x.device)
    x = concat(x, filler, axis=last)
    peaks = max_(reshape(x, shape=(*lead, runs, run)), axes=(last + 1,), keepdims=False)
    best = _first(peaks, k, last, True)
    best = gather(best, argsort(best, axis=last, descending=False), axis=last)  # Ties go by index.
    candidates = reshape(best, shape=(*lead, k, 1)) * run + positions(run, x.device)
    candidates = reshape(candidates, shape=(*lead, k * run))
    found = gather(candidates, _first(gather(x, candidates, axis=last), k, last, True), axis=last)
    return permute(found, axes=(*range(axis), last, *range(axis, last)))


def _boxes_rule(
    boxes: Operand, scores: Operand, limit: int, overlap: float, floor: float
) -> Result:
    if len(scores.shape) != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(
            f"expected boxes (batch, n, 4) and scores (batch, classes, n), got {boxes.shape} and "
            f"{scores.shape}"
        )
    common_dtype(FLOAT, boxes, scores)
    return valid_shape((*scores.shape[:2], limit)), _dtypes.int64


def _suppress_boxes(
    boxes: Tensor, scores: Tensor, limit: int, overlap: float, floor: float
) -> Tensor:
    (batch, classes, count), device = scores.shape, scores.device
    if count == 0 or limit == 0:
        return filled((batch, classes, limit), -1, _dtypes.int64, device)
    a, b, c, d = (
        expand(reshape(slice_axis(boxes, 2, i, 1), shape=(batch, 1, count)), shape=scores.shape)
        for i in range(4)
    )
    sides = minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d), ((c - a) * (d - b)).abs()
    left, chosen = scores > floor, []
    for _ in range(limit):
        best = argmax(keep_where(left, scores, -math.inf), axis=2)
        best = reshape(best, shape=(batch, classes, 1))
        chosen.append(keep_where(gather(left, best, axis=2), best, -1))
        own = [gather(side, best, axis=2) for side in sides]
        height, width = (
            (minimum(own[i + 2], sides[i + 2]) - maximum(own[i], sides[i])).relu() for i in range(2)
        )
        shared = height * width
        overlaps = shared / (own[4] + sides[4] - shared) > overlap
        left = left & ~overlaps & (positions(count, device) != best)
    return concat(*chosen, axis=2)


def _forest_rule(
    x: Operand,
    nodes: Operand,
    thresholds: Operand,
    roots: Operand,
    values: Operand,
    depth: int,
    targets: int,
) -> Result:
    if [len(operand.shape) for operand in (x, thresholds, roots, values)] != [2, 1, 2, 2]:
        raise ShapeError(
            f"expected 2-d rows, 1-d thresholds, and 2-d roots and values; got {x.shape}, "
            f"{thresholds.shape}, {roots.shape} and {values.shape}"
        )
    expect_shape("nodes", nodes, (thresholds.shape[0], 3))
    expect_shape("roots", roots, (roots.shape[0], 2))
    expect_dtype("nodes", nodes, _dtypes.int32)
    expect_dtype("roots", roots, _dtypes.int32)
    if values.shape[1] > targets:
        raise ShapeError(f"expected at most {targets} values in a leaf, got {values.shape[1]}")
    return (x.shape[0], targets), common_dtype(FLOAT, x, thresholds, values)


def _column(table: Tensor, index: int) -> Tensor:
    return reshape(slice_axis(table, 1, index, 1), shape=table.shape[:1]).long()


def _forest(
    x: Tensor,
    nodes: Tensor,
    thresholds: Tensor,
    roots: Tensor,
    values: Tensor,
    depth: int,
    targets: int,
) -> Tensor:
    rows, trees, width = x.shape[0], roots.shape[0], values.shape[1]
    columns, children, leaves = (_column(nodes, index) for index in range(3))
    signed, at = concat(x, -x, axis=1), expand(_column(roots, 0), shape=(rows, trees))
    for _ in range(depth):
        tested = gather(signed, take(columns, at, axis=0), axis=1)
        at = take(children, at, axis=0) + (tested >= take(thresholds, at, axis=0)).long()
    reached = reshape(take(values, take(leaves, at, axis=0), axis=0), shape=(rows, trees * width))
    places = reshape(_column(roots, 1), shape=(trees, 1)) + positions(width, x.device)
    sums = zeros_as(x, (rows, targets))
    return index_add(sums, reshape(places, shape=(trees * width,)), reached, axis=1)


def _from_front_rule(indices: Operand, size: int) -> Result:
    expect_dtype("indices", indices, _dtypes.int64)
    return indices.shape, indices.dtype


def _from_front(indices: Tensor, size: int) -> Tensor:
    return where((indices < 0) & (indices >= -size), indices + size, indices)


from_front = Primitive("from_front", _from_front_rule, decomposition=_from_front)
top_k = Primitive("top_k", _top_k_rule, decomposition=_top_k)
suppress_boxes = Primitive("suppress_boxes", _boxes_rule, decomposition=_suppress_boxes)
forest = Primitive("forest", _forest_rule, decomposition=_forest)
