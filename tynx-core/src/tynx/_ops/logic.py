"""Truth values, tests for NaN and infinity, and closeness."""

from __future__ import annotations

import math

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError
from tynx._ops.dtype_limits import finfo
from tynx._ops.promotion import as_floating, as_type
from tynx._primitives.elementwise import keep_where, widened


def _truth(x: Tensor) -> Tensor:
    return as_type(x, _dtypes.bool_)


def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return ~_truth(input)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both are not zero."""
    return _truth(input) & _truth(other)


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either is not zero."""
    return _truth(input) | _truth(other)


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one is not zero."""
    return _truth(input) ^ _truth(other)


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return input != input


def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return as_floating(input).abs() == math.inf


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is positive infinity."""
    return input == math.inf


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is negative infinity."""
    return input == -math.inf


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return as_floating(input).abs() < math.inf


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities: by default with 0 and the dtype's extremes."""
    if not input.dtype.is_floating_point:
        return input.clone()
    limits = finfo(input.dtype)
    result = keep_where(input == input, input, nan or 0.0)
    result = keep_where(input != math.inf, result, limits.max if posinf is None else posinf)
    return keep_where(input != -math.inf, result, limits.min if neginf is None else neginf)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`."""
    if input.dtype is not other.dtype:
        raise DTypeError(f"isclose: expected one dtype, got {input.dtype} and {other.dtype}")
    a, b = (widened(as_floating(x.detach())) for x in (input, other))
    error = (a - b).abs()
    close = (input == other) | (isfinite(error) & (error <= b.abs() * rtol + atol))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all the elements are equal."""
    return input.shape == other.shape and bool((input == other).all())


def isin(elements: Tensor, test_elements: Tensor | float, *, invert: bool = False) -> Tensor:
    """Whether each element occurs in `test_elements`."""
    if isinstance(test_elements, Tensor):
        found = (elements.unsqueeze(-1) == test_elements.ravel()).any(-1)
    else:
        found = elements == test_elements
    return ~found if invert else found
