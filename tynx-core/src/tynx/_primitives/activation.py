"""Activations and softmax."""

from __future__ import annotations

import math

from tynx._dim import same
from tynx._engine.primitive import Keeps, Primitive, each
from tynx._engine.tensor import Tensor
from tynx._primitives.checks import FLOAT, float_like
from tynx._primitives.elementwise import (
    erf,
    exp,
    keep_where,
    log1p,
    maximum,
    tanh,
    unary,
    where,
    widened,
)
from tynx._primitives.reduction import max_
from tynx._primitives.sources import scalar

GELU_CUBIC = 0.044715
GELU_SLOPE = math.sqrt(2 / math.pi)


def _sigmoid(x: Tensor) -> Tensor:
    # exp of a value that is never positive cannot overflow, so neither tail loses precision.
    wide = widened(x)
    small = exp(where(wide < 0, wide, -wide))
    return (keep_where(wide < 0, small, 1) / (1 + small)).to(x.dtype)


def _swish_backward(g: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(widened(x))
    return (widened(g) * gate * (1 + widened(x) * (1 - gate))).to(g.dtype)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return tanh((x + x * x * x * GELU_CUBIC) * GELU_SLOPE)
    return erf(x * math.sqrt(0.5))


def _gelu(x: Tensor, approximate: str) -> Tensor:
    wide = widened(x)
    return (wide * 0.5 * (1 + _gelu_gate(wide, approximate))).to(x.dtype)


def _gelu_backward(g: Tensor, x: Tensor, approximate: str) -> Tensor:
    x = widened(x)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (1 + x * x * (3 * GELU_CUBIC))
    else:
        slope = exp(x * x * -0.5)
    return (widened(g) * 0.5 * (1 + gate + x * slope * GELU_SLOPE)).to(g.dtype)


def _shifted(x: Tensor, axis: int) -> Tensor:
    x = widened(x)
    return x if same(x.shape[axis], 0) else x - max_(x.detach(), axes=(axis,), keepdims=True)


def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = exp(_shifted(x, axis))
    return (weights / weights.sum(axis, keepdim=True)).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    # The peak's 1 stays out of the sum, so that a probability near 1 keeps its small logarithm.
    peaks = (shifted == 0).to(shifted.dtype)
    rest = (exp(shifted) - peaks).sum(axis, keepdim=True) + (peaks.sum(axis, keepdim=True) - 1)
    return (shifted - log1p(rest)).to(x.dtype)


def _softmax_backward(g: Tensor, y: Tensor, axis: int) -> Tensor:
    wide_g, wide_y = widened(g), widened(y)
    return (wide_y * (wide_g - (wide_g * wide_y).sum(axis, keepdim=True))).to(g.dtype)


relu = unary(
    "relu",
    FLOAT,
    lambda g, y, x: relu_backward(g, y),
    Keeps.OUTPUT,
    lambda x: maximum(x, scalar(0, x.dtype, x.device)),
)
relu_backward: Primitive = Primitive(
    "relu_backward", float_like, decomposition=lambda g, y: keep_where(y > 0, g)
)
sigmoid = unary("sigmoid", FLOAT, lambda g, y, x: g * y * (1 - y), Keeps.OUTPUT, _sigmoid)
# As one primitive it keeps only its input for the gradient, which is then one pass.
swish = unary(
    "swish", FLOAT, lambda g, y, x: swish_backward(g, x), Keeps.INPUTS, lambda x: x * sigmoid(x)
)
swish_backward: Primitive = Primitive("swish_backward", float_like, decomposition=_swish_backward)
gelu = unary("gelu", FLOAT, lambda g, y, x, **how: gelu_backward(g, x, **how), Keeps.INPUTS, _gelu)
gelu_backward: Primitive = Primitive("gelu_backward", float_like, decomposition=_gelu_backward)
softmax = Primitive(
    "softmax",
    float_like,
    each(lambda g, y, x, axis: softmax_backward(g, y, axis=axis)),
    Keeps.OUTPUT,
    decomposition=_softmax,
)
softmax_backward: Primitive = Primitive(
    "softmax_backward", float_like, decomposition=_softmax_backward
)
log_softmax = Primitive(
    "log_softmax",
    float_like,
    each(lambda g, y, x, axis: g - exp(y) * g.sum(axis, keepdim=True)),
    Keeps.OUTPUT,
    decomposition=_log_softmax,
)
