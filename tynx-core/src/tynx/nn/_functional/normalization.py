"""Normalisation over the batch, a layer, groups of channels or an instance."""

from __future__ import annotations

import math

from tynx._engine.composites import composite
from tynx._engine.state import committing, no_grad
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._ops.arguments import Sizes, as_shape
from tynx._ops.dtype_limits import finfo
from tynx._primitives import normalization as primitives
from tynx._primitives.elementwise import widened
from tynx._primitives.movement import reshape
from tynx._primitives.pooling import avg_pool
from tynx._primitives.sources import filled


def _affine(x: Tensor, size: int, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """A weight and a bias for a primitive, which needs both."""
    return [
        filled((size,), neutral, x.dtype, x.device) if given is None else given
        for given, neutral in ((weight, 1), (bias, 0))
    ]


def _expect_channels(name: str, input: Tensor, least_rank: int, *values: Tensor | None) -> None:
    if input.ndim < least_rank:
        raise ShapeError(f"{name}: expected (batch, channels, …), got shape {input.shape}")
    for each in values:
        if each is not None and each.shape != input.shape[1:2]:
            raise ShapeError(
                f"{name}: expected an input of {each.numel()} channels, got shape {input.shape}"
            )


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return reshape(values, shape=(*values.shape, *(1 for _ in x.shape[2:])))


def _count(name: str, x: Tensor, axes: Shape) -> int:
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ShapeError(
            f"{name}: expected more than 1 value per channel when training, got shape {x.shape}"
        )
    return count


def _moments(name: str, x: Tensor, axes: Shape) -> tuple[Tensor, Tensor, int]:
    count, mean = _count(name, x, axes), widened(x).mean(axes, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(axes)
    return reshape(mean, shape=variance.shape), variance, count


def _track(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    count: int,
    momentum: float | Tensor,
) -> None:
    with no_grad():
        seen = ((running_mean, mean), (running_var, variance * count / (count - 1)))
        updates = [(old, old + (new - old) * momentum) for old, new in seen if old is not None]
        with committing():
            for running, value in updates:
                running.copy_(value)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel: by the running statistics, or in training by the batch's own.

    Training moves the running statistics toward the batch's, in place.
    """
    _expect_channels("batch_norm", input, 2, running_mean, running_var, weight, bias)
    if training:
        count = _count("batch_norm", input, (0, *range(2, input.ndim)))
        mean, variance = primitives.channel_moments(widened(input))
        if count != 0:
            _track(running_mean, running_var, mean, variance, count, momentum)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: expected running_mean and running_var when not training")
    else:
        mean, variance = running_mean, running_var
    operands = [input, mean, variance, *_affine(input, input.shape[1], weight, bias)]
    if any(operand.dtype is not input.dtype for operand in operands):
        operands = list(map(widened, operands))
    return primitives.batch_norm(*operands, eps=float(eps)).to(input.dtype)


def _trailing(name: str, input: Tensor, normalized_shape: Sizes, *affine: Tensor | None) -> Shape:
    shape = as_shape((normalized_shape,))
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name}: expected an input whose shape ends in {shape}, got {input.shape}"
        )
    for each in affine:
        if each is not None and each.shape != shape:
            raise ShapeError(f"{name}: expected parameters of shape {shape}, got {each.shape}")
    return shape


def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the last axes, whose sizes are `normalized_shape`."""
    shape = _trailing("layer_norm", input, normalized_shape, weight, bias)
    size = math.prod(shape)
    operands = [input, *_affine(input, size, weight, bias)]
    if any(operand.dtype is not input.dtype for operand in operands):
        operands = list(map(widened, operands))
    if len(shape) == 1:
        return primitives.layer_norm(*operands, eps=float(eps)).to(input.dtype)
    rows = reshape(operands[0], shape=(*input.shape[: -len(shape)], size))
    flat = (reshape(operand, shape=(size,)) for operand in operands[1:])
    result = primitives.layer_norm(rows, *flat, eps=float(eps))
    return reshape(result, shape=input.shape).to(input.dtype)


@composite
def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the last axes."""
    axes = tuple(range(-len(_trailing("rms_norm", input, normalized_shape, weight)), 0))
    x = widened(input)
    x = x / ((x * x).mean(axes, keepdim=True) + (finfo(x.dtype).eps if eps is None else eps)).sqrt()
    return (x if weight is None else x * weight).to(input.dtype)


@composite
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each sample's channels in groups, then scale and shift each channel."""
    _expect_channels("group_norm", input, 2, weight, bias)
    if input.shape[1] % num_groups:
        raise ShapeError(
            f"group_norm: expected channels that fill {num_groups} groups, got shape {input.shape}"
        )
    size = input.shape[1] // num_groups * math.prod(input.shape[2:])
    groups = reshape(input, shape=(input.shape[0], num_groups, size))
    x = reshape(layer_norm(groups, size, eps=eps), shape=input.shape)
    x = x if weight is None else x * _per_channel(weight, x)
    return (x if bias is None else x + _per_channel(bias, x)).to(input.dtype)


@composite
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample on its own, or by the running statistics."""
    _expect_channels("instance_norm", input, 3, running_mean, running_var, weight, bias)
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if math.prod(input.shape[2:]) == 1:
        raise ShapeError(f"instance_norm: expected more than 1 spatial element, got {input.shape}")
    if running_mean is not None or running_var is not None:
        mean, variance, count = _moments("instance_norm", input.detach(), (*range(2, input.ndim),))
        _track(running_mean, running_var, mean.mean(0), variance.mean(0), count, momentum)
    return group_norm(input, input.shape[1], weight, bias, eps)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by `(k + alpha * m) ** beta`, where `m` is the mean square of `size` near channels."""
    _expect_channels("local_response_norm", input, 3)
    means = avg_pool(
        (input * input).flatten(2).unsqueeze(1),
        kernel=(size, 1),
        strides=(1, 1),
        pads_before=(size // 2, 0),
        pads_after=((size - 1) // 2, 0),
        dilations=(1, 1),
    )
    return input / (reshape(means, shape=input.shape) * alpha + k) ** beta
