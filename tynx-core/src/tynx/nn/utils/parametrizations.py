"""Weight norm and spectral norm, as parametrizations."""

from __future__ import annotations

from typing import TypeVar

from tynx._engine.tensor import Tensor
from tynx.nn.module import Module
from tynx.nn.utils._norms import PowerIteration, norm_except, rescaled
from tynx.nn.utils.parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

_Module = TypeVar("_Module", bound=Module)
_FIRST_ITERATIONS = 15


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, length: Tensor, direction: Tensor) -> Tensor:
        return rescaled(length, direction, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except(weight, self.dim), weight


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, power: PowerIteration) -> None:
        super().__init__()
        self._power = power
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), power.first_guess(weight), strict=True):
                self.register_buffer(name, vector)
            power.improve(weight, self._u, self._v, _FIRST_ITERATIONS, u_first=True)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._power.unit(weight)
        if self.training:
            self._power.improve(weight, self._u, self._v, self._power.count, u_first=True)
        return self._power.normalised(weight, self._u, self._v)


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Train a weight's length, for each slice along `dim`, apart from its direction."""
    return register_parametrization(module, name, _WeightNorm(dim), unsafe=True)


def spectral_norm(
    module: _Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Module:
    """Divide a weight by its largest singular value, refined at each reading in training."""
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r}")
    power = PowerIteration(module, n_power_iterations, eps, dim)
    return register_parametrization(module, name, _SpectralNorm(weight, power))
