"""What holds linear weights that can take adapters: a layer, or an imported model."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tynx import nn
from tynx._engine.state import no_grad
from tynx._engine.tensor import Tensor
from tynx.nn import Module, Parameter

SETTINGS = "_lora"
"""The attribute in which a module keeps the `Settings` of its adapters, by the weight's name."""


class Settings(NamedTuple):
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Target(NamedTuple):
    """A linear weight. `alias` is another name that patterns may select it by."""

    out_features: int
    in_features: int
    dtype: str
    device: str
    alias: str = ""


class Adapter(NamedTuple):
    a: Parameter
    b: Parameter
    scale: float

    def delta(self) -> Tensor:
        """What it adds to a weight of shape `[out, in]`."""
        return self.b @ self.a * self.scale


class Host(Protocol):
    """A module offers one from a `_lora_host` method. Names are relative to that module."""

    def targets(self) -> Mapping[str, Target]: ...

    def attach(self, adapters: Mapping[str, Adapter]) -> None: ...

    def detach(self, adapters: Mapping[str, Adapter], merge: bool) -> None: ...


def adapter_names(weight: str) -> tuple[str, str]:
    """The names of a weight's two factors: "fc.weight" has "fc.lora_A" and "fc.lora_B"."""
    stem = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
    return f"{stem}lora_A", f"{stem}lora_B"


def settings_of(module: Module) -> dict[str, Settings]:
    return {name: Settings(*pair) for name, pair in vars(module).get(SETTINGS, {}).items()}


def hosts(model: Module) -> Iterator[tuple[str, Module, Host]]:
    """Each host, after its module and that module's prefix in `model`."""
    inside: set[int] = set()
    for path, module in model.named_modules():
        if id(module) not in inside:
            own = getattr(type(module), "_lora_host", None)
            inside.update(map(id, module.modules()) if own else ())
            yield path and f"{path}.", module, own(module) if own else _LayerHost(module)


class _LayerHost:
    """An authored module. While it has adapters it belongs to a subclass that applies them."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._class: type = getattr(type(module), "_unadapted", type(module))

    def targets(self) -> dict[str, Target]:
        stock = next(kind for kind in self._class.__mro__ if kind.__module__.startswith("tynx."))
        if stock is not Module and stock.__name__ not in ("Linear", "MultiheadAttention"):
            return {}
        return {
            name: Target(weight.shape[0], weight.shape[1], weight.dtype, weight.device)
            for name, weight in self._module._parameters.items()
            if weight is not None and name.endswith("weight") and len(weight.shape) == 2
        }

    def attach(self, adapters: Mapping[str, Adapter]) -> None:
        for name, adapter in adapters.items():
            for factor, parameter in zip(adapter_names(name), adapter[:2], strict=True):
                self._module.register_parameter(factor, parameter)
        self._become({*settings_of(self._module), *adapters})

    def detach(self, adapters: Mapping[str, Adapter], merge: bool) -> None:
        module = self._module
        self._become(settings_of(module).keys() - adapters.keys())
        for name, adapter in adapters.items():
            for factor in adapter_names(name):
                delattr(module, factor)
            if merge:
                # A new parameter, since an embedding that shares the old one was not adapted.
                weight = getattr(module, name)
                with no_grad():
                    merged = (weight + adapter.delta()).to(weight.dtype)
                setattr(module, name, Parameter(merged, weight.requires_grad))

    def _become(self, weights: set[str]) -> None:
        kind = _adapted_class(self._class, tuple(sorted(weights))) if weights else self._class
        object.__setattr__(self._module, "__class__", kind)
        self._module._revise()


def adapter_of(module: Module, name: str) -> Adapter:
    a, b = (module._parameters.get(n) for n in adapter_names(name))
    if a is None or b is None:
        a, b = map(module.get_parameter, adapter_names(name))
    return Adapter(a, b, Settings(*vars(module)[SETTINGS][name]).scale)


def _adapted_weight(name: str, module: Any) -> Tensor:
    module._observe()
    weight: Tensor = module._parameters[name]
    return (weight + adapter_of(module, name).delta()).to(weight.dtype)


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    # Beside the frozen weight, which then needs no gradient of its own.
    a, b, scale = adapter_of(self, "weight")
    result = nn.functional.linear(input, self._parameters["weight"], self.bias)
    change = nn.functional.linear(nn.functional.linear(input.to(a.dtype), a) * scale, b)
    return result + change.to(result.dtype)


@functools.cache
def _adapted_class(base: Any, weights: tuple[str, ...]) -> type:
    """Code that reads an adapted weight, as attention reads `out_proj.weight`, gets the sum."""
    members: dict[str, Any] = {
        name: property(functools.partial(_adapted_weight, name)) for name in weights
    }
    if base.forward is nn.Linear.forward and "weight" in weights:
        members["forward"] = _linear_forward
    members["_unadapted"] = base
    members["__reduce_ex__"] = lambda self, _: (_blank, (base, weights), self.__getstate__())
    return type(f"LoRA{base.__name__}", (base,), members)


def _blank(base: type, weights: tuple[str, ...]) -> Any:
    """Pickles name this function, so it must stay where it is."""
    return object.__new__(_adapted_class(base, weights))
