"""Making tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._devices import as_device
from tynx._dim import is_dynamic, size_max
from tynx._dtypes import DType, as_dtype
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import is_tracing
from tynx._engine.transfer import upload
from tynx._errors import DTypeError, ShapeError
from tynx._ops.arguments import Sizes, as_shape, as_size
from tynx._ops.promotion import Number, Operand, as_type, number_dtype
from tynx._ops.shapes import stack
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
    if _holds_symbols(data):
        return finished(_assembled(data, wanted, device), requires_grad)
    array = np.asarray(data)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise DTypeError(f"tensor: expected numbers, got data of NumPy dtype {array.dtype}")
    if array.ndim > (depth := _depth_of_tensors(data)) > 0:
        # As in PyTorch, each tensor in a list is one number, whatever its rank.
        if math.prod(array.shape[depth:]) != 1:
            raise ShapeError("tensor: expected one element in each listed tensor; use tynx.stack")
        data = array = array.reshape(array.shape[:depth])
    if wanted is None and array.dtype == np.float64 and not _holds_doubles(data):
        wanted = _dtypes.float32
    if wanted is not None:
        if wanted.is_integer and isinstance(data, float | Sequence):
            _expect_to_fit(data, array, wanted)
        # From `data` again: beside a float, a large int has been rounded in `array`.
        source = data if wanted.is_integer else array
        with np.errstate(over="ignore"):
            array = np.asarray(source, "float32" if wanted is _dtypes.bfloat16 else str(wanted))
    result = from_numpy(array, device=device)
    return finished(as_type(result, wanted or result.dtype), requires_grad)


def _expect_to_fit(data: Any, array: NDArray[Any], dtype: DType) -> None:
    """Refuse Python numbers outside an integer dtype, which NumPy 1 wraps. Arrays are cast."""
    low, high = _dtypes.lowest(dtype), _dtypes.highest(dtype)
    if not array.size or (low <= array.min().item() and array.max().item() <= high):
        return
    pending = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, Sequence):
            pending += item
        elif isinstance(item, int | float | np.number) and not low <= int(item) <= high:
            raise OverflowError(f"tensor: expected values that fit {dtype}, got {item}")


def _holds_symbols(data: Any) -> bool:
    """Whether a list holds tensors or dynamic sizes, which a trace cannot read."""
    if not is_tracing() or not isinstance(data, list | tuple):
        return False
    return any(isinstance(x, Tensor) or is_dynamic(x) or _holds_symbols(x) for x in data)


def _assembled(items: Any, dtype: DType | None, device: str | None) -> Tensor:
    parts = [tensor(item, dtype, device) for item in items]
    return stack(
        [
            part.reshape(()) if isinstance(item, Tensor) else part
            for part, item in zip(parts, items, strict=True)
        ]
    )


def _depth_of_tensors(data: Any) -> int:
    depth = 0
    while isinstance(data, list | tuple) and data:
        data, depth = data[0], depth + 1
    return depth if isinstance(data, Tensor) else 0


def _holds_doubles(data: Any) -> bool:
    """Whether any float64 comes from an array or a tensor, and not from a Python float."""
    if not isinstance(data, list | tuple):
        return str(getattr(data, "dtype", None)) == "float64"
    return not set(map(type, data)) <= {float, int} and any(map(_holds_doubles, data))


def as_tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """`data` itself if it is a tensor of that dtype and device, and otherwise a copy."""
    if isinstance(data, Tensor):
        return data.to(device or data.device, dtype or data.dtype)
    return tensor(data, dtype, device)


def full(
    size: Sizes,
    fill_value: Operand,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor that holds one value."""
    if isinstance(fill_value, Tensor):
        value = tensor(fill_value, dtype, as_device(device)).reshape(())
        return finished(value.expand(as_shape((size,))).clone(), requires_grad)
    dtype = number_dtype(fill_value) if dtype is None else as_dtype(dtype)
    return finished(filled(as_shape((size,)), fill_value, dtype, as_device(device)), requires_grad)


def zeros(*sizes: Sizes, size: Sizes = (), **options: Any) -> Tensor:
    """Zeros. Takes `full`'s options."""
    return full(as_shape(sizes or (size,)), 0.0, **options)


def ones(*sizes: Sizes, size: Sizes = (), **options: Any) -> Tensor:
    """Ones. Takes `full`'s options."""
    return full(as_shape(sizes or (size,)), 1.0, **options)


def empty(*sizes: Sizes, size: Sizes = (), **options: Any) -> Tensor:
    """A tensor to be overwritten. It holds zeros. Takes `full`'s options."""
    return zeros(*sizes, size=size, **options)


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


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """A tensor to be overwritten, in `input`'s shape, dtype and device. It holds zeros."""
    return full_like(input, 0, **options)


def new_full(self: Tensor, size: Sizes, fill_value: Number, **options: Any) -> Tensor:
    """`full` in this tensor's dtype and device."""
    return full(size, fill_value, **like(self, options))


def new_zeros(self: Tensor, *sizes: Sizes, **options: Any) -> Tensor:
    """`zeros` in this tensor's dtype and device."""
    return zeros(*sizes, **like(self, options))


def new_ones(self: Tensor, *sizes: Sizes, **options: Any) -> Tensor:
    """`ones` in this tensor's dtype and device."""
    return ones(*sizes, **like(self, options))


def new_tensor(self: Tensor, data: Any, **options: Any) -> Tensor:
    """`tensor` in this tensor's dtype and device."""
    return tensor(data, **like(self, options))


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The identity matrix, with `m` columns if given."""
    rows, columns = (positions(as_size(k), as_device(device)) for k in (n, n if m is None else m))
    ones_on_diagonal = rows.unsqueeze(1) == columns
    return finished(as_type(ones_on_diagonal, as_dtype(dtype or _dtypes.float32)), requires_grad)


def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced values, with both ends among them."""
    kind = as_dtype(dtype or _dtypes.float32)
    if not (is_dynamic(steps) or isinstance(start, Tensor) or isinstance(end, Tensor)):
        return tensor(np.linspace(float(start), float(end), steps), kind, device, requires_grad)
    wide = kind if kind is _dtypes.float64 else _dtypes.float32
    first, last = (tensor(bound, wide, device) for bound in (start, end))
    shares = as_type(positions(steps, first.device), wide) / size_max(steps - 1, 1)
    return finished(as_type(first.lerp(last, shares), kind), requires_grad)


def logspace(
    start: float,
    end: float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`base` to the powers `linspace(start, end, steps)`."""
    values = np.logspace(start, end, steps, base=base)
    return tensor(values, dtype or _dtypes.float32, device, requires_grad)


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
