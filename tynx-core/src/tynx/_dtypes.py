"""Element types, and PyTorch's rules for mixing them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tynx._errors import DTypeError


class DType(str):
    """An element type. It is its own name, so `x.dtype == "float32"` holds."""

    kind: str
    """NumPy's letter: b, i, u or f."""
    itemsize: int
    is_floating_point: bool
    is_integer: bool
    is_signed: bool

    def __repr__(self) -> str:
        return f"tynx.{self}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)


_BY_KEY: dict[object, DType] = {}


def _define(name: str, kind: str, itemsize: int) -> DType:
    dtype = DType(name)
    dtype.kind, dtype.itemsize = kind, itemsize
    dtype.is_floating_point = kind == "f"
    dtype.is_integer = kind in "iu"
    dtype.is_signed = kind in "if"
    _BY_KEY[name] = dtype
    if name != "bfloat16":
        _BY_KEY[np.dtype(name)] = dtype
    return dtype


bool_ = _define("bool", "b", 1)
int8 = _define("int8", "i", 1)
int16 = _define("int16", "i", 2)
int32 = _define("int32", "i", 4)
int64 = _define("int64", "i", 8)
uint8 = _define("uint8", "u", 1)
uint16 = _define("uint16", "u", 2)
uint32 = _define("uint32", "u", 4)
uint64 = _define("uint64", "u", 8)
float16 = _define("float16", "f", 2)
bfloat16 = _define("bfloat16", "f", 2)
float32 = _define("float32", "f", 4)
float64 = _define("float64", "f", 8)

ALL_DTYPES = tuple(dict.fromkeys(_BY_KEY.values()))


def as_dtype(value: Any) -> DType:
    """Resolve a dtype, its name, a NumPy dtype or a Python number type."""
    found = _BY_KEY.get(value)
    if found is None and value is not None and not isinstance(value, str):
        try:
            found = _BY_KEY.get(np.dtype(value).name)
        except TypeError:
            found = None
    if found is None:
        raise DTypeError(f"expected a dtype, one of {', '.join(ALL_DTYPES)}; got {value!r}")
    return found


def category(dtype: DType) -> int:
    """Rank bool below the integers below the floats."""
    return 2 if dtype.is_floating_point else int(dtype.is_integer)


def promote_types(first: DType, second: DType) -> DType:
    """The smallest dtype of the higher category that suits both."""
    if first is second:
        return first
    if category(first) != category(second):
        return max(first, second, key=category)
    if first.kind == second.kind:
        if first.itemsize == second.itemsize:
            return float32
        return first if first.itemsize > second.itemsize else second
    signed, unsigned = (first, second) if first.is_signed else (second, first)
    if unsigned is uint64:
        raise DTypeError(f"no dtype holds both {first} and {second}; cast one of them")
    return _BY_KEY[f"int{8 * max(signed.itemsize, 2 * unsigned.itemsize)}"]


def lowest(dtype: DType) -> float:
    """The value that no other is below."""
    if dtype.is_floating_point:
        return -np.inf
    return -(1 << (8 * dtype.itemsize - 1)) if dtype.is_signed else 0


def highest(dtype: DType) -> float:
    """The value that no other is above."""
    if dtype.is_floating_point:
        return np.inf
    return 1 if dtype is bool_ else (1 << (8 * dtype.itemsize - dtype.is_signed)) - 1
