"""The next-token loss of a batch and its gradients, in memory that does not grow with the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

import tynx
from tynx import Tensor
from tynx_onnx._language.examples import Example
from tynx_onnx._language.model import LanguageModel

_TOKENS_AT_ONCE = 256
_LOGITS_AT_ONCE = 64
"""How many positions' logits exist at one time."""
_IGNORED = -100


class AnswerLoss:
    def __init__(self, model: LanguageModel) -> None:
        self._model, self._device = model, model.model.backend
        self._states = tynx.compile(model._hidden_states)
        self._summed = tynx.compile(self._cross_entropy)

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> Tensor:
        logits = self._model._logits(states.unsqueeze(0))[0].float()
        return tynx.nn.functional.cross_entropy(logits, targets, reduction="sum")

    def __call__(self, examples: Sequence[Example]) -> float:
        """The mean over the learned tokens. In grad mode, its gradients are added to `grad`."""
        share = 1 / sum(sum(example.learned) for example in examples)
        return sum(self._of_group(group, share) for group in _groups(examples))

    def _of_group(self, group: Sequence[Example], share: float) -> float:
        ids = np.zeros((len(group), len(group[0].tokens)), np.int64)
        targets = np.full(ids.shape, _IGNORED)
        for row, (tokens, learned) in enumerate(group):
            ids[row, : len(tokens)] = tokens
            targets[row, : len(tokens)] = np.where(learned, tokens, _IGNORED)
        # Padding comes last, so no token sees it.
        states = self._states(self._tensor(ids[:, :-1])).flatten(0, 1)
        wanted = targets[:, 1:].ravel()
        places, total = np.flatnonzero(wanted != _IGNORED), 0.0
        cut = states.detach().requires_grad_(states.requires_grad)
        for start in range(0, len(places), _LOGITS_AT_ONCE):
            rows = places[start : start + _LOGITS_AT_ONCE]
            loss = self._summed(cut[self._tensor(rows)], self._tensor(wanted[rows])) * share
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        if states.requires_grad:
            states.backward(cut.grad)
        return total

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return tynx.tensor(integers, dtype=tynx.int64, device=self._device)


def _groups(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Those of like length together, each group's longest first."""
    left = sorted(examples, key=lambda example: -len(example.tokens))
    while left:
        count = max(_TOKENS_AT_ONCE // len(left[0].tokens), 1)
        yield left[:count]
        left = left[count:]
