"""Optimizers and learning-rate schedules."""

from tynx.optim import lr_scheduler
from tynx.optim._adam import Adam, AdamW
from tynx.optim._rmsprop import RMSprop
from tynx.optim._sgd import SGD
from tynx.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
