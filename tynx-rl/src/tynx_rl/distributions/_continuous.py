"""Normal, and Normal squashed by tanh."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx_rl.distributions._base import Distribution, as_floats

_LOG_SQRT_TAU = math.log(math.tau) / 2

# The trapezoid rule under a standard normal. For what tanh gives, it converges geometrically.
_NODES = np.linspace(-6, 6, 129)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    has_rsample = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = tynx.broadcast_tensors(*as_floats(loc, scale))
        super().__init__(self.loc.shape, (), validate_args)
        self.loc = self._valid(self.loc, "a loc that is not NaN", lambda x: x == x)
        self.scale = self._valid(self.scale, "a positive scale", lambda x: x > 0)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = tynx.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + self.scale * noise

    def log_prob(self, value: Tensor) -> Tensor:
        # Dividing before squaring keeps a tiny scale from underflowing.
        return -0.5 * ((value - self.loc) / self.scale).square() - self.scale.log() - _LOG_SQRT_TAU

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_SQRT_TAU)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return 0.5 * ((self.loc - value) / (self.scale * math.sqrt(2))).erfc()

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.loc + self.scale * math.sqrt(2) * (2 * value - 1).erfinv()


def _log_slope(x: Tensor) -> Tensor:
    """log(1 - tanh²x), in a form that stays exact where tanh rounds to ±1."""
    return 2 * (math.log(2) - x - F.softplus(-2 * x))


class TanhNormal(Distribution):
    """`tanh` of a normal draw, stretched to the range from `low` to `high`.

    `log_prob` of the latest sample uses the draw behind it, so it is exact even where tanh has
    saturated; any other value is first moved just inside the range. `mode` is the image of `loc`,
    as policies use it. `entropy`, `mean` and `variance` come from a fixed quadrature, within 1e-4
    for a scale up to 7.5.
    """

    has_rsample = True

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        centre, spread, self.low, self.high = as_floats(loc, scale, low, high)
        self._middle, self._radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        centre = tynx.broadcast_tensors(centre, self._radius)[0]
        self.base_dist = Normal(centre, spread, validate_args)
        self.loc, self.scale = self.base_dist.loc, self.base_dist.scale
        super().__init__(self.base_dist.batch_shape, (), validate_args)
        self._radius = self._valid(
            self._radius, "low below high, a finite way apart", lambda x: x.log().isfinite()
        )
        self._latest: tuple[Tensor, int, Tensor] | None = None

    def _squashed(self, x: Tensor) -> Tensor:
        return self._middle + self._radius * x.tanh()

    def _expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        nodes, weights = (
            tynx.tensor(x, self.loc.dtype, self.loc.device) for x in (_NODES, _WEIGHTS)
        )
        return (function(self.loc.unsqueeze(-1) + self.scale.unsqueeze(-1) * nodes) * weights).sum(
            -1
        )

    @property
    def mode(self) -> Tensor:
        return self._squashed(self.loc)

    @property
    def mean(self) -> Tensor:
        return self._middle + self._radius * self._expectation(tynx.tanh)

    @property
    def variance(self) -> Tensor:
        centre = self._expectation(tynx.tanh).unsqueeze(-1)
        return self._radius.square() * self._expectation(lambda x: (x.tanh() - centre).square())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draw = self.base_dist.rsample(sample_shape)
        value = self._squashed(draw)
        self._latest = value, value._cell.version, draw
        return value

    def _unsquashed(self, value: Tensor) -> Tensor:
        if self._latest and self._latest[0] is value and self._latest[1] == value._cell.version:
            return self._latest[2]
        unit = (value - self._middle) / self._radius
        eps = tynx.finfo(unit.dtype).eps
        unit = self._valid(
            unit, "values from low to high, here as -1 to 1", lambda x: x.abs() < 1 + 64 * eps
        )
        return unit.clamp(eps - 1, 1 - eps).atanh()

    def log_prob(self, value: Tensor) -> Tensor:
        draw = self._unsquashed(value)
        return self.base_dist.log_prob(draw) - _log_slope(draw) - self._radius.log()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self._expectation(_log_slope) + self._radius.log()
