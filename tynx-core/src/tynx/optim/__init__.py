"""Optimizers and learning-rate schedules."""

from tynx.optim._adam import Adam, AdamW
from tynx.optim._optimizer import Optimizer

__all__ = ["Adam", "AdamW", "Optimizer"]
