"""Optimizers, learning-rate schedules and averaged weights."""

from tynx.optim import lr_scheduler, swa_utils
from tynx.optim._adafactor import Adafactor
from tynx.optim._adam import Adam, AdamW
from tynx.optim._adaptive import Adadelta, Adagrad
from tynx.optim._lbfgs import LBFGS
from tynx.optim._radam import RAdam
from tynx.optim._rmsprop import RMSprop
from tynx.optim._sgd import SGD
from tynx.optim.optimizer import Optimizer

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "lr_scheduler",
    "swa_utils",
]
