"""Mathematical functions of each element. Integer tensors give float32.

Where a formula has two branches, each gets only inputs that it is finite for: `where` would turn
the unused branch's infinite gradient into NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tynx._engine.composites import composite
from tynx._engine.dispatch import apply
from tynx._engine.primitive import Primitive
from tynx._engine.shortcuts import shortcut, unary_shortcut
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import is_tracing
from tynx._ops.arithmetic import binary, maximum, minimum, where
from tynx._ops.conversion import clone
from tynx._ops.promotion import Number, Operand, as_floating, as_type, promoted
from tynx._primitives import activation, elementwise
from tynx._primitives.elementwise import keep_where, widened

_Unary = Callable[[Tensor], Tensor]
_HUGE = 2.0**28
"""Beyond this, `x * x + 1` is `x * x` in every dtype."""


def _of_floats(primitive: Primitive, doc: str) -> _Unary:
    def function(input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"{primitive.name}: expected a Tensor, got {type(input).__name__}")
        result: Tensor = apply(primitive, (as_floating(input),))
        return result

    function.__name__ = function.__qualname__ = primitive.name
    function.__doc__ = doc
    return unary_shortcut(function)


def composed(formula: _Unary) -> _Unary:
    """Give a formula floats of 32 bits or more, and round its result once."""

    @functools.wraps(formula)
    def function(input: Tensor) -> Tensor:
        x = as_floating(input)
        return as_type(formula(widened(x)), x.dtype)

    return function


exp = _of_floats(elementwise.exp, "e to the power of each element.")
log = _of_floats(elementwise.log, "The natural logarithm.")
log1p = _of_floats(elementwise.log1p, "`log(1 + input)`, accurate near 0.")
sqrt = _of_floats(elementwise.sqrt, "The square root.")
sin = _of_floats(elementwise.sin, "The sine.")
cos = _of_floats(elementwise.cos, "The cosine.")
tanh = _of_floats(elementwise.tanh, "The hyperbolic tangent.")
erf = _of_floats(elementwise.erf, "The error function.")
sigmoid = _of_floats(activation.sigmoid, "`1 / (1 + exp(-input))`.")


@unary_shortcut
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return activation.relu(input) if input.dtype.is_floating_point else maximum(input, 0)


def square(input: Tensor) -> Tensor:
    """`input * input`."""
    return input**2


@composite
def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return 1 / input


@composed
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    return 1 / sqrt(input)


@composed
def exp2(input: Tensor) -> Tensor:
    """2 to the power of each element."""
    return 2**input


@composed
def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    small = input.abs() < 0.5
    near = keep_where(small, input)
    return where(small, tanh(near * 0.5) * (exp(near) + 1), exp(input) - 1)


def _logarithm(x: Tensor, base: int) -> Tensor:
    # Dividing by log(base) can miss an exact power by one bit, which floor() would then magnify.
    estimate = log(x) / math.log(base)
    nearest = elementwise.round_(estimate.detach())
    exact = (base**nearest == x) & (nearest.abs() < math.inf)
    return estimate + keep_where(exact, nearest - estimate.detach())


@composed
def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _logarithm(input, 2)


@composed
def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _logarithm(input, 10)


@composite
@composed
def tan(input: Tensor) -> Tensor:
    """The tangent."""
    return sin(input) / cos(input)


def atan2(input: Operand, other: Operand) -> Tensor:
    """The angle of the point (`other`, `input`)."""
    return binary(elementwise.atan2, input, other, floating=True)


@composite
@composed
def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    return atan2(input, sqrt((1 - input) * (1 + input)))


@composite
@composed
def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    return atan2(sqrt((1 - input) * (1 + input)), input)


@composite
def atan(input: Tensor) -> Tensor:
    """The inverse tangent."""
    return atan2(input, 1.0)


@composite
@composed
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    up, down = exp(input * 0.5), exp(input * -0.5)  # Halved, or exp overflows before cosh does.
    return up * 0.5 * up + down * 0.5 * down


@composite
@composed
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return tanh(input) * cosh(input)


@composite
@composed
def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    size = where(input < 0, -input, input)
    huge = size > _HUGE
    x = keep_where(~huge, size)
    usual = log1p(x + x * x / (sqrt(x * x + 1) + 1))
    result = where(huge, log(keep_where(huge, size, 1)) + math.log(2), usual)
    return where(input < 0, -result, result)


@composite
@composed
def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    huge = input > _HUGE
    excess = keep_where(~huge, input, 2) - 1
    return where(huge, log(input) + math.log(2), log1p(excess + sqrt(excess) * sqrt(excess + 2)))


@composite
@composed
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return (log1p(input) - log1p(-input)) * 0.5


def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return input * (180 / math.pi)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is clamped to [eps, 1 - eps] first."""
    x = as_floating(input)
    p = widened(x) if eps is None else clamp(widened(x), eps, 1 - eps)
    return as_type(log(p / (1 - p)), x.dtype)


