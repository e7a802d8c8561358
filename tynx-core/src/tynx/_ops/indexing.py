"""Reading and writing at positions given by index tensors and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from tynx import _dtypes
from tynx._dim import same
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.transfer import download, upload
from tynx._errors import DTypeError, ShapeError
from tynx._ops import arithmetic, shapes
from tynx._ops.arguments import numpy_names
from tynx._ops.extremes import along
from tynx._ops.promotion import Number, Operand, as_type
from tynx._ops.subscripts import from_front
from tynx._primitives import indexing as primitives
from tynx._primitives.checks import broadcasts_to, replaced
from tynx._primitives.elementwise import keep_where
from tynx._primitives.movement import reshape, slice_assign, unpad
from tynx._primitives.sources import filled, positions, scalar, zeros_as

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _indices(index: Tensor, operation: str) -> Tensor:
    if not isinstance(index, Tensor) or not index.dtype.is_integer:
        got = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise DTypeError(f"{operation}: expected a tensor of integer indices, got {got}")
    return shapes.atleast_1d(as_type(index, _dtypes.int64))


def _corner(x: Tensor, shape: Shape, operation: str) -> Tensor:
    """The leading part of `x`: PyTorch lets indices be smaller than what they go with."""
    if same(x.shape, shape):
        return x
    if len(shape) != x.ndim or any(a > b for a, b in zip(shape, x.shape, strict=True)):
        raise ShapeError(
            f"{operation}: expected indices of the same rank as a tensor of shape {x.shape} and no "
            f"larger, got {shape}"
        )
    return unpad(x, (0,) * x.ndim, shape)


def _addressed(x: Tensor, axis: int, indices: Tensor, operation: str) -> Tensor:
    matches = indices.ndim == x.ndim
    wanted = replaced(indices.shape, axis, x.shape[axis]) if matches else indices.shape
    return _corner(x, wanted, operation)


@numpy_names
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each position of `index`, the element there with its `dim` coordinate from `index`."""
    (x, axis), indices = along(input, dim, "gather"), _indices(index, "gather")
    result = primitives.gather(_addressed(x, axis, indices, "gather"), indices, axis=axis)
    return result if index.shape else reshape(result, shape=())


def _scattered(input: Tensor, dim: int, index: Tensor, src: Operand, how: str) -> Tensor:
    (x, axis), indices = along(input, dim, "scatter"), _indices(index, "scatter")
    if isinstance(src, Tensor):
        updates = _corner(shapes.atleast_1d(src), indices.shape, "scatter")
    else:
        updates = filled(indices.shape, src, x.dtype, x.device)
    part = _addressed(x, axis, indices, "scatter")
    result = primitives.scatter(part, indices, updates, axis=axis, reduce=how)
    if part is not x:
        result = slice_assign(x, result, starts=(0,) * x.ndim, steps=(1,) * x.ndim)
    return result if input.shape else reshape(result, shape=())


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`input` with `src` written where `gather` would read. The last duplicate wins."""
    source = value if src is None else src
    how = {None: "set", "add": "add", "multiply": "mul"}.get(reduce)
    if source is None or how is None:
        raise ValueError(
            f'scatter: expected src or value, and reduce None, "add" or "multiply"; got {reduce!r}'
        )
    return _scattered(input, dim, index, source, how)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`input` with `src` added where `gather` would read."""
    return _scattered(input, dim, index, src, "add")


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that combines by "sum", "prod", "mean", "amax" or "amin"."""
    if reduce not in _REDUCTIONS:
        raise ValueError(
            f"scatter_reduce: expected one of {', '.join(_REDUCTIONS)}; got {reduce!r}"
        )
    how, dtype = _REDUCTIONS[reduce], input.dtype
    if not include_self:
        neutral = {"add": 0, "mul": 1, "max": _dtypes.lowest(dtype), "min": _dtypes.highest(dtype)}
        input = _scattered(input, dim, index, neutral[how], "set")
    result = _scattered(input, dim, index, src, how)
    if reduce != "mean":
        return result
    counts = (_scattered(zeros_as(input), dim, index, 1, "add") + int(include_self)).clamp(min=1)
    return result / counts if dtype.is_floating_point else result // counts


def _vector(index: Tensor, operation: str) -> Tensor:
    indices = _indices(index, operation)
    if indices.ndim != 1:
        raise ShapeError(f"{operation}: expected a vector of indices, got shape {index.shape}")
    return indices


@numpy_names
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of indices names."""
    x, axis = along(input, dim, "index_select")
    return primitives.take(x, _vector(index, "index_select"), axis=axis)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """`input` with slice `i` of `alpha * source` added to its slice `index[i]`."""
    x, axis = along(input, dim, "index_add")
    updates = source if alpha == 1 else source * alpha
    return primitives.index_add(x, _vector(index, "index_add"), updates, axis=axis)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`input` with its slice `index[i]` replaced by slice `i` of `source`."""
    x, axis = along(input, dim, "index_copy")
    targets = primitives.spread(_vector(index, "index_copy"), x.shape, axis)
    return primitives.scatter(x, targets, source, axis=axis, reduce="set")


def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`input` with one value in the slices along `dim` that `index` names."""
    x, axis = along(input, dim, "index_fill")
    size, indices = x.shape[axis], _vector(index, "index_fill")
    hits = _scattered(zeros_as(indices, (size,)), 0, from_front(indices, size), 1, "set")
    return masked_fill(x, reshape(hits > 0, shape=replaced((1,) * x.ndim, axis, size)), value)


