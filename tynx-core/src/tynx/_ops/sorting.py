"""Sorting, and what follows from an order: ranks, quantiles, searching and counting."""

from __future__ import annotations

import math
from typing import Any, overload

from tynx import _dtypes
from tynx._dim import size_max
from tynx._engine.composites import composite
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops import creation
from tynx._ops.arguments import as_size, numpy_names
from tynx._ops.arithmetic import minimum, where
from tynx._ops.extremes import ValuesAndIndices, along, ordered, picked
from tynx._ops.pointwise import lerp
from tynx._ops.promotion import Operand, promoted
from tynx._ops.validation import checked
from tynx._primitives import reduction
from tynx._primitives.checks import replaced
from tynx._primitives.elementwise import keep_where
from tynx._primitives.indexing import gather, index_add, scatter, take
from tynx._primitives.movement import reshape, slice_axis
from tynx._primitives.selection import top_k
from tynx._primitives.sources import filled, zeros_as


@numpy_names
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Tensor:
    """The positions that put an axis in order. The sort is always stable, and NaN is greatest."""
    x, axis = along(ordered(input), dim, "argsort")
    order = reduction.argsort(x, axis=axis, descending=bool(descending))
    return order if input.shape else reshape(order, shape=())


@numpy_names
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> ValuesAndIndices:
    """An axis in order, and where each element came from. The sort is always stable."""
    x, axis = along(input, dim, "sort")
    order = argsort(x, axis, descending)
    values = gather(x, order, axis=axis)
    return ValuesAndIndices(*(reshape(each, shape=input.shape) for each in (values, order)))


@numpy_names
@composite
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` greatest or least elements along an axis, always in order."""
    x, axis = along(input, dim, "topk")
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"topk: expected a k from 0 to {x.shape[axis]}, got {k}")
    if not input.shape:
        return sort(input)
    order = top_k(ordered(x).detach(), k=as_size(k), axis=axis, descending=bool(largest))
    return ValuesAndIndices(gather(x, order, axis=axis), order)


@numpy_names
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`-th least element along an axis, counting from 1."""
    x, axis = along(input, dim, "kthvalue")
    if not 1 <= k <= x.shape[axis]:
        raise ShapeError(f"kthvalue: expected a k from 1 to {x.shape[axis]}, got {k}")
    return picked(input, slice_axis(argsort(x, axis), axis, k - 1, 1), axis, keepdim)


@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def median(input: Tensor) -> Tensor: ...
@numpy_names
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower middle element: of all, or along `dim` with its index. NaN wins."""
    x, axis = along(input, dim, "median")
    middle = kthvalue(x, (x.shape[axis] + 1) // 2, axis).indices
    indices = where((x != x).any(axis), (x != x).argmax(axis), middle)
    if dim is None:
        return picked(x, indices, 0, False).values
    return picked(input, indices, axis, keepdim)


@numpy_names
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The least of the commonest elements along an axis, and where it last occurs."""
    x, axis = along(input, dim, "mode")
    values, order = sort(ordered(x.detach()).movedim(axis, -1))
    ends = searchsorted(values, values, right=True)
    commonest = (ends - searchsorted(values, values)).argmax(-1, keepdim=True)
    return picked(input, order.gather(-1, ends.gather(-1, commonest) - 1), axis, keepdim)


@numpy_names
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The values below which the fractions `q` lie. A vector of `q` gives the first axis."""
    if not input.dtype.is_floating_point:
        raise DTypeError(f"quantile: expected a floating-point tensor, got {input.dtype}")
    x, axis = along(input, dim, "quantile")
    levels = creation.as_tensor(q, x.dtype, x.device)
    levels = checked(
        levels, ((levels >= 0) & (levels <= 1)).all(), "quantile: expected q in [0, 1]"
    )
    ranks = levels * (x.shape[axis] - 1)
    roundings = {"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}
    if interpolation not in (*roundings, "linear", "midpoint"):
        raise ValueError(
            f"quantile: expected linear, lower, higher, nearest or midpoint; got {interpolation!r}"
        )
    ranks = roundings.get(interpolation, ranks.clone)()
    rows = sort(x, axis).values.movedim(axis, 0)
    below, above = (take(rows, each.long(), axis=0) for each in (ranks.floor(), ranks.ceil()))
    share = ranks.frac().reshape(levels.shape + (1,) * (x.ndim - 1))
    result = lerp(below, above, 0.5 if interpolation == "midpoint" else share)
    result = keep_where(rows[-1] == rows[-1], result, math.nan)
    kept = replaced(x.shape, axis, 1) if dim is not None and input.shape else (1,) * input.ndim
    return result.reshape(levels.shape + kept) if keepdim else result


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """Where each value would go along a sorted last axis: before its equals, or after them."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ValueError(f'searchsorted: expected side "left" or "right" as `right`, got {side!r}')
    table, values = (x.detach() for x in promoted(sorted_sequence, input))
    if not table.shape or (table.ndim > 1 and table.shape[:-1] != values.shape[:-1]):
        raise ShapeError(
            f"searchsorted: expected a vector, or the leading sizes of {values.shape}; got "
            f"{table.shape}"
        )
    look_up, size = take if table.ndim == 1 else gather, table.shape[-1]
    count, step = filled(values.shape, 0, _dtypes.int64, values.device), 1
    while step <= size:
        step *= 2
    while step := step // 2:
        further = minimum(count + step, size)
        last = look_up(table, further - 1, axis=table.ndim - 1)
        count = where(last > values if right or side == "right" else last >= values, count, further)
    return count.int() if out_int32 else count


def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The bucket that each value falls in."""
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs, or the sum of its weights. Reads the greatest."""
    if input.ndim != 1 or not input.dtype.is_integer:
        raise DTypeError(
            f"bincount: expected a vector of integers, got {input.dtype} {input.shape}"
        )
    size = size_max(int(input.max()) + 1 if input.numel() else 0, minlength)
    shares = creation.ones_like(input, dtype=_dtypes.int64) if weights is None else weights
    return index_add(zeros_as(shares, (size,)), input.long(), shares, axis=0)


@numpy_names
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements or slices in order; on request each one's place there, and counts."""
    x, axis = along(input.detach(), dim, "unique")
    size = x.shape[axis]
    rows = x.movedim(axis, 0).reshape(size, math.prod(replaced(x.shape, axis)))
    order = creation.arange(size, device=x.device)
    for column in reversed(range(rows.shape[1])):
        order = order[argsort(rows[order, column])]
    starts = creation.ones(size, dtype=_dtypes.bool_, device=x.device)
    starts[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    groups = starts.cumsum(0) - 1
    results = [take(x, order[starts], axis=axis)]
    if return_inverse:
        inverse = scatter(zeros_as(groups), order, groups, axis=0, reduce="set")
        results.append(inverse.reshape(input.shape) if dim is None else inverse)
    if return_counts:
        results.append(bincount(groups))
    return tuple(results) if len(results) > 1 else results[0]
