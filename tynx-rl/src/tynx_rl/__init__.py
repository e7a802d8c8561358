"""Distributions, and the pieces of a reinforcement-learning update."""

from tynx_rl import distributions
from tynx_rl._rollout import Rollout, RolloutBuffer
from tynx_rl._updates import PPOLoss, gae, ppo_loss, soft_update

__all__ = ["PPOLoss", "Rollout", "RolloutBuffer", "distributions", "gae", "ppo_loss", "soft_update"]
