"""PyTorch's older spellings, and the settings that scripts set before they start."""

from __future__ import annotations

from typing import Any, ClassVar

from tynx import _dtypes
from tynx._dtypes import DType
from tynx._engine.tensor import Tensor
from tynx._ops import creation
from tynx._ops.protocols import are_sizes


def _constructed(arguments: tuple[Any, ...], dtype: DType, device: str | None) -> Tensor:
    if arguments and are_sizes(arguments):
        return creation.empty(*arguments, dtype=dtype, device=device)
    (data,) = arguments or ((),)
    return creation.tensor(data, dtype, device)


class _OfOneDType(type):
    dtype: DType

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


class _Typed(metaclass=_OfOneDType):
    dtype: ClassVar[DType]

    def __new__(cls, *arguments: Any, device: str | None = None) -> Tensor:  # type: ignore[misc]
        return _constructed(arguments, cls.dtype, device)


class FloatTensor(_Typed):
    """Makes a float32 tensor from data, or of the sizes given."""

    dtype = _dtypes.float32


class DoubleTensor(_Typed):
    """Makes a float64 tensor from data, or of the sizes given."""

    dtype = _dtypes.float64


class HalfTensor(_Typed):
    """Makes a float16 tensor from data, or of the sizes given."""

    dtype = _dtypes.float16


class LongTensor(_Typed):
    """Makes an int64 tensor from data, or of the sizes given."""

    dtype = _dtypes.int64


class IntTensor(_Typed):
    """Makes an int32 tensor from data, or of the sizes given."""

    dtype = _dtypes.int32


class ByteTensor(_Typed):
    """Makes a uint8 tensor from data, or of the sizes given."""

    dtype = _dtypes.uint8


class BoolTensor(_Typed):
    """Makes a bool tensor from data, or of the sizes given."""

    dtype = _dtypes.bool_


def new(self: Tensor, *arguments: Any) -> Tensor:
    """A tensor of this dtype and device, from data or of the sizes given."""
    return _constructed(arguments, self.dtype, self.device)


def typed(self: Tensor, dtype: Any, non_blocking: bool = False) -> Tensor:
    """This tensor in a dtype, which a class such as `FloatTensor` may name."""
    return self.to(dtype=dtype.dtype if isinstance(dtype, _OfOneDType) else dtype)


def get_default_dtype() -> DType:
    """float32, always."""
    return _dtypes.float32


def set_float32_matmul_precision(precision: str) -> None:
    """Accept PyTorch's permission to be less precise. tynx never makes use of it."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            f'expected a precision of "highest", "high" or "medium", got {precision!r}'
        )
