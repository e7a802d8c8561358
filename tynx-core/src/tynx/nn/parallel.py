"""PyTorch's wrappers for training on several devices or processes."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._engine.tracing import guard, set_attribute
from tynx.autograd import after_backward
from tynx.nn.module import Module

__all__ = ["DataParallel", "DistributedDataParallel"]


def _distributed() -> Any:
    # It is built on `nn`, and most programs never load it.
    return importlib.import_module("tynx.distributed")


class DataParallel(Module):
    """Calls `module` on the whole batch, as PyTorch's does with one device."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class DistributedDataParallel(Module):
    """Starts every rank from the first one's weights, and averages gradients after `backward`."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        *,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = False,
    ) -> None:
        super().__init__()
        if not _distributed().is_initialized():
            raise RuntimeError("DistributedDataParallel: call init_process_group first")
        self.module, self.broadcast_buffers = module, broadcast_buffers
        self.require_backward_grad_sync = self._syncs = True
        _distributed().broadcast_parameters(module)
        self._listen()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._listen()  # Copied parameters have no hooks.

    def _listen(self) -> None:
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(self._on_gradient)

    def _on_gradient(self, gradient: Tensor) -> None:
        guard(self, "_syncs")
        if self._syncs:
            after_backward(self._average)

    def _average(self) -> None:
        _distributed().average_gradients(self.module)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A block whose gradients only accumulate. The next backward after it averages them."""
        before = self.require_backward_grad_sync
        self.require_backward_grad_sync = False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        guard(self, "require_backward_grad_sync")
        set_attribute(self, "_syncs", self.require_backward_grad_sync)
        if self.broadcast_buffers and self.training:
            for buffer in self.module.buffers():
                _distributed().broadcast(buffer)
        return self.module(*args, **kwargs)
