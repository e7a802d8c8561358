"""The optimisers of `ai.onnx.preview.training`.

Each takes all its parameters, then all their gradients, then each kind of state in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from tynx import Tensor
from tynx.extend.primitives import where
from tynx_onnx._operators._binding.registry import lowers

TRAINING = "ai.onnx.preview.training"


def _by_parameter(tensors: Sequence[Tensor], kinds: int) -> Iterator[Sequence[Tensor]]:
    count, rest = divmod(len(tensors), kinds)
    if rest or not count:
        raise ValueError(f"expected {kinds} tensors for each parameter, got {len(tensors)} in all")
    return (tensors[index::count] for index in range(count))


def _by_kind(updates: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple(tensor for kind in zip(*updates, strict=True) for tensor in kind)


@lowers("Adagrad", domain=TRAINING)
def adagrad(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    rate = rate / (1 + step.to(rate.dtype) * decay_factor)
    updates: list[tuple[Tensor, ...]] = []
    for x, g, squares in _by_parameter(tensors, 3):
        g = g + norm_coefficient * x
        squares = squares + g * g
        updates.append((x - rate.to(x.dtype) * g / (squares.sqrt() + epsilon), squares))
    return _by_kind(updates)


@lowers("Adam", domain=TRAINING)
def adam(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    count = step.clamp(min=1).to(rate.dtype)
    rate = where(step > 0, rate * (1 - beta**count).sqrt() / (1 - alpha**count), rate)
    updates: list[tuple[Tensor, ...]] = []
    for x, g, mean, squares in _by_parameter(tensors, 4):
        g = g + norm_coefficient * x
        mean, squares = alpha * mean + (1 - alpha) * g, beta * squares + (1 - beta) * g * g
        x = x - rate.to(x.dtype) * mean / (squares.sqrt() + epsilon)
        updates.append(((1 - norm_coefficient_post) * x, mean, squares))
    return _by_kind(updates)


@lowers("Momentum", domain=TRAINING)
def momentum(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    updates: list[tuple[Tensor, ...]] = []
    for x, g, velocity in _by_parameter(tensors, 3):
        g = g + norm_coefficient * x
        velocity = alpha * velocity + where(step > 0, beta * g, g)
        change = g + alpha * velocity if mode == "nesterov" else velocity
        updates.append((x - rate.to(x.dtype) * change, velocity))
    return _by_kind(updates)
