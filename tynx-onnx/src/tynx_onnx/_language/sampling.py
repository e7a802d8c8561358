"""Choosing the next token from its logits: on the host, or by tensor code on their device."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor

_LEAST = 1e-30
"""A temperature or top_p is no less on a device, whose float32 would round it to zero."""


class Method(NamedTuple):
    """Which of the sampler's steps there are."""

    penalises: bool
    draws: bool
    has_top_k: bool
    has_top_p: bool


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
        draws = bool(temperature) and top_k != 1
        self.method = Method(
            repetition_penalty != 1, draws, draws and bool(top_k), draws and top_p < 1
        )
        self.vocabulary = 0
        """How many logits there are, once it has been called."""
        self._seen_on_device: Tensor | None = None

    def __call__(self, logits: NDArray[Any]) -> int:
        self.vocabulary, self._seen_on_device = len(logits), None
        if self.method.penalises:
            seen, logits = np.fromiter(self._seen, np.intp), logits.copy()
            logits[seen] *= np.where(logits[seen] > 0, 1 / self._penalty, self._penalty)
        token = int(logits.argmax())
        highest = logits[token]
        if self.method.draws and math.isfinite(highest):
            token = self._draw(logits, highest)
        return self.accepted(token, highest)

    def accepted(self, token: int, highest: float) -> int:
        if not math.isfinite(highest):
            raise FloatingPointError(f"generate: expected finite logits, got {highest}")
        self._seen.add(token)
        return token

    def numbers(self) -> NDArray[np.float32]:
        """What `choose` needs for one token."""
        top_k = min(self._top_k or 0, self.vocabulary)
        draw = self._random.random() if self.method.draws else 0
        bounded = np.clip([self._penalty, self._temperature, self._top_p], _LEAST, 1 / _LEAST)
        return np.array([*bounded, top_k, draw], np.float32)

    def seen_on(self, device: str) -> Tensor:
        """Which tokens the penalty applies to. The caller keeps it up to date."""
        if self._seen_on_device is None:
            seen = np.zeros(self.vocabulary if self.method.penalises else 0, bool)
            if self.method.penalises:
                seen[list(self._seen)] = True
            self._seen_on_device = tynx.from_numpy(seen, device=device)
        return self._seen_on_device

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


def choose(logits: Tensor, seen: Tensor, numbers: Tensor, method: Method) -> list[Tensor]:
    """What a `Sampler` would choose, the highest logit, and the tokens seen with the chosen one.

    It looks nothing up by a computed index, which a GPU would have to check.
    """
    penalty, temperature, top_p, top_k, draw = numbers.unbind()
    places = tynx.arange(len(logits), device=logits.device)
    if method.penalises:
        lowered = tynx.where(logits > 0, logits / penalty, logits * penalty)
        logits = tynx.where(seen, lowered, logits)
    token, highest = logits.argmax(), logits.amax()
    if method.draws:
        ordered, order = logits.sort(descending=True)
        scores, tokens = (ordered, order) if method.has_top_p else (logits, places)
        weights = ((scores - highest) / temperature).exp()
        if method.has_top_k:
            floor = tynx.where(places < top_k, ordered, math.inf).amin()
            weights = tynx.where(scores >= floor, weights, 0)
        sums = weights.cumsum(0)
        kept = weights > 0
        if method.has_top_p:
            kept = kept & (sums - weights < top_p * sums[-1])
        reached = kept & (sums > draw * tynx.where(kept, sums, 0).amax())
        first = tynx.where(reached, places, len(logits)).amin()
        # A draw that float32 rounds up to 1 reaches none.
        token = tynx.where(reached.any(), tynx.where(places == first, tokens, 0).sum(), token)
    return [token, highest, seen | (places == token) if method.penalises else seen.clone()]
