"""Operators that read or write at positions given by a tensor."""

from __future__ import annotations

import math
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import keep_where, positions, slice_axis, spread
from tynx.extend.primitives import PRIMITIVES, gather, scatter, take, where
from tynx.extend.sizes import replaced, same
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    along,
    as_float,
    axis_of,
    comparable,
    counting,
    expanded,
    expect_rank,
    permuted,
    reshaped,
)

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def _from_front(indices: Tensor, size: int) -> Tensor:
    if not indices.dtype.is_integer:
        raise TypeError(f"expected integer indices, got {indices.dtype}")
    return PRIMITIVES["from_front"](indices.long(), size=size)


def checked(indices: Tensor, size: int) -> Tensor:
    """The indices, with an IndexError for one outside [0, size).

    Out of range on one axis could be in range once several axes are merged.
    """
    return take(positions(size, indices.device), indices, axis=0)


@lowers("Gather", moves=True)
def gather_slices(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(indices, Tensor):
        return take(x, _from_front(indices, size), axis=axis)
    if not -size <= indices < size:
        raise IndexError(f"expected an index from {-size} to {size - 1}, got {indices}")
    picked = slice_axis(x, axis, indices + size if indices < 0 else indices, 1)
    return reshaped(picked, *replaced(x.shape, axis))


def _addressed(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The corner of `x` that elementwise indices reach: they may be shorter along other axes."""
    expect_rank("indices", indices, x.ndim)
    sizes, rank = replaced(indices.shape, axis, x.shape[axis]), x.ndim
    if same(sizes, x.shape):
        return x
    return primitives.slice_(x, starts=(0,) * rank, sizes=sizes, steps=(1,) * rank)


@lowers("GatherElements", since=11, moves=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    return gather(_addressed(x, indices, axis), _from_front(indices, x.shape[axis]), axis=axis)


def _averaged(x: Tensor, at: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Each element's mean with its updates. Dividing before adding avoids overflow."""

    def summed(base: Tensor, values: Tensor) -> Tensor:
        return scatter(base, at, values, axis=axis, reduce="add")

    exact = x.dtype.is_integer
    if exact:
        base, values = (v if v.dtype.itemsize == 8 else v.long() for v in (x, updates))
    else:
        base, values = as_float(x), as_float(updates)
    counts = summed(tynx.ones_like(base), tynx.ones_like(values))
    shares = gather(counts, at, axis=axis)
    if not exact:
        return summed(base / counts, values / shares).to(x.dtype)
    rests = summed(base % counts, values % shares)
    return (summed(base // counts, values // shares) + rests // counts).to(x.dtype)


def _scattered(x: Tensor, at: Tensor, updates: Tensor, axis: int, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return scatter(x, at, updates, axis=axis, reduce="set")
    if reduction == "mean":
        return _averaged(x, at, updates, axis)
    if x.dtype is tynx.bool:
        return _scattered(x.int(), at, updates.int(), axis, reduction).bool()
    return scatter(x, at, updates, axis=axis, reduce=reduction)


@lowers("Scatter", since=9, moves=True)
@lowers("ScatterElements", since=11, moves=True)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    corner = _addressed(x, indices, axis)
    written = _scattered(corner, _from_front(indices, x.shape[axis]), updates, axis, reduction)
    if corner is x:
        return written
    return primitives.slice_assign(x, written, starts=(0,) * x.ndim, steps=(1,) * x.ndim)


def _rows_at(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `indices` address merged into the first, and the rows they mean."""
    if indices.ndim <= batch_dims or not 0 <= indices.shape[-1] <= x.ndim - batch_dims:
        raise ValueError(
            f"expected indices whose last axis holds at most {x.ndim - batch_dims} coordinates, "
            f"got shape {list(indices.shape)}"
        )
    lead, depth = indices.shape[:-1], int(indices.shape[-1])
    rows = tynx.zeros((), dtype=tynx.int64, device=x.device)
    for axis, size in enumerate(x.shape[:batch_dims]):
        rows = rows * size + counting(size, x, axis, len(lead))
    for column, size in enumerate(x.shape[batch_dims : batch_dims + depth]):
        at = _from_front(reshaped(slice_axis(indices, len(lead), column, 1), *lead), size)
        rows = at if depth + batch_dims == 1 else rows * size + checked(at, size)
    merged = batch_dims + depth
    return reshaped(x, math.prod(x.shape[:merged]), *x.shape[merged:]), expanded(rows, *lead)


@lowers("GatherND", since=11, moves=True)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims < 0:
        raise ValueError(f"expected batch_dims of 0 or more, got {batch_dims}")
    return take(*_rows_at(x, indices, batch_dims), axis=0)


@lowers("ScatterND", since=11, moves=True)
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    table, rows = _rows_at(x, indices, 0)
    if updates.shape != (wanted := (*rows.shape, *table.shape[1:])):
        raise ValueError(f"expected updates of shape {list(wanted)}, got {list(updates.shape)}")
    at = spread(rows, table.shape, 0)
    return reshaped(_scattered(table, at, reshaped(updates, *at.shape), 0, reduction), *x.shape)


@lowers("TensorScatter", since=24, moves=True)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    if axis == 0:
        raise ValueError("expected a sequence axis other than 0, which is the batch")
    at = counting(update.shape[axis], cache, axis, cache.ndim)
    if write_indices is not None:
        at = at + along(write_indices, 0, cache.ndim)
    if mode == "circular":
        at = at % cache.shape[axis]
    return scatter(cache, expanded(at, *update.shape), update, axis=axis, reduce="set")


@lowers("ReverseSequence", since=10, moves=True)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    if batch_axis == time_axis or x.ndim < 2 or lengths.shape != (x.shape[batch_axis],):
        raise ValueError(
            f"expected a batch axis, another for time, and a length for each of the batch; got "
            f"axes {batch_axis} and {time_axis} of {list(x.shape)}, and {list(lengths.shape)}"
        )
    # Time is the last axis of these, since a kernel is slow on many short rows.
    (batch, length), apart = (x.shape[batch_axis], x.shape[time_axis]), (x.shape[1], 1)
    ends, steps = along(checked(lengths.long(), length + 1), 0, 2), counting(length, x)
    sources = where(steps < ends, ends - 1 - steps, steps)
    rows = sources * apart[time_axis] + counting(batch, x, 0, 2) * apart[batch_axis]
    table = reshaped(x, x.shape[0] * x.shape[1], *x.shape[2:])
    return take(table, permuted(rows, batch_axis, time_axis), axis=0)


@lowers("Trilu", since=14, moves=True)
def trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, got shape {list(x.shape)}")
    columns, edges = counting(x.shape[-1], x), counting(x.shape[-2], x, x.ndim - 2, x.ndim) + k
    columns, edges = comparable(x.shape[-1], columns, edges)
    return keep_where(columns >= edges if upper else columns <= edges, x)
