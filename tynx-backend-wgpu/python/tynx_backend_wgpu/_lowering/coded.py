"""Layers on 8-bit codes, for matrix units. A code less its zero point is exact in float16."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from .. import _values as values
from .._planner import Planner
from .._values import Value
from . import windows
from .layers import matmul

_WINDOW = ("groups", "strides", "pads_before", "pads_after", "dilations")


def _apply(planner: Planner, name: str, x: Value, number: float) -> Value:
    return planner.apply(name, x, values.constant(number, "float32"))


def _centred(planner: Planner, codes: Value, zero: Value) -> Value:
    return planner.apply("sub", planner.cast(codes, "float32"), planner.cast(zero, "float32"))


def _clamped(planner: Planner, x: Value, low: float, high: float) -> Value:
    x = x if low == -math.inf else _apply(planner, "maximum", x, low)
    return x if high == math.inf else _apply(planner, "minimum", x, high)


def _saturated(planner: Planner, x: Value, low: float, high: float) -> Value:
    """Rounded within the bounds. A NaN becomes `low`."""
    bounds = (values.constant(bound, "float32") for bound in (low, high))
    code = "select(clamp(round({0}), {1}, {2}), {1}, is_nan_f32({0}))"
    return planner.term(code, "float32", x, *bounds)


def _finished(
    planner: Planner, sums: Value, trailing: int, *rest: Value, dtype: Any, **how: Any
) -> Value:
    """`rest` is the scale and the bias of the axis before the `trailing` ones, and any residual."""
    scale, bias = (planner.reshape(x, (*x.shape, *[1] * trailing)) for x in rest[:2])
    y: Value = planner.apply("add", planner.apply("mul", sums, scale), bias)
    for codes in rest[2:]:
        y = _saturated(planner, y, how["own_low"], how["own_high"]) if how["rounds"] else y
        other = _apply(planner, "sub", planner.cast(codes, "float32"), how["residual_zero"])
        parts = ((y, how["own_gain"]), (other, how["residual_gain"]))
        y = planner.apply("add", *(_apply(planner, "mul", *part) for part in parts))
    if dtype == "float32":
        return _clamped(planner, y, how["low"], how["high"])
    y = _saturated(planner, y, how["low"], how["high"])
    return planner.cast(_apply(planner, "add", y, how["zero"]), str(dtype))


def _layer(
    is_conv: bool,
    planner: Planner,
    x: Value,
    weight: Value,
    x_zero: Value,
    weight_zero: Value,
    *rest: Value,
    **how: Any,
) -> Value:
    product: Callable[..., Value] = matmul
    if is_conv:
        product = functools.partial(windows.conv, **{name: how[name] for name in _WINDOW})
        weight_zero = planner.reshape(weight_zero, (*weight_zero.shape, *[1] * (len(x.shape) - 1)))
    factors = _centred(planner, x, x_zero), _centred(planner, weight, weight_zero)
    before, planner.half_precision = planner.half_precision, True
    sums = product(planner, *factors)
    planner.half_precision = before
    return _finished(planner, sums, (len(x.shape) - 2) * is_conv, *rest, **how)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "conv_quantized": functools.partial(_layer, True),
    "matmul_quantized": functools.partial(_layer, False),
}
