"""Sums, moments, norms and softmax."""

from __future__ import annotations

import math
from typing import Any

from tynx import _dtypes
from tynx._dim import same, size_max
from tynx._engine.composites import composite
from tynx._engine.primitive import Primitive
from tynx._engine.shortcuts import shortcut
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.arguments import Axes, Sizes, as_axes, as_axis, as_shape, numpy_names
from tynx._ops.conversion import clone
from tynx._ops.promotion import as_floating, as_type
from tynx._primitives import activation, reduction
from tynx._primitives.checks import broadcasts_to
from tynx._primitives.elementwise import keep_where, widened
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


@shortcut
@numpy_names
def sum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum over some axes, or all. Integers and bools sum as int64."""
    return reduced(reduction.sum_, accumulator(input, dtype), dim, keepdim)


@numpy_names
def mean(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean over some axes, or all."""
    x = accumulator(input, dtype)
    if not x.dtype.is_floating_point:
        raise DTypeError(f"mean: expected a floating-point tensor, got {input.dtype}")
    total = sum(widened(x), dim, keepdim)
    return as_type(total / _count(x, dim, "mean"), x.dtype)


def _count(x: Tensor, dim: Axes, operation: str) -> int:
    if dim is None:
        return math.prod(x.shape)
    return math.prod(x.shape[axis] for axis in as_axes(dim, len(x.shape), operation))


@shortcut
@numpy_names
def prod(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The product over some axes, or all. Integers and bools multiply as int64."""
    return reduced(reduction.prod, accumulator(input, dtype), dim, keepdim)


@numpy_names
def nansum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`sum`, skipping NaN."""
    return sum(keep_where(input == input, input), dim, keepdim, dtype=dtype)


@numpy_names
def nanmean(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """`mean`, skipping NaN."""
    x = _floats(input, "nanmean")
    return as_type(nansum(x, dim, keepdim) / sum(x == x, dim, keepdim), input.dtype)


@numpy_names
def count_nonzero(input: Tensor, dim: Axes = None) -> Tensor:
    """How many elements are not zero."""
    return sum(input.bool(), dim)


@numpy_names
def any(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether any element is not zero."""
    return sum(input.bool(), dim, keepdim) > 0


@numpy_names
def all(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    return sum(~input.bool(), dim, keepdim) == 0


def _floats(x: Tensor, operation: str) -> Tensor:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{operation}: expected a floating-point tensor, got {x.dtype}")
    return widened(x)


def _root(x: Tensor, degree: float = 2) -> Tensor:
    """A root whose gradient at 0 is 0 and not infinite, as for PyTorch's norms."""
    nonzero = x != 0
    return keep_where(nonzero, keep_where(nonzero, x, 1) ** (1 / degree))


def _variance(
    input: Tensor, dim: Axes, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    if isinstance(dim, bool):  # var(x, False) is PyTorch's older signature.
        dim, unbiased = None, dim
    if correction is None:
        correction = int(unbiased is None or unbiased)
    x = _floats(input, "var")
    centred = x - mean(x, dim, True)
    freedom: Any = _count(x, dim, "var") - correction
    return sum(centred * centred, dim, keepdim) / size_max(freedom, 0)


@numpy_names
def var(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance: the squared deviations over `n - correction`, by default `n - 1`."""
    return as_type(_variance(input, dim, unbiased, keepdim, correction), input.dtype)


@numpy_names
def std(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return as_type(_root(_variance(input, dim, unbiased, keepdim, correction)), input.dtype)


@numpy_names
def var_mean(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    centre = mean(input, None if isinstance(dim, bool) else dim, keepdim)
    return var(input, dim, unbiased, keepdim, correction=correction), centre


@numpy_names
def std_mean(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    centre = mean(input, None if isinstance(dim, bool) else dim, keepdim)
    return std(input, dim, unbiased, keepdim, correction=correction), centre


@numpy_names
@composite
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    """The p-norm of the elements along some axes, or all. "fro" is the 2-norm."""
    order = 2 if p is None or p == "fro" else p
    if isinstance(order, str):
        raise ValueError(f'norm: expected a number or "fro" as the order, got {p!r}')
    given = input if dtype is None else input.to(dtype)
    x = _floats(given, "norm")
    if order == 2:
        result = _root(sum(x * x, dim, keepdim))
    elif order == 1:
        result = sum(x.abs(), dim, keepdim)
    elif order == 0:
        result = sum(x.sign().abs(), dim, keepdim)
    elif math.isinf(order):
        result = reduced(reduction.max_ if order > 0 else reduction.min_, x.abs(), dim, keepdim)
    else:
        result = _root(sum(x.abs() ** order, dim, keepdim), order)
    return as_type(result, given.dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of `input - other`."""
    return norm(input - other, p)


@numpy_names
@composite
def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))`, without overflow on the way."""
    given = as_floating(input)
    x = widened(given)
    if _count(x, dim, "logsumexp") == 0:
        return sum(given, dim, keepdim).log()
    peak = reduced(reduction.max_, x.detach(), dim, True)
    peak = keep_where(peak.abs() != math.inf, peak)
    total = sum((x - peak).exp(), dim, keepdim)
    return as_type(total.log() + reshape(peak, shape=total.shape), given.dtype)


@shortcut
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


@shortcut
@numpy_names
def softmax(input: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """Exponentials that sum to 1 along `dim`."""
    return _normalised(activation.softmax, input, dim, dtype)


@shortcut
@numpy_names
def log_softmax(input: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    return _normalised(activation.log_softmax, input, dim, dtype)
