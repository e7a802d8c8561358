"""Dropout layers. They do nothing in evaluation mode."""

from __future__ import annotations

from collections.abc import Callable

from tynx._engine.tensor import Tensor
from tynx._engine.tracing import guard
from tynx.nn._functional import dropout as functions
from tynx.nn._layers.base import Layer


class _Dropout(Layer):
    _shown = ("p", "inplace")
    _function: Callable[..., Tensor]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = functions.expect_probability(p), inplace

    def forward(self, input: Tensor) -> Tensor:
        guard(self, "p")
        return self._function(input, self.p, self.training, self.inplace)


class Dropout(_Dropout):
    """Zeroes each element with probability `p`, and scales the others to keep the mean."""

    _function = staticmethod(functions.dropout)


class Dropout1d(_Dropout):
    """Drops whole channels of a sequence."""

    _function = staticmethod(functions.dropout1d)


class Dropout2d(_Dropout):
    """Drops whole channels of an image."""

    _function = staticmethod(functions.dropout2d)


class Dropout3d(_Dropout):
    """Drops whole channels of a volume."""

    _function = staticmethod(functions.dropout3d)
