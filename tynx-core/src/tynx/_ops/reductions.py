"""Sums and means."""

from __future__ import annotations

import math
from typing import Any

from tynx import _dtypes
from tynx._dim import same
from tynx._engine.primitive import Primitive
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.arguments import Axes, Sizes, as_axes, as_axis, as_shape
from tynx._ops.conversion import clone
from tynx._ops.promotion import as_type
from tynx._primitives import activation, reduction
from tynx._primitives.checks import broadcasts_to
from tynx._primitives.elementwise import widened
from tynx._primitives.movement import reshape


def reduced(primitive: Primitive, x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    """Apply a reduction over PyTorch's `dim`."""
    axes = as_axes(dim, len(x.shape), primitive.name)
    return primitive(x, axes=axes, keepdims=bool(keepdim)) if axes else clone(x)


def accumulator(x: Tensor, dtype: Any) -> Tensor:
    """`x` in the dtype that PyTorch sums it in."""
    if dtype is not None:
        return as_type(x, _dtypes.as_dtype(dtype))
    return x if x.dtype.is_floating_point else as_type(x, _dtypes.int64)


def sum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum over some axes, or all. Integers and bools sum as int64."""
    return reduced(reduction.sum_, accumulator(input, dtype), dim, keepdim)


def mean(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean over some axes, or all."""
    x = accumulator(input, dtype)
    if not x.dtype.is_floating_point:
        raise DTypeError(f"mean: expected a floating-point tensor, got {input.dtype}")
    count = math.prod(x.shape[axis] for axis in as_axes(dim, len(x.shape), "mean"))
    return as_type(reduced(reduction.sum_, widened(x), dim, keepdim) / count, x.dtype)


def sum_to_size(self: Tensor, *size: Sizes) -> Tensor:
    """Undo broadcasting from `size`, by summing."""
    shape = as_shape(size)
    if self.shape is shape or same(self.shape, shape):
        return self
    if not broadcasts_to(shape, self.shape):
        raise ShapeError(
            f"sum_to_size: expected a shape that broadcasts to {self.shape}, got {shape}"
        )
    padded = (None,) * (len(self.shape) - len(shape)) + shape
    axes = tuple(
        axis
        for axis, (have, want) in enumerate(zip(self.shape, padded, strict=True))
        if want is None or (not same(have, want) and (same(want, 1) or have != want))
    )
    total = reduction.sum_(self, axes=axes, keepdims=False) if axes else self
    return total if same(total.shape, shape) else reshape(total, shape=shape)


def _normalised(primitive: Primitive, x: Tensor, dim: int | None, dtype: Any) -> Tensor:
    x = x if dtype is None else as_type(x, _dtypes.as_dtype(dtype))
    if dim is None:
        dim = 0 if len(x.shape) in (0, 1, 3) else 1  # PyTorch's deprecated guess
    axis = as_axis(dim, len(x.shape), primitive.name)
    if not x.shape:
        return reshape(primitive(reshape(x, shape=(1,)), axis=0), shape=())
    return primitive(x, axis=axis)


def softmax(input: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """Exponentials that sum to 1 along `dim`."""
    return _normalised(activation.softmax, input, dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    return _normalised(activation.log_softmax, input, dim, dtype)
