"""Categorical and Bernoulli."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx_rl.distributions._base import Distribution, as_floats

_POSSIBLE = "no NaN, and a possible class in each row"
_HALF_A_STEP = 2.0**-25
"""Uniform draws are multiples of twice this."""


def _the_one_given(
    name: str, probs: Tensor | float | None, logits: Tensor | float | None
) -> Tensor:
    given = [value for value in (probs, logits) if value is not None]
    if len(given) != 1:
        raise ValueError(f"{name}: expected one of probs and logits, got {len(given)}")
    return as_floats(given[0])[0]


def _clamped(probs: Tensor) -> Tensor:
    """As in PyTorch, a probability of 0 or 1 still has a finite logit."""
    eps = tynx.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def finite_part(logits: Tensor) -> Tensor:
    """Logits with 0 for -inf, so that a product with a probability of 0 has no NaN in it."""
    return logits.masked_fill(logits == -math.inf, 0.0)


class Categorical(Distribution):
    """An index into the last axis of `probs` or `logits`.

    Where the bool `mask` is False, an action is never drawn, has a `log_prob` of -inf, and adds
    nothing to the entropy or to any gradient. Each row must allow at least one action.
    """

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        mask: Tensor | None = None,
    ) -> None:
        given = _the_one_given("Categorical", probs, logits)
        if not given.shape or given.shape[-1] == 0:
            raise ValueError(
                f"Categorical: expected a last axis of classes, got shape {given.shape}"
            )
        if mask is not None:
            if mask.dtype != tynx.bool:
                raise TypeError(f"Categorical: expected a bool mask, got {mask.dtype}")
            given = tynx.where(mask, given, 0.0 if logits is None else -math.inf)
        super().__init__(given.shape[:-1], (), validate_args)
        self._probs = None
        if logits is None:
            given = self._valid(given, "probs of 0 or more", lambda x: x >= 0)
            shares = given / given.sum(-1, keepdim=True)
            self._probs = self._valid(shares, _POSSIBLE, lambda x: x == x)
            self.logits = _clamped(self._probs).log()
            if mask is not None:
                self.logits = tynx.where(mask, self.logits, -math.inf)
        else:
            self.logits = self._valid(given.log_softmax(-1), _POSSIBLE, lambda x: x == x)

    @property
    def probs(self) -> Tensor:
        """The probabilities, which sum to 1."""
        return self.logits.exp() if self._probs is None else self._probs

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = (), *, seed: int | None = None) -> Tensor:
        with tynx.no_grad(), tynx.random.seeded(seed):
            logits = self.logits if self._probs is None else self._probs.log()
            uniform = tynx.rand((*sample_shape, *logits.shape), device=logits.device)
            # The Gumbel trick. Its noise is kept finite, so that it never lifts or ties a -inf.
            return (logits - (-uniform.clamp(min=_HALF_A_STEP).log()).log()).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.dtype.is_floating_point:
            value = self._valid(value, "whole numbers as classes", lambda x: x == x.floor())
        index, logits = value.long().unsqueeze(-1), self.logits
        if value.shape != self.batch_shape:
            shape = tynx.broadcast_shapes(value.shape, self.batch_shape)
            index, logits = index.expand(*shape, 1), logits.expand(*shape, logits.shape[-1])
        return logits.gather(-1, index).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * finite_part(self.logits)).sum(-1)


class Bernoulli(Distribution):
    """1 with the probability `probs`, or `sigmoid(logits)`, and otherwise 0."""

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = _the_one_given("Bernoulli", probs, logits)
        super().__init__(given.shape, (), validate_args)
        self._from_probs = logits is None
        if self._from_probs:
            given = self._valid(given, "probs in [0, 1]", lambda x: (x >= 0) & (x <= 1))
            inside = _clamped(given)
            self.probs, self.logits = given, inside.log() - (-inside).log1p()
        else:
            given = self._valid(given, "logits that are not NaN", lambda x: x == x)
            self.probs, self.logits = given.sigmoid(), given

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    @property
    def mode(self) -> Tensor:
        """The likelier value, or as in PyTorch NaN for a tie."""
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    def sample(self, sample_shape: Sequence[int] = (), *, seed: int | None = None) -> Tensor:
        with tynx.random.seeded(seed):
            uniform = tynx.rand(self._extended_shape(sample_shape), device=self.probs.device)
        return (uniform < self.probs).to(self.probs.dtype)

    def _certainties(self) -> tuple[Tensor, Tensor]:
        """Where it is always 0, and where always 1. A sigmoid that has only rounded is neither."""
        if self._from_probs:
            return self.probs == 0, self.probs == 1
        return self.logits == -math.inf, self.logits == math.inf

    def _log_probs(self) -> tuple[Tensor, Tensor]:
        """Those of 0 and of 1."""
        return F.logsigmoid(-self.logits), F.logsigmoid(self.logits)

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.to(self.logits.dtype)
        value = self._valid(value, "values of 0 or 1", lambda x: (x == 0) | (x == 1))
        zero, one = self._log_probs()
        if_one, if_zero = one.masked_fill(value == 0, 0.0), zero.masked_fill(value == 1, 0.0)
        return value * if_one + (1 - value) * if_zero

    def entropy(self) -> Tensor:
        zero, one = self._log_probs()
        return -(zero.exp() * finite_part(zero) + one.exp() * finite_part(one))
