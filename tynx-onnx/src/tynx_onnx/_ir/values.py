"""The values that flow along a graph's edges, and the conversions between them.

Besides tensors there are `Known` arrays, `Narrow` tensors, lists (ONNX's sequences) and None (an
empty optional, or an input that was left out).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.graph import is_tracing
from tynx.extend.sizes import is_dynamic
from tynx_onnx._ir.dtypes import NARROW_STORAGE, TENSOR_DTYPES, array_dtype_name, numpy_dtype


class Known:
    """An array on the host: a small constant, a shape, strings, or dicts (dtype "map").

    Sizes that are dynamic in a trace are `Dim`s in an array of objects, so `dtype` is kept apart.
    `is_new` says that this run made the array, so that a caller may be given it without a copy.
    """

    __slots__ = ("_uploaded", "array", "dtype", "is_new")

    def __init__(self, array: NDArray[Any], dtype: str | None = None, is_new: bool = False) -> None:
        self.array = array
        self.is_new = is_new and not is_tracing()  # A capture gives its constants to every run.
        self.dtype = dtype or array_dtype_name(array.dtype)
        self._uploaded: Tensor | Narrow | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_dynamic(self) -> bool:
        return self.array.dtype.hasobject and self.dtype not in ("string", "map")

    def on(self, device: str) -> Tensor | Narrow:
        if self.is_dynamic:
            sizes = [
                tynx.full((1,), size, dtype=self.dtype, device=device) for size in self.array.flat
            ]
            return tynx.cat(sizes).reshape(self.shape)
        # A tensor made in a trace is a constant there; one made earlier would be a slot.
        if is_tracing():
            return upload(self.array, device)
        uploaded = self._uploaded
        if uploaded is None or uploaded.device != device:
            uploaded = self._uploaded = upload(self.array, device)
        return uploaded


@dataclass(frozen=True, slots=True)
class Narrow:
    """Elements of the ONNX type `dtype`, held exactly in a tensor of a wider one.

    This carries the 8-, 6-, 4- and 2-bit types that tensors lack. It also lets a quantised integer
    travel as a float, so that a gradient can pass straight through it.
    """

    values: Tensor
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def device(self) -> str:
        return self.values.device


Value: TypeAlias = Tensor | Known | Narrow | list[Any] | None


def known_sizes(sizes: Any, dtype: str = "int64") -> Known:
    """An integer, or nested lists or an array of them, any of which may be a `Dim`."""
    array = np.array(sizes, dtype=object)
    if not any(map(is_dynamic, array.flat)):
        array = array.astype(dtype)
    return Known(array, dtype)


def describe(value: Value) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return f"{value.dtype}{list(value.shape)}"


def upload(array: NDArray[Any], device: str) -> Tensor | Narrow:
    """Copy an array of any numeric ONNX type to a backend."""
    dtype = array_dtype_name(array.dtype)
    if dtype in NARROW_STORAGE:
        return Narrow(tynx.from_numpy(array.astype(NARROW_STORAGE[dtype]), device=device), dtype)
    if dtype not in TENSOR_DTYPES:
        raise TypeError(f"expected a tensor of real numbers or bools, got one of {dtype}")
    return tynx.from_numpy(array, device=device)


def as_stored(value: Value, device: str) -> Tensor | Narrow:
    """The value on a backend."""
    if isinstance(value, Tensor | Narrow):
        return value
    if isinstance(value, Known):
        return value.on(device)
    raise TypeError(f"expected a tensor, got {describe(value)}")


def as_tensor(value: Value, device: str) -> Tensor:
    """The value as a tensor of its own dtype."""
    stored = as_stored(value, device)
    if not isinstance(stored, Narrow):
        return stored
    if stored.dtype not in TENSOR_DTYPES:
        raise TypeError(f"cannot compute with {stored.dtype}; only cast, dequantise or move it")
    return stored.values.to(dtype=stored.dtype)


def as_known(value: Value) -> Known:
    """The value on the host. This reads a tensor, and keeps dynamic sizes."""
    if isinstance(value, Known):
        return value
    if not isinstance(value, Tensor | Narrow):
        raise TypeError(f"expected a tensor, got {describe(value)}")
    if type(value) is Tensor and not value.requires_grad and value.dtype != "bfloat16":
        return Known(value.numpy(), str(value.dtype))
    array = (value.values if isinstance(value, Narrow) else value).detach().numpy()
    dtype = str(value.dtype)
    with np.errstate(over="ignore"):  # A 16-bit float that was carried wide becomes infinite here.
        return Known(array.astype(numpy_dtype(dtype), copy=False), dtype)


def as_array(value: Value) -> NDArray[Any]:
    """The value as an array of its own dtype, which must not be written. This pins sizes."""
    known = as_known(value)
    if known.is_dynamic:
        pinned = [int(size) if is_dynamic(size) else size for size in known.array.flat]
        return np.array(pinned, known.dtype).reshape(known.shape)
    return known.array


def as_numbers(value: Value) -> list[Any]:
    """The elements as Python numbers and `Dim`s, in one flat list."""
    known = as_known(value)
    if known.dtype == "string":
        raise TypeError(f"expected numbers, got {describe(value)}")
    return list(known.array.reshape(-1).tolist())


def as_number(value: Value) -> Any:
    numbers = as_numbers(value)
    if len(numbers) != 1:
        raise ValueError(f"expected a single number, got {describe(value)}")
    return numbers[0]


def as_sequence(value: Value) -> list[Value]:
    if not isinstance(value, list):
        raise TypeError(f"expected a sequence, got {describe(value)}")
    return value
