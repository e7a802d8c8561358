"""The tree of modules in which an imported model keeps its tensors under their dotted names."""

from __future__ import annotations

from typing import Any

from tynx import Tensor
from tynx.nn import Module, Parameter

_MAX_DEPTH = 32


class Layer(Module):
    """One component of a dotted name. It only holds tensors: the model's graph computes."""

    def _registry_of(self, name: str) -> str | None:
        # A file may call a tensor "training" or "save". That must not capture the attribute.
        if hasattr(type(self), name) or name in vars(self):
            return None
        return super()._registry_of(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "a part of an imported model cannot be called on its own; load the model with "
            "outputs=[...] to get an inner tensor"
        )

    def __getitem__(self, index: int | str) -> Any:
        """`layers[0]` is the child named "0", as in a ModuleList."""
        numbered = sorted((name for name in self._modules if name.isdecimal()), key=int)
        name = numbered[index] if isinstance(index, int) and index < 0 else str(index)
        for registry in (self._modules, self._parameters, self._buffers):
            if name in registry:
                return registry[name]
        raise IndexError(f"expected one of {[*self._modules, *self._parameters]}, got {index!r}")

    def extra_repr(self) -> str:
        tensors = {**self._parameters, **self._buffers}
        return ", ".join(f"{k}={list(v.shape)}" for k, v in tensors.items() if v is not None)


def _holder(root: Layer, name: str) -> tuple[Module, str]:
    *path, leaf = parts = name.split(".")
    if "" in parts or len(parts) > _MAX_DEPTH:
        return root, name
    module: Module = root
    for part in path:
        child = module._modules.get(part)
        if child is None:
            child = module._modules[part] = Layer().train(root._training)
            module._revise()
        module = child
    return module, leaf


def place(root: Layer, name: str, tensor: Tensor) -> None:
    module, leaf = _holder(root, name)
    if isinstance(tensor, Parameter):
        module._parameters[leaf] = tensor
    else:
        module._buffers[leaf] = tensor
    module._revise()


def remove(root: Layer, name: str) -> None:
    module, leaf = _holder(root, name)
    module._parameters.pop(leaf, None)
    module._buffers.pop(leaf, None)
    module._revise()
