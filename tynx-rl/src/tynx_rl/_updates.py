"""Advantages, the PPO loss and target updates. All are tensor code, so all can be captured."""

from __future__ import annotations

from typing import NamedTuple

import tynx
from tynx import Tensor, nn


def _expect_one_shape(operation: str, **tensors: Tensor | None) -> None:
    # Broadcasting (n, 1) against (n,) would train on nonsense without an error.
    shapes = {name: each.shape for name, each in tensors.items() if each is not None}
    if any(shape != next(iter(shapes.values())) for shape in shapes.values()):
        raise ValueError(f"{operation}: expected tensors of one shape, got {shapes}")


def _expect_fractions(operation: str, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{operation}: expected {name} in [0, 1], got {value}")


@tynx.no_grad()
def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor | None = None,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimates (Schulman et al., 2016) and returns, with time on axis 0.

    `next_values[t]` is the value of the observation that step `t` led to, before any reset. It is
    ignored where the episode `terminated`, and used where it was only `truncated`.
    """
    _expect_fractions("gae", gamma=gamma, lam=lam)
    flags = {"terminated": terminated, "truncated": truncated}
    _expect_one_shape("gae", rewards=rewards, values=values, next_values=next_values, **flags)
    if not rewards.shape:
        raise ValueError("gae: expected tensors with a time axis, got 0-d ones")
    ended = terminated.bool() if truncated is None else terminated.bool() | truncated.bool()
    advantages = rewards + gamma * next_values.masked_fill(terminated.bool(), 0.0) - values
    carry = (~ended).to(advantages.dtype) * (gamma * lam)
    # The recurrence A[t] = δ[t] + carry[t] · A[t + 1], in log₂ T steps that double its reach.
    reach = 1
    while reach < rewards.shape[0]:
        early = advantages[:-reach] + carry[:-reach] * advantages[reach:]
        advantages = tynx.cat([early, advantages[-reach:]])
        carry = tynx.cat([carry[:-reach] * carry[reach:], carry[-reach:]])
        reach *= 2
    return advantages, advantages + values


class PPOLoss(NamedTuple):
    """`total` is what to minimise. The others are for logging, and have no gradient."""

    total: Tensor
    policy: Tensor
    value: Tensor
    entropy: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


def ppo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    values: Tensor,
    returns: Tensor,
    entropy: Tensor | None = None,
    *,
    clip: float | Tensor = 0.2,
    value_weight: float | Tensor = 0.5,
    entropy_weight: float | Tensor = 0.0,
    normalize_advantages: bool = True,
    old_values: Tensor | None = None,
) -> PPOLoss:
    """PPO's clipped objective (Schulman et al., 2017). Each tensor has one entry a sample.

    The total is `policy + value_weight · value - entropy_weight · entropy`, where `value` is the
    mean squared error. With `old_values` the value's change is clipped too.
    """
    policy_inputs = {"log_probs": log_probs, "old_log_probs": old_log_probs, "entropy": entropy}
    value_inputs = {"values": values, "returns": returns, "old_values": old_values}
    _expect_one_shape("ppo_loss", **policy_inputs, advantages=advantages, **value_inputs)
    if entropy is None and (isinstance(entropy_weight, Tensor) or entropy_weight):
        raise ValueError("ppo_loss: expected the entropy that entropy_weight weighs, got None")
    advantages, returns = advantages.detach(), returns.detach()
    if normalize_advantages and advantages.numel() > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratio = log_probs - old_log_probs.detach()
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)
    policy = -tynx.minimum(ratio * advantages, clipped * advantages).mean()
    errors = (values - returns).square()
    if old_values is not None:
        near = old_values.detach() + (values - old_values.detach()).clamp(-clip, clip)
        errors = tynx.maximum(errors, (near - returns).square())
    value = errors.mean()
    spread = tynx.zeros_like(policy) if entropy is None else entropy.mean()
    total = policy + value_weight * value - entropy_weight * spread
    with tynx.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()
        clip_fraction = (clipped != ratio).to(ratio.dtype).mean()
    return PPOLoss(
        total, policy.detach(), value.detach(), spread.detach(), approx_kl, clip_fraction
    )


def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """`tynx.nn.utils.soft_update_`."""
    nn.utils.soft_update_(target, source, tau)
