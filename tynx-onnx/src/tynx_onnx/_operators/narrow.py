"""Rounding to the 8-, 6-, 4- and 2-bit types, whose values tensors of wider types hold."""

from __future__ import annotations

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where
from tynx.extend.primitives import log, round_, take, where
from tynx_onnx._ir.dtypes import NARROW_STORAGE, bits, numpy_dtype
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators.common import as_float, clamped, constant, operand

RoundMode = Literal["up", "down", "nearest"]


class _Format(NamedTuple):
    mantissa_bits: int
    least_exponent: int
    """Of a normal number."""
    greatest: float
    overflow: float | None
    """What a number beyond `greatest` becomes without saturation, if the format can say that."""
    signed_zero: bool = True


_FORMATS = {
    "float8_e4m3fn": _Format(3, -6, 448, math.nan),
    "float8_e4m3fnuz": _Format(3, -7, 240, math.nan, signed_zero=False),
    "float8_e5m2": _Format(2, -14, 57344, math.inf),
    "float8_e5m2fnuz": _Format(2, -15, 57344, math.nan, signed_zero=False),
    "float6_e2m3fn": _Format(3, 0, 7.5, None),
    "float6_e3m2fn": _Format(2, -2, 28, None),
    "float4_e2m1fn": _Format(1, 0, 6, None),
}
_POWERS_ONLY, _GREATEST_POWER = "float8_e8m0fnu", 127


def stored(x: Tensor | Narrow) -> Tensor:
    """The tensor that holds the values."""
    return x.values if isinstance(x, Narrow) else x


def integer_range(dtype: str) -> tuple[int, int]:
    count = 1 << bits(dtype)
    return (0, count - 1) if dtype.startswith("u") else (-count // 2, count // 2 - 1)


def straight_through(rounded: Tensor, x: Tensor, passes: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient going unchanged to `x` where `passes` holds."""
    return rounded.detach() - keep_where(passes, x.detach() - x)


def _nearby_power(magnitude: Tensor, least: int, greatest: int) -> Tensor:
    """An exact power of 2 within a factor of about √2 of each value, or the nearest one allowed."""
    exponents = round_(log(keep_where(magnitude > 0, magnitude, 2.0**least)) / math.log(2))
    powers = constant(np.exp2(np.arange(least, greatest + 1)), magnitude)
    return take(powers, (clamped(exponents, least, greatest) - least).long(), axis=0)


def _power_below(magnitude: Tensor, least: int, greatest: int) -> Tensor:
    power = _nearby_power(magnitude, least, greatest)
    return where((magnitude < power) & (power > 2.0**least), power * 0.5, power)


def _to_small_float(x: Tensor, kind: _Format, saturate: bool) -> Tensor:
    value = x.detach()
    step = _power_below(value.abs(), kind.least_exponent, 16) * 2.0**-kind.mantissa_bits
    rounded = round_(value / step) * step
    fits = rounded.abs() <= kind.greatest
    if saturate or kind.overflow is None:
        limited = clamped(rounded, -kind.greatest, kind.greatest)
    else:
        limited = where(fits, rounded, rounded * kind.overflow)
    if kind.overflow is None:
        limited = keep_where(limited == limited, limited, -0.0)  # These formats have no NaN.
    if not kind.signed_zero:
        limited = keep_where(limited != 0, limited)
    return straight_through(limited, x, fits)


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: RoundMode) -> Tensor:
    magnitude, least, greatest = x.detach().abs(), 2.0**-_GREATEST_POWER, 2.0**_GREATEST_POWER
    power = _power_below(magnitude, -_GREATEST_POWER, _GREATEST_POWER)
    if round_mode != "down":
        rises = magnitude > power if round_mode == "up" else magnitude >= power * 1.5
        power = where(rises & (power < greatest), power * 2, power)
    fits = (magnitude >= least) & (magnitude <= greatest)
    power = where(magnitude == magnitude if saturate else fits, power, operand(math.nan, power))
    # The least power is subnormal, so a GPU would flush it to zero in any arithmetic.
    return where(power > least, straight_through(power, x, fits), power)


@cache
def _overflows_to_zero(dtype: str) -> bool:
    """ONNX leaves a float out of range to ml_dtypes, whose versions either wrap it or give 0."""
    with np.errstate(invalid="ignore"):
        return not np.array(17, np.float32).astype(numpy_dtype(dtype))


def narrowed(x: Tensor, dtype: str, saturate: bool = True, round_mode: RoundMode = "up") -> Narrow:
    """`x` cast to a narrow type. A gradient passes straight through the rounding of a float."""
    if dtype in _FORMATS:
        return Narrow(_to_small_float(as_float(x), _FORMATS[dtype], saturate).float(), dtype)
    if dtype == _POWERS_ONLY:
        return Narrow(_to_power_of_two(as_float(x), saturate, round_mode).float(), dtype)
    low, high = integer_range(dtype)
    if x.dtype.is_floating_point and _overflows_to_zero(dtype):
        x = keep_where((x > low - 1) & (x < high + 1), x)
    wrapped = ((x.to(tynx.int64) - low) & (high - low)) + low
    return Narrow(wrapped.to(NARROW_STORAGE[dtype]), dtype)
