"""Arrays and numbers into tensors, and tensors back out."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._devices import Device, require_dtype
from tynx._engine.dispatch import buffer_of
from tynx._engine.state import current
from tynx._engine.tensor import Tensor, wrap
from tynx._errors import ShapeError

MAX_RANK = 32


def upload(array: NDArray[Any], device: Device) -> Tensor:
    """Copy an array of any layout and byte order, but not of bfloat16, to a device."""
    dtype = _dtypes.as_dtype(array.dtype)
    require_dtype(device, dtype)
    if array.ndim > MAX_RANK:
        raise ShapeError(f"expected a rank of at most {MAX_RANK}, got {array.ndim}")
    flags, trace = array.flags, current.trace
    is_placed = flags.aligned or (
        trace is None and getattr(device._backend, "takes_unaligned", False)
    )
    if not (flags.c_contiguous and is_placed and array.dtype.isnative):
        array = np.array(array, dtype=str(dtype), order="C")
    buffer = device._backend.from_numpy(array) if trace is None else trace.constant(array)
    return wrap(buffer, array.shape, dtype, device)


def download(tensor: Tensor, purpose: str = "numpy()") -> NDArray[Any]:
    """A tensor's values, read-only if shared. In a trace, all but constants break the graph."""
    if tensor.dtype is _dtypes.bfloat16:
        tensor = tensor.detach().float()
    if current.trace is not None:
        known = current.trace.read(tensor, purpose)
        if known is not None:
            return known
    return tensor.device._backend.to_numpy(checked_buffer(tensor))


def checked_buffer(tensor: Tensor) -> Any:
    """A tensor's buffer, for use outside any trace."""
    buffer = buffer_of(tensor)
    if getattr(buffer, "is_symbolic", False):
        raise RuntimeError(
            "this tensor has no value: it was made by a compiled call that failed or is still "
            "being traced"
        )
    return buffer
