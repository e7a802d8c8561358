"""Weight norm and spectral norm with the `state_dict` keys of PyTorch's older interface."""

from __future__ import annotations

from typing import Any, TypeVar

from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break
from tynx.nn.module import Module
from tynx.nn.parameter import Parameter
from tynx.nn.utils._norms import PowerIteration, norm_except, rescaled

_Module = TypeVar("_Module", bound=Module)


class _Norm:
    suffixes: tuple[str, ...]
    name: str

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.name + suffix) for suffix in self.suffixes]

    def write(self, module: Module, value: Tensor) -> None:
        stored = ", ".join(self.name + suffix for suffix in self.suffixes)
        raise AttributeError(f"cannot assign {self.name!r}, which is computed from {stored}")


class _WeightNorm(_Norm):
    suffixes = ("_g", "_v")

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self._dim = name, dim

    def read(self, module: Module) -> Tensor:
        length, direction = self.parts(module)
        return rescaled(length, direction, self._dim)


class _SpectralNorm(_Norm):
    suffixes = ("_orig", "_u", "_v")

    def __init__(self, name: str, power: PowerIteration) -> None:
        self.name, self._power, self.has_run = name, power, False

    def __call__(self, module: Module, args: Any) -> None:
        """The hook before each forward."""
        self.has_run = True
        if module.training:
            weight, u, v = self.parts(module)
            self._power.improve(weight, u, v, self._power.count, u_first=False)

    def read(self, module: Module) -> Tensor:
        weight, u, v = self.parts(module)
        # As in PyTorch, initialising `module.weight` before the first call sets the original.
        return self._power.normalised(weight, u, v) if self.has_run else weight.detach()


def _taken(module: Module, name: str, operation: str) -> Parameter:
    graph_break(f"applying {operation}")
    weight = module._parameters.get(name)
    if weight is None:
        raise ValueError(f"{operation}: {type(module).__name__} has no parameter {name!r}")
    return weight


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Train a weight's length, `<name>_g`, apart from its direction, `<name>_v`."""
    weight = _taken(module, name, "weight_norm")
    module.register_parameter(f"{name}_g", Parameter(norm_except(weight.detach(), dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    delattr(module, name)
    module._compute(name, _WeightNorm(name, dim))
    return module


def spectral_norm(
    module: _Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Module:
    """Divide `<name>_orig` by its largest singular value, refined by each forward in training."""
    weight = _taken(module, name, "spectral_norm")
    power = PowerIteration(module, n_power_iterations, eps, dim)
    for suffix, vector in zip(("_u", "_v"), power.first_guess(weight), strict=True):
        module.register_buffer(name + suffix, vector)
    module.register_parameter(f"{name}_orig", weight)
    delattr(module, name)
    module._compute(name, norm := _SpectralNorm(name, power))
    module.register_forward_pre_hook(norm)
    return module


def _remove(module: _Module, name: str, kind: type[_Norm], operation: str) -> _Module:
    norm = module._computed.get(name)
    if not isinstance(norm, kind):
        raise ValueError(f"{operation}: {name!r} of {type(module).__name__} has no such norm")
    graph_break(operation)
    if isinstance(norm, _SpectralNorm):
        norm.has_run = True
        module._forward_pre_hooks.remove(norm)
    weight = Parameter(getattr(module, name))
    module._compute(name, None)
    for suffix in kind.suffixes:
        delattr(module, name + suffix)
    module.register_parameter(name, weight)
    return module


def remove_weight_norm(module: _Module, name: str = "weight") -> _Module:
    """Make the weight a plain parameter, with its present value."""
    return _remove(module, name, _WeightNorm, "remove_weight_norm")


def remove_spectral_norm(module: _Module, name: str = "weight") -> _Module:
    """Make the weight a plain parameter, with its present value."""
    return _remove(module, name, _SpectralNorm, "remove_spectral_norm")
