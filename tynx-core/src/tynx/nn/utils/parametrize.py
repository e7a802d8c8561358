"""Weights that a module computes, each time it reads them, from what it stores."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tynx._engine.state import no_grad
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break
from tynx.nn._layers.containers import ModuleDict, ModuleList
from tynx.nn.module import Module
from tynx.nn.parameter import Parameter

__all__ = [
    "ParametrizationList",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
]

_Module = TypeVar("_Module", bound=Module)


def _inverted(steps: Sequence[Module], value: Tensor) -> Any:
    """What gives `value`. A step with no `right_inverse` counts as the identity."""
    with no_grad():
        for step in reversed(steps):
            with contextlib.suppress(NotImplementedError):
                value = step.right_inverse(value) if hasattr(step, "right_inverse") else value
    return value


class ParametrizationList(ModuleList):
    """The steps from `original`, or from `original0`, `original1` and so on, to one weight."""

    def __init__(self, modules: Sequence[Module], original: Tensor) -> None:
        super().__init__(modules)
        stored = _inverted(modules, original)
        self.is_tensor = isinstance(stored, Tensor)
        self.ntensors = 1 if self.is_tensor else len(stored)
        if self.is_tensor:
            # The same object, which an optimizer may already hold.
            original.data = stored.detach()
        for name, part in zip(self._names(), [original] if self.is_tensor else stored, strict=True):
            if not isinstance(original, Parameter):
                self.register_buffer(name, part)
            elif self.is_tensor:
                self.register_parameter(name, original)
            else:
                self.register_parameter(name, Parameter(part.clone(), original.requires_grad))

    def _names(self) -> Iterator[str]:
        return iter(
            ["original"] if self.is_tensor else map("original{}".format, range(self.ntensors))
        )

    def right_inverse(self, value: Tensor) -> None:
        """Store what gives `value`."""
        stored = _inverted(list(self), value)
        with no_grad():
            for name, part in zip(
                self._names(), [stored] if self.is_tensor else stored, strict=True
            ):
                getattr(self, name).copy_(part)

    def forward(self) -> Any:
        first, *others = self
        value = first(*(getattr(self, name) for name in self._names()))
        for step in others:
            value = step(value)
        return value


class _Parametrized:
    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, module: Module) -> Any:
        return module.parametrizations[self._name]()

    def write(self, module: Module, value: Tensor) -> None:
        module.parametrizations[self._name].right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether this tensor of the module, or any, has a parametrization."""
    found = getattr(module, "parametrizations", None)
    return isinstance(found, ModuleDict) and (tensor_name is None or tensor_name in found)


def register_parametrization(
    module: _Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> _Module:
    """Make `module.<tensor_name>` the result of `parametrization` on a stored original.

    Unless `unsafe`, the result must keep the tensor's shape and dtype.
    """
    graph_break("registering a parametrization")
    parametrization.train(module.training)
    before = getattr(module, tensor_name, None)
    chained = is_parametrized(module, tensor_name)
    if not isinstance(before, Tensor) or not (chained or module._registry_of(tensor_name)):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}")
    steps = None if chained else ParametrizationList([parametrization], before)
    if not unsafe:
        after = parametrization(before) if steps is None else steps()
        if (after.shape, after.dtype) != (before.shape, before.dtype):
            raise ValueError(
                f"register_parametrization: expected a result of {before.dtype} {before.shape}, "
                f"got {after.dtype} {after.shape}; pass unsafe=True to allow it"
            )
    if steps is None:
        module.parametrizations[tensor_name].append(parametrization)
        return module
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    delattr(module, tensor_name)
    module._compute(tensor_name, _Parametrized(tensor_name))
    return module


def remove_parametrizations(
    module: _Module, tensor_name: str, leave_parametrized: bool = True
) -> _Module:
    """Store the tensor plainly again: its present value, or else the original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization of {tensor_name!r}")
    graph_break("removing a parametrization")
    steps = module.parametrizations[tensor_name]
    if steps.is_tensor:
        plain = steps.original
        if leave_parametrized:
            plain.data = steps().detach()
    elif not leave_parametrized:
        raise ValueError(f"{tensor_name!r} has several originals; pass leave_parametrized=True")
    else:
        plain = steps().detach()
        if isinstance(steps.original0, Parameter):
            plain = Parameter(plain, steps.original0.requires_grad)
    module._compute(tensor_name, None)
    del module.parametrizations[tensor_name]
    if not len(module.parametrizations):
        del module.parametrizations
    if isinstance(plain, Parameter):
        module.register_parameter(tensor_name, plain)
    else:
        module.register_buffer(tensor_name, plain)
    return module
