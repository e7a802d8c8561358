"""Primitives with no operands."""

from __future__ import annotations

from tynx import _dtypes
from tynx._devices import Device, require_dtype
from tynx._dim import Dim
from tynx._dtypes import DType
from tynx._engine.dispatch import apply
from tynx._engine.primitive import Primitive
from tynx._engine.state import current
from tynx._engine.tensor import Shape, Tensor
from tynx._primitives.checks import valid_shape

full = Primitive("full", lambda shape, value, dtype: (valid_shape(shape), dtype))
arange = Primitive("arange", lambda size: (valid_shape((size,)), _dtypes.int64))

_SCALAR_CACHE_LIMIT = 512


def fit(value: float, dtype: DType) -> float:
    """A number as the Python type that `dtype` holds. An integer that doesn't fit is an error."""
    if type(value) is Dim and dtype is not _dtypes.bool_:  # type: ignore[comparison-overlap]
        return value
    if dtype.is_floating_point:
        return float(value)
    if dtype is _dtypes.bool_:
        return bool(value)
    if not _dtypes.lowest(dtype) <= value <= _dtypes.highest(dtype):
        raise OverflowError(f"expected a value that fits {dtype}, got {value}")
    return int(value)


def filled(shape: Shape, value: float, dtype: DType, device: Device) -> Tensor:
    """A new tensor that holds one value."""
    require_dtype(device, dtype)
    settings = {"shape": shape, "value": fit(value, dtype), "dtype": dtype}
    result: Tensor = apply(full, (), settings, device)
    return result


def scalar(value: float, dtype: DType, device: Device) -> Tensor:
    """A 0-d operand. It may be shared, so it must not reach the user or be written."""
    if current.trace is not None:
        return filled((), value, dtype, device)
    key = (dtype, value if value else repr(value))  # 0.0 and -0.0 are equal as keys
    found: Tensor | None = device._scalars.get(key)
    if found is None:
        if len(device._scalars) >= _SCALAR_CACHE_LIMIT:
            device._scalars.clear()
        found = device._scalars[key] = filled((), value, dtype, device)
    return found


def zeros_as(like: Tensor, shape: Shape | None = None) -> Tensor:
    """Zeros of `like`'s dtype and device, and by default its shape."""
    return filled(like.shape if shape is None else shape, 0, like.dtype, like.device)


def positions(size: int, device: Device) -> Tensor:
    """The int64 values 0 to size - 1."""
    result: Tensor = apply(arange, (), {"size": size}, device)
    return result
