"""Normalisation."""

from __future__ import annotations

import math
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import filled, keep_where, zeros_as
from tynx.extend.primitives import sqrt
from tynx_onnx._operators import reductions
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    along,
    as_float,
    axes_of,
    axis_of,
    expanded,
    expect_broadcast,
    reshaped,
    tensor_dtype,
)


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the axes kept."""
    mean = reductions.mean(x, axes, True)
    centred = x - mean
    return mean, reductions.mean(centred * centred, axes, True)


def _channels(x: Tensor) -> int:
    if x.ndim < 2:
        raise ValueError(f"expected an input (batch, channels, …), got shape {list(x.shape)}")
    return x.shape[1]


@lowers("BatchNormalization", ignores=("is_test",))
def batch_norm(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    shape, given = x.shape, (mean, variance, scale, bias)
    if x.ndim == 1 or not spatial:
        x = reshaped(x, shape[0], math.prod(shape[1:]))
        given = tuple(reshaped(values, math.prod(values.shape)) for values in given)  # type: ignore[assignment]
    # Before opset 14, a node was in training mode if it had the outputs for it.
    training = training_mode or (ctx.opset < 14 and any(map(ctx.wants, range(1, 5))))
    wide = as_float(x) if training or any(v.dtype is not x.dtype for v in given) else x
    operands = [values.to(wide.dtype) for values in given]
    statistics = []
    if training:
        current = list(primitives.channel_moments(wide))
        pairs = zip(operands[:2], current, strict=True)
        statistics = [old * momentum + new * (1 - momentum) for old, new in pairs] + current
        operands[:2] = current
    y = primitives.batch_norm(wide, *operands, eps=float(epsilon)).to(x.dtype)
    return reshaped(y, *shape), *(reshaped(s, *mean.shape).to(mean.dtype) for s in statistics)


def standardised(x: Tensor, epsilon: float) -> Tensor:
    """`x` with mean 0 and variance 1 along its last axis."""
    ones = filled(x.shape[-1:], 1, x.dtype, x.device)
    return primitives.layer_norm(x, ones, zeros_as(ones), eps=float(epsilon))


def layer_normalised(
    x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, axis: int
) -> Tensor:
    lead, size = x.shape[:axis], x.shape[axis:]
    rows = reshaped(x, *lead, math.prod(size))
    affine = [scale, zeros_as(scale, size) if bias is None else bias]
    for name, values in zip(("the scale", "the bias"), affine, strict=True):
        expect_broadcast(name, values, x.shape)
    if any(values.ndim > len(size) or values.dtype is not x.dtype for values in affine):
        normal = reshaped(standardised(as_float(rows), epsilon), *x.shape)
        return (normal * as_float(affine[0]) + as_float(affine[1])).to(x.dtype)
    affine = [reshaped(expanded(values, *size), rows.shape[-1]) for values in affine]
    return reshaped(primitives.layer_norm(rows, *affine, eps=float(epsilon)), *x.shape)


# Before opset 17 this was ONNX Runtime's own operator, in the default domain.
@lowers("LayerNormalization")
def layer_norm(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    y = layer_normalised(x, scale, bias, epsilon, axis)
    if not ctx.wants(1) and not ctx.wants(2):
        return y, None, None  # type: ignore[return-value]
    mean, variance = moments(as_float(x), tuple(range(axis, x.ndim)))
    stash = tensor_dtype(stash_type)
    return y, mean.to(stash), (1 / sqrt(variance + epsilon)).to(stash)


@lowers("RMSNormalization", since=23)
@lowers("SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    expect_broadcast("the scale", scale, x.shape)
    wide, axes = as_float(x), tuple(range(axis_of(axis, x.ndim), x.ndim))
    inverse = 1 / sqrt(reductions.mean(wide * wide, axes, True) + epsilon)
    if len(axes) == 1 and scale.shape == x.shape[-1:] and scale.dtype == x.dtype == wide.dtype:
        y = primitives.rms_norm(x, scale, eps=float(epsilon))
    else:
        y = (wide * inverse).to(x.dtype).to(scale.dtype) * scale
    return y, inverse.to(tensor_dtype(stash_type))


def _standardised_groups(x: Tensor, groups: int, epsilon: float) -> Tensor:
    if groups < 1 or _channels(x) % groups:
        raise ValueError(f"expected groups that divide {x.shape[1]} channels, got {groups}")
    members = x.shape[1] // groups * math.prod(x.shape[2:])
    return standardised(reshaped(as_float(x), x.shape[0], groups, members), epsilon)


def _affine(normal: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if not scale.shape == bias.shape == normal.shape[1:2]:
        raise ValueError(
            f"expected a scale and a bias of shape [{normal.shape[1]}], got {list(scale.shape)} "
            f"and {list(bias.shape)}"
        )
    scale, bias = (along(values.to(normal.dtype), 1, normal.ndim) for values in (scale, bias))
    return normal * scale + bias


@lowers("GroupNormalization", since=21, ignores=("stash_type",))
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    normal = reshaped(_standardised_groups(x, num_groups, epsilon), *x.shape)
    return _affine(normal, scale, bias).to(x.dtype)


@lowers("GroupNormalization", since=18, until=21)
def group_norm_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    groups = _affine(_standardised_groups(x, num_groups, epsilon), scale, bias)
    return reshaped(groups, *x.shape).to(x.dtype)


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, num_groups=_channels(x), epsilon=epsilon)


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_norm(
    x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> Tensor:
    chosen = axes_of((0, 2, 3) if axes is None else axes or range(x.ndim), x.ndim)
    wide = as_float(x)
    mean, variance = moments(wide, tuple(sorted(chosen)))
    return ((wide - mean) / (reductions.root(variance, 2) + epsilon)).to(x.dtype)


@lowers("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    wide, axes = as_float(x), (axis_of(axis, x.ndim),)
    norm = (reductions.l1_norm if p == 1 else reductions.l2_norm)(wide, axes, True)
    return (wide / keep_where(norm != 0, norm, 1)).to(x.dtype)


@lowers("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = as_float(x)
    squares = reshaped(wide * wide, x.shape[0], 1, _channels(x), math.prod(x.shape[2:]))
    means = primitives.avg_pool(
        squares,
        kernel=(size, 1),
        strides=(1, 1),
        pads_before=((size - 1) // 2, 0),
        pads_after=(size // 2, 0),
        dilations=(1, 1),
    )
    return (wide / tynx.pow(reshaped(means, *x.shape) * alpha + bias, beta)).to(x.dtype)