def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input` after `input[indices] = values`. With `accumulate` they add, duplicates too."""
    if not accumulate:
        result = input.clone()
        result[tuple(indices)] = values
        return result
    targets = positions(input.numel(), input.device).reshape(input.shape)[tuple(indices)]
    updates = values.expand(targets.shape).ravel()
    return reshape(index_add(input.ravel(), 0, targets.ravel(), updates), shape=input.shape)


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these positions of the flattened tensor."""
    indices = from_front(_indices(index, "take"), input.numel())
    return reshape(primitives.take(input.ravel(), indices, axis=0), shape=index.shape)


@numpy_names
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other axes of the tensor and its indices broadcast together."""
    (x, axis), (at, _) = along(input, dim, "take_along_dim"), along(indices, dim, "take_along_dim")
    common = shapes.broadcast_shapes(replaced(x.shape, axis, 1), replaced(at.shape, axis, 1))
    x, at = (each.expand(replaced(common, axis, each.shape[axis])) for each in (x, at))
    return gather(x, axis, from_front(_indices(at, "take_along_dim"), x.shape[axis]))


def _expect_mask(mask: Tensor, operation: str) -> None:
    if mask.dtype is not _dtypes.bool_:
        raise DTypeError(f"{operation}: expected a bool mask, got {mask.dtype}; use .bool()")


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with one value where `mask` holds."""
    _expect_mask(mask, "masked_fill")
    if not isinstance(value, Tensor):
        value = scalar(value, input.dtype, input.device)
    elif value.shape:
        raise ShapeError(f"masked_fill: expected a 0-d value, got shape {value.shape}")
    return arithmetic.where(mask, as_type(value, input.dtype), input)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` holds, as a vector. Reads the mask."""
    _expect_mask(mask, "masked_select")
    x, chosen = shapes.broadcast_tensors(input, mask)
    return x.ravel()[chosen.ravel()]


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input` with the elements of `source`, in order, where `mask` holds."""
    _expect_mask(mask, "masked_scatter")
    if not broadcasts_to(mask.shape, input.shape):
        raise ShapeError(f"masked_scatter: expected a mask for {input.shape}, got {mask.shape}")
    chosen = mask.expand(input.shape)
    ranks = keep_where(chosen, chosen.ravel().cumsum(0).reshape(input.shape))
    supply = shapes.cat([zeros_as(source, (1,)), source.ravel()])
    return arithmetic.where(chosen, primitives.take(supply, ranks, axis=0), input)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the elements that are not zero: a row for each, or a vector per axis."""
    values = download(input.bool(), "nonzero, whose result's size is data")
    found = np.argwhere(np.atleast_1d(values) if as_tuple else values).astype(np.int64)
    if as_tuple:
        return tuple([upload(column, input.device) for column in found.T])
    return upload(found, input.device)


def argwhere(input: Tensor) -> Tensor:
    """The coordinates of the elements that are not zero, a row for each."""
    rows: Tensor = nonzero(input)
    return rows


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere; or, alone, where it holds."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    return arithmetic.where(condition, input, other)


def keep_or_replace(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return arithmetic.where(condition, self, other)
