"""Conversions between element types."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._ir.dtypes import (
    INTEGERS,
    NARROW_STORAGE,
    TENSOR_DTYPES,
    bits,
    dtype_name,
    numpy_dtype,
)
from tynx_onnx._ir.package import TensorProto
from tynx_onnx._ir.values import Known, Narrow, Value, as_array, as_stored
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.narrow import RoundMode, narrowed, stored

_SPECIAL_SPELLINGS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def _spelled(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "biu" or "int" in array.dtype.name:
        texts = [str(int(number)) for number in array.flat]
    else:
        numbers = array if array.dtype == np.float64 else array.astype(np.float32)
        plain = (np.format_float_positional(number, trim="-") for number in numbers.flat)
        texts = [_SPECIAL_SPELLINGS.get(text, text) for text in plain]
    return np.array(texts, object).reshape(array.shape)


def _parsed(texts: NDArray[Any], dtype: str) -> NDArray[Any]:
    def whole(text: str) -> int:
        # Not through a float where that can be avoided: it would round a 64-bit integer.
        return int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))

    if dtype in INTEGERS:
        return np.array([whole(text) for text in texts.flat], dtype).reshape(texts.shape)
    numbers = np.array([float(text) for text in texts.flat], np.float64).reshape(texts.shape)
    with np.errstate(over="ignore"):
        return numbers.astype(dtype if dtype in ("float64", "bool") else np.float32)


def _converted(ctx: Context, x: Value, dtype: str, saturate: int, round_mode: RoundMode) -> Value:
    if ctx.dtype(0) == dtype:
        return x
    if dtype == "string":
        return Known(_spelled(as_array(x)), dtype)
    if ctx.dtype(0) == "string":
        x = Known(_parsed(as_array(x), dtype))
    held = as_stored(x, ctx.device)
    # An integer has no gradient, even if it travels as a float.
    values = (
        stored(held).detach() if isinstance(held, Narrow) and "int" in held.dtype else stored(held)
    )
    if dtype in NARROW_STORAGE:
        return narrowed(values, dtype, bool(saturate), round_mode)
    if dtype not in TENSOR_DTYPES:
        raise TypeError(f"expected a real, bool or string type to cast to, got {dtype}")
    if isinstance(held, Narrow) and held.dtype in TENSOR_DTYPES:
        values = values.to(held.dtype)
    return values.to(dtype)


@lowers("Cast")
def cast(
    ctx: Context, x: Value, *, to: int | str, saturate: int = 1, round_mode: RoundMode = "up"
) -> Value:
    # Opset 1 gave the type by name.
    code = TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return _converted(ctx, x, dtype_name(code), saturate, round_mode)


@lowers("CastLike", since=15, gradient=(0,))
def cast_like(
    ctx: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up"
) -> Value:
    return _converted(ctx, x, ctx.dtype(1), saturate, round_mode)


@lowers("BitCast", since=26, eager=True)
def bit_cast(ctx: Context, x: NDArray[Any], *, to: int) -> NDArray[Any]:
    source, target = ctx.dtype(0), dtype_name(to)
    if "string" in (source, target) or bits(source) != bits(target):
        raise TypeError(f"expected two numeric types of one width, got {source} and {target}")
    return x.view(np.uint8) != 0 if target == "bool" else x.view(numpy_dtype(target))
