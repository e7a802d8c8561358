"""DLPack in both directions, through host memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import download
from tynx._ops.creation import from_numpy

_HOST = (1, 0)


def dlpack_device(self: Tensor) -> tuple[int, int]:
    return _HOST


def dlpack(self: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    if self.dtype is _dtypes.bfloat16:
        raise BufferError("__dlpack__: bfloat16 cannot be exported; call .float() first")
    array = download(self, "DLPack export")
    shared = not array.flags.writeable
    if copy is False and not shared:
        raise BufferError(f"__dlpack__: the backend {str(self.device)!r} exports only copies")
    # Some consumers ignore the read-only flag, and a write would reach buffers saved for backward.
    return (array.copy() if shared and copy is not False else array).__dlpack__(**options)


def from_dlpack(ext_tensor: Any, *, device: str | None = None) -> Tensor:
    """Copy any object in host memory that has `__dlpack__`, such as a PyTorch or JAX array."""
    if not hasattr(ext_tensor, "__dlpack__"):
        got = type(ext_tensor).__name__
        raise TypeError(f"from_dlpack: expected an object that has __dlpack__, got {got}")
    return from_numpy(np.from_dlpack(ext_tensor), device=device)