def floor(input: Tensor) -> Tensor:
    """Round down."""
    return elementwise.floor(input) if input.dtype.is_floating_point else clone(input)


@composite
def ceil(input: Tensor) -> Tensor:
    """Round up."""
    return -elementwise.floor(-input) if input.dtype.is_floating_point else clone(input)


def trunc(input: Tensor) -> Tensor:
    """Round toward zero."""
    return where(input < 0, ceil(input), floor(input))


def frac(input: Tensor) -> Tensor:
    """What `trunc` removes."""
    return input - trunc(input)


def round(input: Tensor, decimals: int = 0) -> Tensor:
    """Round to the nearest, with halves going to the even neighbour."""
    if decimals == 0:
        return elementwise.round_(input) if input.dtype.is_floating_point else clone(input)
    x, scale = widened(input), 10 ** abs(decimals)
    if decimals > 0:
        return as_type(elementwise.round_(x * scale) / scale, input.dtype)
    return as_type(elementwise.round_(x / scale) * scale, input.dtype)


@composite
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1. NaN gives 0."""
    if not input.dtype.is_signed:
        return as_type(input != 0, input.dtype)
    # The last branch is always 0, but keeps the result on the tape with a gradient of 0.
    zero = keep_where(input != input, keep_where(input == input, input))
    return keep_where(~(input > 0), keep_where(~(input < 0), zero, -1), 1)


def signbit(input: Tensor) -> Tensor:
    """Whether each element is negative, or a negative zero."""
    x = input.detach()
    return (x < 0) | (1 / x < 0) if x.dtype.is_floating_point else x < 0


def copysign(input: Tensor, other: Operand) -> Tensor:
    """`input`'s magnitude with `other`'s sign."""
    x, signs = promoted(input, other, floating=True)
    return where(signbit(signs), -x.abs(), x.abs())


@composite
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element, or the bound that it lies beyond. The gradient passes at the bounds too."""
    if min is None and max is None:
        raise ValueError("clamp: expected min, max or both")
    if not is_tracing() and not any(getattr(x, "requires_grad", False) for x in (input, min, max)):
        input = input if min is None else maximum(input, min)
        return input if max is None else minimum(input, max)
    # `where`, because `maximum` would halve the gradient of an element that equals its bound.
    if min is not None:
        input = where(_or_nan(input < min, min), min, input)
    if max is not None:
        input = where(_or_nan(input > max, max), max, input)
    return input


def _or_nan(beyond: Tensor, bound: Operand) -> Tensor:
    if isinstance(bound, Tensor):
        return beyond | (bound != bound) if bound.dtype.is_floating_point else beyond
    return beyond | True if isinstance(bound, float) and math.isnan(bound) else beyond


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above."""
    return clamp(input, None, max)


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The greater of each pair. NaN loses."""
    return where((input >= other) | (other != other), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The lesser of each pair. NaN loses."""
    return where((input <= other) | (other != other), input, other)


def hypot(input: Tensor, other: Tensor) -> Tensor:
    """`sqrt(input² + other²)`, without overflow on the way."""
    larger = fmax(input.detach().abs(), other.detach().abs())
    scale = keep_where((larger > 0) & (larger < math.inf), larger, 1)
    return where(
        larger == math.inf, larger, sqrt((input / scale) ** 2 + (other / scale) ** 2) * scale
    )


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow on the way."""
    first = input > other
    larger, smaller = where(first, input, other), where(first, other, input)
    both_infinite = (input == other) & (input.abs() == math.inf)
    return larger + log1p(exp(keep_where(~both_infinite, smaller - larger)))


def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
    x, y = promoted(input, other, floating=True)
    return x * log(keep_where((x != 0) | ~((y <= 0) | (y == math.inf)), y, 1))


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, exact at both ends."""
    gap = end - input
    if isinstance(weight, Tensor):
        return where(weight < 0.5, input + gap * weight, end - gap * (1 - weight))
    return input + gap * weight if weight < 0.5 else end - gap * (1 - weight)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return input + tensor1 * value * tensor2


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return input + tensor1 * value / tensor2


@shortcut
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function, exact or by its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'gelu: expected approximate "none" or "tanh", got {approximate!r}')
    return activation.gelu(input, approximate=approximate)
