"""Activations, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from tynx import Tensor, expm1
from tynx.extend import primitives
from tynx.extend.arrays import keep_where
from tynx.extend.primitives import argmax
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    along,
    as_float,
    axis_of,
    clamped,
    comparable,
    counting,
    expect_broadcast,
    operand,
    reshaped,
)

_FLOAT32_MAX = 3.4028234663852886e38


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return x.relu()


@lowers("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return primitives.sigmoid(x)


@lowers("Tanh")
def tanh(x: Tensor) -> Tensor:
    return primitives.tanh(x)


@lowers("Gelu", since=20)
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return primitives.gelu(x, approximate=approximate)


@lowers("GeGLU", since=29)
def geglu(a: Tensor, b: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return primitives.mul(gelu(a, approximate=approximate), b)


@lowers("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * primitives.sigmoid(x if alpha == 1 else x * alpha)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return primitives.where(x > 0, x, x * alpha)


@lowers("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    expect_broadcast("the slope", slope, x.shape)
    return primitives.where(x > 0, x, primitives.mul(x, slope))


@lowers("PRelu", until=7)
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    by_channel = slope.ndim == 1 and x.ndim > 2 and slope.shape[0] == x.shape[1]
    return prelu(x, along(slope, 1, x.ndim) if by_channel else slope)


@lowers("ThresholdedRelu", since=1)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return keep_where(x > alpha, x)


@lowers("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = as_float(x)
    return primitives.where(wide < -lambd, wide + bias, keep_where(wide > lambd, wide - bias)).to(
        x.dtype
    )


@lowers("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # The branch that is not taken must stay finite, or its gradient would be NaN.
    return primitives.where(x > 0, x, expm1(keep_where(~(x > 0), x)) * alpha)


@lowers("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@lowers("Selu", until=6)
def selu_with_short_defaults(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return selu(x, alpha=alpha, gamma=gamma)


@lowers("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    wide = as_float(x)
    below = expm1(keep_where(~(wide > 0), wide) / alpha) * alpha
    return primitives.where(wide > 0, x, below.to(x.dtype))


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamped(as_float(x) * alpha + beta, 0, 1).to(x.dtype)


@lowers("HardSwish", since=14)
def hard_swish(x: Tensor) -> Tensor:
    wide = as_float(x)
    return (wide * hard_sigmoid(wide, alpha=1 / 6)).to(x.dtype)


@lowers("Softplus")
def softplus(x: Tensor) -> Tensor:
    wide = as_float(x)
    positive = wide > 0
    tail = primitives.log1p(primitives.exp(primitives.where(positive, -wide, wide)))
    return (keep_where(positive, wide) + tail).to(x.dtype)


@lowers("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@lowers("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    wide = as_float(x)
    return (wide * primitives.tanh(softplus(wide))).to(x.dtype)


@lowers("Clip", since=11)
@lowers("Clip", until=6)
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = (reshaped(b) if isinstance(b, Tensor) else b for b in (min, max))
    if not isinstance(low, Tensor) and low == 0:
        x = x.relu()
    elif low is not None:
        x = primitives.maximum(x, operand(low, x))
    return x if high is None else primitives.minimum(x, operand(high, x))


@lowers("Clip", since=6, until=11)
def clip_to_floats(x: Tensor, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Tensor:
    return clip(x, min, max)


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    if x.shape[axis] == 0:
        return x.detach()
    first = argmax(x, axis=axis).unsqueeze(axis)
    first, each = comparable(x.shape[axis], first, counting(x.shape[axis], x, axis, x.ndim))
    return (first == each).to(x.dtype)


def _softmax_like(name: str, function: Callable[..., Tensor], gradient: bool = True) -> None:
    @lowers(name, since=13, gradient=gradient)
    def over_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis=axis_of(axis, x.ndim))

    @lowers(name, until=13, gradient=gradient)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = axis_of(axis, x.ndim)
        rows = reshaped(x, *x.shape[:axis], math.prod(x.shape[axis:]))
        return reshaped(function(rows, axis=axis), *x.shape)


_softmax_like("Softmax", primitives.softmax)
_softmax_like("LogSoftmax", primitives.log_softmax)
_softmax_like("Hardmax", _hardmax, gradient=False)
