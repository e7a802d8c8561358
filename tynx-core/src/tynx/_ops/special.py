"""Special functions, computed from their classical series and continued fractions."""

from __future__ import annotations

import math

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._ops.arithmetic import where
from tynx._ops.pointwise import clamp, composed, cos, erf, exp, log, log1p, round, sin, sqrt
from tynx._primitives.elementwise import keep_where

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 8
"""How far an argument is raised before Stirling's series is used on it."""


@composed
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate for large inputs."""
    start, terms = (2.0, 24) if input.dtype is _dtypes.float64 else (1.25, 12)
    x = clamp(input, start, 28.0)
    square = x * x
    fraction = square + (2 * terms + 0.5)
    for k in range(terms, 0, -1):
        fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction
    return where(input > start, x * exp(-square) / (fraction * math.sqrt(math.pi)), 1 - erf(input))


@composed
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`."""
    size = where(input < 0, -input, input)
    target = keep_where(size < 1, size)
    # Winitzki's approximation, good to 0.2%, and then Halley's method.
    tail = log1p(-target.detach()) + log1p(target.detach())
    middle = tail * 0.5 + 2 / (math.pi * 0.147)
    y = sqrt(clamp(sqrt(middle * middle - tail / 0.147) - middle, 0.0))
    for _ in range(3 if input.dtype is _dtypes.float64 else 2):
        excess = where(target > 0.5, 1 - target - erfc(y), erf(y) - target)
        step = excess * exp(y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    y = keep_where(size <= 1, keep_where(size != 1, y, math.inf), math.nan)
    return where(input < 0, -y, y)


def _reflected(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where the input is negative; its mirror image there; and π times its offset from an integer.

    The last two are float64 where the backend has it: these formulas cancel near their zeros.
    """
    x = input.double() if _dtypes.float64 in input.device._dtypes else input
    negative = x < 0
    return negative, where(negative, 1 - x, x), keep_where(negative, x - round(x), 0.5) * math.pi


def _series(x: Tensor, coefficients: list[float]) -> Tensor:
    inverse_square = 1 / (x * x)
    total = inverse_square * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = (total + coefficient) * inverse_square
    return total


@composed
def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    negative, x, angle = _reflected(input)
    far = x + _SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    result = (far - 0.5) * log(far) - far + 0.5 * math.log(2 * math.pi) + _series(far, terms) * far
    for offset in range(_SHIFT):
        result = result - log(x + offset)
    result = where(negative, math.log(math.pi) - log(sin(angle).abs()) - result, result)
    known = keep_where((input != 1) & (input != 2), result.detach()) + (result - result.detach())
    result = where(result.abs() < 1, known, result)
    return keep_where(input.abs() != math.inf, result, math.inf)


@composed
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    negative, x, angle = _reflected(input)
    far = x + _SHIFT
    result = log(far) - 0.5 / far - _series(far, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    for offset in range(_SHIFT):
        result = result - 1 / (x + offset)
    result = where(negative, result - math.pi * cos(angle) / sin(angle), result)
    return keep_where(angle != 0, result, math.nan)
