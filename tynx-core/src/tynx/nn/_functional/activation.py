"""Activations."""

from __future__ import annotations

from tynx._engine.aliasing import assign
from tynx._engine.composites import composite
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops import pointwise
from tynx._ops.arguments import as_axis
from tynx._ops.arithmetic import where
from tynx._ops.pointwise import gelu as gelu  # Pickles name it here.
from tynx._ops.reductions import log_softmax, softmax
from tynx._ops.sampling import rand_like
from tynx._primitives import activation as primitives
from tynx._primitives.elementwise import keep_where, widened

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def delivered(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    """`result`, or with `inplace` the input overwritten by it."""
    if not inplace:
        return result
    if result is not input:
        assign(input, result)
    return input


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return delivered(input, pointwise.relu(input), inplace)


@composite
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`input` clamped to a range. There is no gradient at its ends."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: expected min_val <= max_val, got {min_val} and {max_val}")
    result = where(input <= min_val, min_val, where(input >= max_val, max_val, input))
    return delivered(input, result.to(input.dtype), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` clamped to [0, 6]."""
    return hardtanh(input, 0, 6, inplace)


@composite
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input`, times `negative_slope` where it is not positive."""
    return delivered(input, where(input > 0, input, input * negative_slope), inplace)


@composite
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one, or one for each channel of axis 1."""
    channels = input.shape[1] if len(input.shape) > 1 else 1
    if weight.numel() not in (1, channels):
        raise ShapeError(f"prelu: expected 1 or {channels} slopes, got shape {weight.shape}")
    shape = (weight.numel(), *(1 for _ in input.shape[2:])) if input.shape else ()
    return where(input > 0, input, input * weight.reshape(shape))


def _exponential_unit(x: Tensor, scale: float, rate: float = 1.0) -> Tensor:
    positive = x > 0
    below = keep_where(~positive, x)
    return where(positive, x, pointwise.expm1(below if rate == 1 else below * rate) * scale)


@composite
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return delivered(input, _exponential_unit(input, alpha), inplace)


@composite
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    return delivered(input, _exponential_unit(input, alpha, 1 / alpha), inplace)


@composite
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The self-normalising multiple of `elu`."""
    return delivered(input, _exponential_unit(input, _SELU_ALPHA) * _SELU_SCALE, inplace)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return delivered(input, primitives.swish(input), inplace)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(input))`, accurate in both tails."""
    x = widened(input)
    negative = x < 0
    return (keep_where(negative, x) - where(negative, x, -x).exp().log1p()).to(input.dtype)


@composite
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""
    scaled = input if beta == 1 else input * beta
    curve = -logsigmoid(-scaled)
    return where(scaled > threshold, input, curve if beta == 1 else curve / beta)


@composite
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return delivered(input, input * softplus(input).tanh(), inplace)


@composite
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`input / 6 + 1 / 2`, clamped to [0, 1]."""
    return delivered(input, relu6(input + 3) / 6, inplace)


@composite
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return delivered(input, input * hardsigmoid(input), inplace)


@composite
def softsign(input: Tensor) -> Tensor:
    """`input / (1 + |input|)`."""
    return input / (input.abs() + 1)


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    return input - input.tanh()


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zero within `lambd` of zero, and `input` elsewhere."""
    return keep_where(~(input.abs() <= lambd), input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`input` moved `lambd` toward zero, and no further than zero."""
    if lambd < 0:
        raise ValueError(f"softshrink: expected a lambd of 0 or more, got {lambd}")
    return keep_where(~(input.abs() <= lambd), where(input > 0, input - lambd, input + lambd))


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` where `input <= threshold`, and `input` elsewhere."""
    return delivered(input, keep_where(~(input <= threshold), input, value), inplace)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of an axis, times the sigmoid of the second."""
    size = input.shape[as_axis(dim, len(input.shape), "glu")]
    if size % 2:
        raise ShapeError(f"glu: expected an even size along dim {dim}, got shape {input.shape}")
    return input.narrow(dim, 0, size // 2) * input.narrow(dim, size // 2, size // 2).sigmoid()


def softmin(input: Tensor, dim: int | None = None, dtype: object = None) -> Tensor:
    """`softmax(-input)`."""
    return softmax(-input, dim, dtype)


def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable sample. With `hard` it is one-hot, with the soft sample's gradient."""
    draws = rand_like(logits, dtype="float32") * (1 - 2.0**-23) + 2.0**-24
    soft = log_softmax((logits - (-draws.log()).log().to(logits.dtype)) / tau, dim).exp()
    if not hard:
        return soft
    chosen = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return chosen + (soft - soft.detach())
