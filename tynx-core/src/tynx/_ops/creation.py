"""Making tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._devices import as_device
from tynx._dim import size_max
from tynx._dtypes import as_dtype
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import upload
from tynx._errors import DTypeError
from tynx._ops.arguments import Sizes, as_shape
from tynx._ops.promotion import Number, as_type, number_dtype
from tynx._primitives.sources import filled, positions


def finished(result: Tensor, requires_grad: bool) -> Tensor:
    """Apply a factory function's `requires_grad` argument."""
    return result.requires_grad_() if requires_grad else result


def from_numpy(array: NDArray[Any], *, device: str | None = None) -> Tensor:
    """Copy an array, keeping its dtype."""
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    array = np.asarray(array)
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return as_type(upload(array.astype(np.float32), as_device(device)), _dtypes.bfloat16)
    return upload(array, as_device(device))


def tensor(
    data: Any, dtype: Any = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Copy data. Python floats become float32, and arrays and tensors keep their dtype."""
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(data, Tensor):
        result = data.detach().to(device or data.device, wanted or data.dtype).clone()
        return finished(result, requires_grad)
    if isinstance(data, int) and not isinstance(data, bool):
        return full((), data, dtype=wanted, device=device, requires_grad=requires_grad)
    array = np.asarray(data)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise DTypeError(f"tensor: expected numbers, got data of NumPy dtype {array.dtype}")
    if wanted is None and array.dtype == np.float64 and not _holds_arrays(data):
        wanted = _dtypes.float32
    if wanted is not None:
        # From `data` again, so that NumPy refuses a Python int that doesn't fit.
        source = data if wanted.is_integer else array
        with np.errstate(over="ignore"):
            array = np.asarray(source, "float32" if wanted is _dtypes.bfloat16 else str(wanted))
    result = from_numpy(array, device=device)
    return finished(as_type(result, wanted or result.dtype), requires_grad)


def _holds_arrays(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, np.ndarray | np.generic | Tensor)


def as_tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """`data` itself if it is a tensor of that dtype and device, and otherwise a copy."""
    if isinstance(data, Tensor):
        return data.to(device or data.device, dtype or data.dtype)
    return tensor(data, dtype, device)


def full(
    size: Sizes,
    fill_value: Number,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor that holds one value."""
    dtype = number_dtype(fill_value) if dtype is None else as_dtype(dtype)
    return finished(filled(as_shape((size,)), fill_value, dtype, as_device(device)), requires_grad)


def zeros(*size: Sizes, **options: Any) -> Tensor:
    """Zeros. Takes `full`'s options."""
    return full(as_shape(size or (options.pop("size"),)), 0.0, **options)


def ones(*size: Sizes, **options: Any) -> Tensor:
    """Ones. Takes `full`'s options."""
    return full(as_shape(size or (options.pop("size"),)), 1.0, **options)


def like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """A factory function's options, defaulting to `input`'s dtype and device."""
    given = {name: value for name, value in options.items() if value is not None}
    return {"dtype": input.dtype, "device": input.device} | given


def full_like(input: Tensor, fill_value: Number, **options: Any) -> Tensor:
    """One value, in `input`'s shape, dtype and device."""
    return full(input.shape, fill_value, **like(input, options))


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Zeros in `input`'s shape, dtype and device."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """Ones in `input`'s shape, dtype and device."""
    return full_like(input, 1, **options)


def arange(
    start: Number = 0,
    end: Number | None = None,
    step: Number = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Values from `start` up to `end`, `step` apart. With one argument, that is `end`."""
    start, end = (0, start) if end is None else (start, end)
    bounds: list[Any] = [x.item() if isinstance(x, Tensor) else x for x in (start, end, step)]
    first, last, stride = bounds
    if stride == 0:
        raise ValueError("arange: expected a step other than 0")
    if all(number_dtype(bound).is_integer for bound in bounds):
        result = positions(size_max(-((first - last) // stride), 0), as_device(device))
        result = result if stride == 1 and first == 0 else result * stride + first
        return finished(as_type(result, as_dtype(dtype or result.dtype)), requires_grad)
    values = np.arange(max(math.ceil((last - first) / stride), 0)) * float(stride) + float(first)
    return tensor(values, dtype or _dtypes.float32, device, requires_grad)
