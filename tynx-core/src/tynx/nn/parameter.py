"""Parameters: the tensors that a module trains."""

from __future__ import annotations

from tynx._engine.aliasing import alias
from tynx._engine.tensor import Tensor, become

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A tensor that a module registers when it is assigned. It shares storage with `data`."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a Tensor, got {type(data).__name__}")
        data = Tensor() if data is None else data
        # A view would make every update rebuild its base, so that gets storage of its own.
        become(self, alias(data) if data._view is None else alias(data).clone())
        self.requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """State that a module registers when it is assigned, as `register_buffer` would."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        become(self, alias(Tensor() if data is None else data))
        self.persistent = persistent
