"""Layer and batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Tensor
from tynx._primitives.checks import FLOAT, common_dtype, expect_rank, expect_shape
from tynx._primitives.elementwise import sqrt, widened
from tynx._primitives.movement import reshape
from tynx._primitives.sources import zeros_as


def _layer_norm_rule(x: Operand, *affine: Operand, eps: float) -> Result:
    expect_rank("an input", x, 1)
    for operand in affine:
        expect_shape("a weight and a bias", operand, x.shape[-1:])
    return x.shape, common_dtype(FLOAT, x, *affine)


def _backward_rule(g: Operand, x: Operand, weight: Operand, eps: float) -> list[Result]:
    expect_shape("a gradient", g, _layer_norm_rule(x, weight, eps=eps)[0])
    dtype = common_dtype(FLOAT, g, x)
    return [(x.shape, dtype), (weight.shape, dtype), (weight.shape, dtype)]


def _standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(-1, keepdim=True)
    deviation = sqrt((centred * centred).mean(-1, keepdim=True) + eps)
    return centred / deviation, deviation


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return (_standardised(widened(x), eps)[0] * widened(weight) + widened(bias)).to(x.dtype)


def _layer_norm_backward(g: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    g = widened(g)
    normal, deviation = _standardised(widened(x), eps)
    scaled = g * widened(weight)
    along = (scaled * normal).mean(-1, keepdim=True)
    gradients = (
        (scaled - scaled.mean(-1, keepdim=True) - normal * along) / deviation,
        (g * normal).sum_to_size(weight.shape),
        g.sum_to_size(weight.shape),
    )
    return [gradient.to(x.dtype) for gradient in gradients]


def _batch_norm_rule(x: Operand, *channelwise: Operand, eps: float) -> Result:
    expect_rank("an input (batch, channels, …)", x, 2)
    for operand in channelwise:
        expect_shape("statistics, weight and bias", operand, x.shape[1:2])
    return x.shape, common_dtype(FLOAT, x, *channelwise)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return reshape(values, shape=(values.shape[0], *(1 for _ in x.shape[2:])))


def _products_rule(a: Operand, b: Operand, *centres: Operand) -> Result:
    expect_shape("a second factor", b, _batch_norm_rule(a, *centres, eps=0)[0])
    return a.shape[1:2], common_dtype(FLOAT, a, b)


def _centred(x: Tensor, centre: Tensor) -> Tensor:
    return widened(x) - _per_channel(widened(centre), x)


def _channel_products(a: Tensor, b: Tensor, a_centre: Tensor, b_centre: Tensor) -> Tensor:
    products = _centred(a, a_centre) * _centred(b, b_centre)
    return products.sum((0, *range(2, len(a.shape)))).to(a.dtype)


def _times_centred(g: Tensor, x: Tensor, centre: Tensor) -> Tensor:
    return (_per_channel(widened(g), x) * _centred(x, centre)).to(x.dtype)


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of axis 1."""
    axes = (0, *range(2, len(x.shape)))
    mean = x.mean(axes)
    # Moving the centre changes the variance only in the second order, which `shift` supplies.
    centre = mean.detach()
    squares, shift = channel_products(x, x, centre, centre), mean - centre
    return mean, squares / math.prod(x.shape[axis] for axis in axes) - shift * shift


def _batch_norm(x: Tensor, *channelwise: Tensor, eps: float) -> Tensor:
    mean, variance, weight, bias = (_per_channel(widened(values), x) for values in channelwise)
    return ((widened(x) - mean) * (weight / sqrt(variance + eps)) + bias).to(x.dtype)


def _batch_norm_gradient(
    g: Tensor, y: Tensor, needs: Sequence[bool], x: Tensor, *channelwise: Tensor, eps: float
) -> list[Tensor | None]:
    mean, variance, weight, _ = map(widened, channelwise)
    g, axes = widened(g), (0, *range(2, len(x.shape)))
    inverse = 1 / sqrt(variance + eps)
    scale = weight * inverse
    gradients: list[Tensor | None] = [g * _per_channel(scale, x) if needs[0] else None]
    if any(needs[1:]):
        total, along = g.sum(axes), channel_products(g, widened(x), zeros_as(mean), mean)
        spread = along * scale * inverse * inverse * -0.5
        gradients += [-total * scale, spread, along * inverse, total]
    return [None if gradient is None else gradient.to(x.dtype) for gradient in gradients]


layer_norm = Primitive(
    "layer_norm",
    _layer_norm_rule,
    lambda g, y, needs, x, weight, bias, eps: layer_norm_backward.many(g, x, weight, eps=eps),
    Keeps.INPUTS,
    decomposition=_layer_norm,
)
layer_norm_backward: Primitive = Primitive(
    "layer_norm_backward", _backward_rule, decomposition=_layer_norm_backward, results=3
)
channel_products: Primitive = Primitive(
    "channel_products",
    _products_rule,
    each(
        lambda g, y, a, b, a_centre, b_centre: _times_centred(g, b, b_centre),
        lambda g, y, a, b, a_centre, b_centre: _times_centred(g, a, a_centre),
    ),
    Keeps.INPUTS,
    decomposition=_channel_products,
    differentiable=2,
)
batch_norm = Primitive(
    "batch_norm", _batch_norm_rule, _batch_norm_gradient, Keeps.INPUTS, decomposition=_batch_norm
)
