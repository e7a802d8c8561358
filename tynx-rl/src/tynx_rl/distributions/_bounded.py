"""Uniform and Beta."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tynx
from tynx import Tensor
from tynx_rl.distributions._base import Distribution, Shape, as_floats

_BOOST = 8
"""How far a gamma variable's shape is raised. From there, 99.6% of proposals are accepted."""
_PROPOSALS = 3


class Uniform(Distribution):
    """Even from `low` up to `high`."""

    has_rsample = True

    def __init__(
        self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None
    ) -> None:
        low, self.high = tynx.broadcast_tensors(*as_floats(low, high))
        super().__init__(low.shape, (), validate_args)
        self.low = self._valid(low, "low below high", lambda x: x < self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        """NaN, as in PyTorch: no value is likelier than another."""
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        shares = tynx.rand(shape, dtype=self.low.dtype, device=self.low.device)
        value = self.low + shares * (self.high - self.low)
        return tynx.where(value < self.high, value, self.low)  # Rounding can reach `high`.

    def _supported(self, value: Tensor) -> Tensor:
        return self._valid(
            value, "values from low to high", lambda x: (self.low <= x) & (x <= self.high)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._supported(value)
        return tynx.where((self.low <= value) & (value < self.high), -self.entropy(), -math.inf)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return ((self._supported(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.low + value * (self.high - self.low)


def _log_gamma_draw(concentration: Tensor, shape: Shape) -> Tensor:
    """The logarithm of a gamma variable, with a fixed number of draws, so that it is captured.

    Marsaglia and Tsang's method proposes one of a raised shape, which uniform draws then lower.
    Its gradient goes through the proposal, as in Naesseth and others (2017).
    """

    def log_uniform(count: int) -> Tensor:
        return (-tynx.rand((count, *shape), device=device).to(dtype)).log1p()

    dtype, device = concentration.dtype, concentration.device
    level = concentration + (_BOOST - 1 / 3)
    with tynx.no_grad():
        normals = tynx.randn((_PROPOSALS, *shape), dtype=dtype, device=device)
        offsets = normals / (9 * level).sqrt()
        # log v - (v - 1) for v = (1 + offset)³, in a form that does not cancel for a large shape.
        deficit = 3 * (offsets.log1p() - offsets) - offsets.square() * (3 + offsets)
        accepted = log_uniform(_PROPOSALS) < normals.square() / 2 + level * deficit
        chosen = tynx.zeros_like(normals[0])
        for attempt in range(_PROPOSALS):
            chosen = tynx.where(accepted[attempt], normals[attempt], chosen)
    raised = level.log() + 3 * (chosen / (9 * level).sqrt()).log1p()
    steps = tynx.arange(_BOOST, dtype=dtype, device=device).reshape(-1, *(1 for _ in shape))
    return raised + (log_uniform(_BOOST) / (concentration + steps)).sum(0)


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of the beta function."""
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


class Beta(Distribution):
    """From 0 to 1, with a density like `x^(concentration1-1) (1-x)^(concentration0-1)`.

    A sample is never exactly 0 or 1, so its `log_prob` is finite.
    """

    has_rsample = True

    def __init__(
        self,
        concentration1: Tensor | float,
        concentration0: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        given = tynx.broadcast_tensors(*as_floats(concentration1, concentration0))
        super().__init__(given[0].shape, (), validate_args)
        self.concentration1, self.concentration0 = (
            self._valid(x, "positive concentrations", lambda x: x > 0) for x in given
        )

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        a, b = ((x - 1).clamp(min=0) for x in (self.concentration1, self.concentration0))
        has_two_peaks = (self.concentration1 < 1) & (self.concentration0 < 1)
        return tynx.where(has_two_peaks, 1.0, a / (a + b).masked_fill(has_two_peaks, 1))

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.concentration1 * self.concentration0 / (total.square() * (total + 1))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, limits = self._extended_shape(sample_shape), tynx.finfo(self.concentration1.dtype)
        a, b = (_log_gamma_draw(x, shape) for x in (self.concentration1, self.concentration0))
        return (a - b).sigmoid().clamp(limits.tiny, 1 - limits.eps / 2)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._valid(value, "values from 0 to 1", lambda x: (x >= 0) & (x <= 1))
        a, b = self.concentration1, self.concentration0
        return tynx.xlogy(a - 1, value) + tynx.xlogy(b - 1, 1 - value) - log_beta(a, b)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        parts = (a - 1) * a.digamma() + (b - 1) * b.digamma()
        return log_beta(a, b) - parts + (a + b - 2) * (a + b).digamma()
