"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tynx


class Sampler:
    """Applies the penalty, the temperature, top-k and top-p in that order, as Transformers does."""

    def __init__(
        self,
        prompt: Iterable[int],
        temperature: float,
        top_k: int | None,
        top_p: float,
        repetition_penalty: float,
        seed: int | None,
    ) -> None:
        expectations = (
            ("a temperature of 0 or more", temperature, 0 <= temperature < math.inf),
            (
                "a top_k of 0 or more",
                top_k,
                not top_k or (isinstance(top_k, Integral) and top_k > 0),
            ),
            ("a top_p above 0, up to 1", top_p, 0 < top_p <= 1),
            (
                "a positive repetition_penalty",
                repetition_penalty,
                0 < repetition_penalty < math.inf,
            ),
        )
        for expected, value, holds in expectations:
            if not holds:
                raise ValueError(f"generate: expected {expected}, got {value!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._penalty, self._seen = repetition_penalty, set(prompt)
        if temperature and seed is None:  # So that tynx.manual_seed fixes it.
            seed = int(tynx.randint(0, 2**31 - 1, ()))
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[Any]) -> int:
        if self._penalty != 1:
            seen, logits = np.fromiter(self._seen, np.intp), logits.copy()
            logits[seen] *= np.where(logits[seen] > 0, 1 / self._penalty, self._penalty)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise FloatingPointError(f"generate: expected finite logits, got {logits[token]}")
        if self._temperature and self._top_k != 1:
            token = self._draw(logits, logits[token])
        self._seen.add(token)
        return token

    def _draw(self, logits: NDArray[Any], highest: float) -> int:
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - highest).astype(np.float64) / self._temperature)
        if self._top_p < 1:
            total = weights.sum()
            # All the tokens below this weigh less than what top-p drops, so they need no sorting.
            kept = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
            kept = kept[np.argsort(-weights[kept], kind="stable")]
            kept = kept[: np.searchsorted(weights[kept].cumsum(), self._top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        sums = weights.cumsum()
        return int(tokens[np.searchsorted(sums, self._random.random() * sums[-1], "right")])
