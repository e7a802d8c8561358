"""The greatest and least elements, and where they are."""

from __future__ import annotations

from typing import Any, NamedTuple, overload

from tynx import _dtypes
from tynx._engine.primitive import Primitive
from tynx._engine.shortcuts import shortcut
from tynx._engine.tensor import Tensor
from tynx._ops.arguments import Axes, as_axis, numpy_names
from tynx._ops.arithmetic import maximum, minimum
from tynx._ops.promotion import as_type
from tynx._ops.reductions import reduced
from tynx._primitives import reduction
from tynx._primitives.checks import replaced
from tynx._primitives.indexing import gather
from tynx._primitives.movement import reshape


class ValuesAndIndices(NamedTuple):
    """Elements, and their positions along the axis that they were chosen from."""

    values: Tensor
    indices: Tensor


class Range(NamedTuple):
    """The least and the greatest elements."""

    min: Tensor
    max: Tensor


def ordered(x: Tensor) -> Tensor:
    """`x` in a dtype that the primitives can put in order."""
    return as_type(x, _dtypes.int64) if x.dtype is _dtypes.bool_ else x


def along(x: Tensor, dim: int | None, operation: str) -> tuple[Tensor, int]:
    """A tensor of 1 dim or more, and an axis of it. With no `dim` the tensor is flattened."""
    axis = 0 if dim is None else as_axis(dim, len(x.shape), operation)
    return (x if x.shape and dim is not None else reshape(x, shape=(x.numel(),))), axis


def picked(input: Tensor, indices: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    """One element from along an axis, at `indices`."""
    x, axis = along(input, dim, "gather")
    column = reshape(indices, shape=replaced(x.shape, axis, 1))
    shape = column.shape if keepdim and input.shape else replaced(x.shape, axis)
    values = gather(x, column, axis=axis)
    return ValuesAndIndices(reshape(values, shape=shape), reshape(indices, shape=shape))


def _position(primitive: Primitive, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x, axis = along(ordered(input), dim, primitive.name)
    indices = primitive(x, axis=axis)
    if not keepdim:
        return indices
    whole = dim is None or not input.shape
    return reshape(indices, shape=(1,) * input.ndim if whole else replaced(x.shape, axis, 1))


@shortcut
@numpy_names
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first greatest element, along an axis or in the flattened tensor."""
    return _position(reduction.argmax, input, dim, keepdim)


@shortcut
@numpy_names
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first least element, along an axis or in the flattened tensor."""
    return _position(reduction.argmin, input, dim, keepdim)


@shortcut
@numpy_names
def amax(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The greatest element over some axes, or all. Equal ones share the gradient."""
    return as_type(reduced(reduction.max_, ordered(input), dim, keepdim), input.dtype)


@shortcut
@numpy_names
def amin(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The least element over some axes, or all. Equal ones share the gradient."""
    return as_type(reduced(reduction.min_, ordered(input), dim, keepdim), input.dtype)


@numpy_names
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """`amin` and `amax`."""
    return Range(amin(input, dim, keepdim), amax(input, dim, keepdim))


@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def max(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@numpy_names
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The greatest element; the greatest along `dim`, with indices; or `maximum` with a tensor."""
    if isinstance(dim, Tensor) or other is not None:
        return maximum(input, dim if other is None else other)
    if dim is None:
        return amax(input, None, keepdim)
    return picked(input, argmax(input, dim), dim, keepdim)


@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def min(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@numpy_names
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The least element; the least along `dim`, with indices; or `minimum` with a tensor."""
    if isinstance(dim, Tensor) or other is not None:
        return minimum(input, dim if other is None else other)
    if dim is None:
        return amin(input, None, keepdim)
    return picked(input, argmin(input, dim), dim, keepdim)
