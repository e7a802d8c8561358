"""The next-token loss of a batch and its gradients, in memory that does not grow with the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

import tynx
from tynx import Tensor
from tynx.autograd import grad
from tynx_onnx._language.examples import Example
from tynx_onnx._language.model import LanguageModel

_TOKENS_AT_ONCE = 256
_LOGITS_AT_ONCE = 64
"""The most positions whose logits exist at one time."""
_FEWEST_CHUNKS = 4
_IGNORED = -100


class AnswerLoss:
    def __init__(self, model: LanguageModel) -> None:
        self._model, self._device = model, model.model.backend
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._compiled = tynx.compile(self._with_gradients)

    def __call__(self, examples: Sequence[Example]) -> float:
        """The mean over the learned tokens. In grad mode, its gradients are added to `grad`."""
        count, total = sum(sum(example.learned) for example in examples), 0.0
        share = tynx.tensor(1 / count, device=self._device)
        for group in _groups(examples):
            loss, gradients = self._compiled(*self._tensors(group), share)
            total += loss.item()
            for parameter, gradient in zip(self._trained, gradients, strict=True):
                if gradient is not None:
                    earlier = parameter.grad
                    parameter.grad = gradient if earlier is None else earlier + gradient
        return total

    def _tensors(self, group: Sequence[Example]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The tokens, and in chunks the positions that are asked for their next one, and those."""
        ids = np.zeros((len(group), len(group[0].tokens)), np.int64)
        wanted = np.full(ids.shape, _IGNORED)
        for row, (tokens, learned) in enumerate(group):  # No token sees the padding after it.
            ids[row, : len(tokens)] = tokens
            wanted[row, : len(tokens)] = np.where(learned, tokens, _IGNORED)
        targets = wanted[:, 1:].ravel()
        places, chunks = np.flatnonzero(targets != _IGNORED), _FEWEST_CHUNKS
        while chunks * _LOGITS_AT_ONCE < len(places):  # Each number of chunks is another graph.
            chunks *= 2
        margin = 0, -len(places) % chunks
        padded = np.pad(places, margin), np.pad(targets[places], margin, constant_values=_IGNORED)
        first, second = ([self._tensor(row) for row in x.reshape(chunks, -1)] for x in padded)
        return self._tensor(ids[:, :-1]), first, second

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return tynx.tensor(integers, dtype=tynx.int64, device=self._device)

    def _with_gradients(
        self, ids: Tensor, places: list[Tensor], targets: list[Tensor], share: Tensor
    ) -> tuple[Tensor, list[Tensor | None]]:
        states = self._model._hidden_states(ids).flatten(0, 1)
        cut, total = states.detach().requires_grad_(), tynx.zeros_like(share)
        sums: list[Tensor | None] = [None] * (1 + len(self._trained))
        for rows, wanted in zip(places, targets, strict=True):
            logits = self._model._logits(cut.index_select(0, rows).unsqueeze(0)).squeeze(0)
            loss = tynx.nn.functional.cross_entropy(logits.float(), wanted, reduction="sum") * share
            total = total + loss.detach()
            if loss.requires_grad:
                sums = _added(sums, grad(loss, [cut, *self._trained], allow_unused=True))
        if not states.requires_grad:
            return total, sums[1:]
        return total, _added(sums[1:], grad(states, self._trained, sums[0], allow_unused=True))


def _added(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [
        a if b is None else b if a is None else a + b for a, b in zip(first, second, strict=True)
    ]


def _groups(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Those of like length together, each group's longest first."""
    left = sorted(examples, key=lambda example: -len(example.tokens))
    while left:
        count = max(_TOKENS_AT_ONCE // len(left[0].tokens), 1)
        yield left[:count]
        left = left[count:]
