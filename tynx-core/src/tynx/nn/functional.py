"""Layers and losses as functions."""

from __future__ import annotations

from tynx._engine.tensor import Tensor
from tynx._primitives.activation import log_softmax
from tynx._primitives.indexing import gather

__all__ = ["cross_entropy", "linear"]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    product = input @ weight.t()
    return product if bias is None else product + bias


def cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    """The mean negative log-likelihood of the target classes under `softmax(input, 1)`."""
    return -gather(log_softmax(input, axis=1), target.unsqueeze(1), axis=1).mean()
