"""`OrtValue`: an array on the host, or a tensor that stays on a GPU."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend import Device, as_device, backend_for
from tynx_onnx._ir import dtypes
from tynx_onnx._ir.interface import as_owned_arrays
from tynx_onnx._ir.values import Value, upload

_GPU_KINDS = ("cuda", "gpu", "webgpu", "dml", "cann")
_HOST_DLPACK = (1, 0)

# A GPU buffer has no address, so `data_ptr` gives a handle that I/O binding looks up here.
_by_handle: weakref.WeakValueDictionary[int, OrtValue] = weakref.WeakValueDictionary()


def device_named(kind: str, index: int) -> Device | None:
    """The backend that a device type means, or None for the host."""
    if kind.lower() == "cpu":
        return None
    return as_device(f"{backend_for('gpu') if kind.lower() in _GPU_KINDS else kind}:{index}")


def element_dtype(element_type: Any) -> np.dtype[Any]:
    """A NumPy type, or the number of an ONNX one."""
    if isinstance(element_type, int):
        return dtypes.numpy_dtype(dtypes.dtype_name(element_type))
    dtype: np.dtype[Any] = np.dtype(element_type)
    return dtype


@dataclass(frozen=True)
class OrtDevice:
    _kind: str
    _index: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(ort_device_name, device_id)

    def device_id(self) -> int:
        return self._index

    def device_type(self) -> int:
        return int(self._kind.lower() != "cpu")


class OrtValue:
    """Make one with the class methods. On the host it shares its array's memory."""

    def __init__(self, contents: Any, device_type: str = "cpu") -> None:
        self._contents, self._device_type = contents, device_type.lower()

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"expected a NumPy array, got {type(numpy_obj).__name__}")
        device = device_named(device_type, device_id)
        if device is None:
            return cls(np.asarray(numpy_obj, order="C"))
        return cls._of_result(upload(numpy_obj, device), device_type, device)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> OrtValue:
        """The array's bits as another type of the same width, such as bfloat16."""
        dtype = element_dtype(onnx_element_type)
        if dtypes.bits(dtypes.array_dtype_name(dtype)) != 8 * data.itemsize:
            raise ValueError(f"expected elements as wide as {dtype}, got {data.dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        zeros = np.zeros(tuple(shape), element_dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    @classmethod
    def _of_result(cls, value: Value, device_type: str, device: Device | None) -> OrtValue:
        if device is not None and isinstance(value, Tensor):
            return cls(value.detach().to(device), device_type)
        return cls(as_owned_arrays(value))

    @classmethod
    def _at(cls, pointer: int, kind: str, element_type: Any, shape: Sequence[int]) -> OrtValue:
        """The caller's own memory, which it must keep alive, as with ONNX Runtime."""
        dtype, shape = element_dtype(element_type), tuple(shape)
        if kind.lower() != "cpu":
            value = _by_handle.get(pointer)
            if value is None:
                raise RuntimeError(
                    f"expected the data_ptr() of an OrtValue on {kind!r}, got another library's "
                    "device memory, which tynx cannot reach; bind it from the CPU"
                )
            if (value._dtype(), value.shape()) != (dtype.name, list(shape)):
                raise RuntimeError(
                    f"expected the OrtValue's own {value._dtype()}{value.shape()}, "
                    f"got {dtype.name}{list(shape)}"
                )
            return value
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return cls(np.empty(shape, dtype))
        if not pointer or dtype.hasobject:
            raise RuntimeError(f"expected the address of numbers, got {pointer} for {dtype}")
        memory = (ctypes.c_byte * size).from_address(pointer)
        return cls(np.frombuffer(memoryview(memory), dtype).reshape(shape))

    def _for_device(self, device: str) -> Any:
        """What a Session on that backend takes."""
        contents = self._contents
        return contents.to(device) if isinstance(contents, Tensor) else contents

    def _tensor(self) -> Tensor | NDArray[Any]:
        if not self.is_tensor():
            raise RuntimeError(f"expected an OrtValue of a tensor, got one of {self.data_type()}")
        contents: Tensor | NDArray[Any] = self._contents
        return contents

    def _dtype(self) -> str:
        dtype = self._tensor().dtype
        return dtypes.array_dtype_name(dtype) if isinstance(dtype, np.dtype) else str(dtype)

    def data_ptr(self) -> int:
        contents = self._tensor()
        if isinstance(contents, np.ndarray):
            return int(contents.ctypes.data)
        _by_handle[id(self)] = self
        return id(self)

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        if self.is_tensor():
            return f"tensor({dtypes.onnx_spelling(self._dtype())})"
        if self.is_tensor_sequence():
            return f"seq({OrtValue(self._contents[0]).data_type() if self._contents else ''})"
        return "optional" if self._contents is None else "map"

    def element_type(self) -> int:
        return dtypes.dtype_code(self._dtype())

    def tensor_size_in_bytes(self) -> int:
        return -(-math.prod(self.shape()) * dtypes.bits(self._dtype()) // 8)

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray | Tensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def numpy(self) -> NDArray[Any]:
        contents = self._tensor()
        array: NDArray[Any] = (
            as_owned_arrays(contents) if isinstance(contents, Tensor) else contents
        )
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST_DLPACK

    def update_inplace(self, data: Any) -> None:
        """Take the elements of an array or an OrtValue of the same shape and type."""
        source = data if isinstance(data, OrtValue) else OrtValue(np.asarray(data))
        if (source._dtype(), source.shape()) != (self._dtype(), self.shape()):
            raise RuntimeError(
                f"expected {self._dtype()}{self.shape()} to fill the OrtValue, "
                f"got {source._dtype()}{source.shape()}"
            )
        contents, new = self._tensor(), source._tensor()
        if isinstance(contents, np.ndarray):
            contents[...] = new.numpy() if isinstance(new, Tensor) else new
        elif isinstance(new, Tensor):
            self._contents = new.to(contents.device)
        else:
            self._contents = upload(new, contents.device)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
