"""Operators that make a tensor from a description."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.arrays import filled
from tynx.extend.primitives import slice_assign, where
from tynx.extend.sizes import is_dynamic, size_min
from tynx_onnx._ir.dtypes import NARROW_STORAGE, array_dtype_name
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    axis_of,
    comparable,
    counting,
    expect_rank,
    reshaped,
    tensor_dtype,
)


@lowers("ConstantOfShape", since=9)
def constant_of_shape(
    ctx: Context, shape: list[int], *, value: NDArray[Any] | None = None
) -> Tensor | Narrow:
    value = np.zeros((), np.float32) if value is None else value
    if value.size != 1:
        raise ValueError(f"expected a value of one element, got shape {list(value.shape)}")
    dtype = array_dtype_name(value.dtype)
    held = NARROW_STORAGE.get(dtype, dtype)
    filled = tynx.full(shape, value.item(), dtype=held, device=ctx.device)
    return filled if held == dtype else Narrow(filled, dtype)


@lowers("EyeLike", since=9, gradient=False)
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    expect_rank("an input", x, 2)
    (rows, columns), kind = x.shape, tensor_dtype(dtype) if dtype else x.dtype
    top, left = max(-k, 0), max(k, 0)
    count, flat = size_min(rows - top, columns - left), filled((rows * columns,), 0, kind, x.device)
    if count > 0:
        ones = filled((count,), 1, kind, x.device)
        flat = slice_assign(flat, ones, starts=(top * columns + left,), steps=(columns + 1,))
    return reshaped(flat, rows, columns)


@lowers("Range", since=11, ignores=("stash_type",))
def range_(ctx: Context, start: float, limit: float, delta: float) -> Tensor:
    if delta == 0:
        raise ValueError("expected a delta other than 0")
    dtype = ctx.dtype(0)
    if "int" in dtype:
        return tynx.arange(start, limit, delta, dtype=dtype, device=ctx.device)
    if is_dynamic(limit) and float(start).is_integer() and float(delta).is_integer():
        return tynx.arange(int(start), limit, int(delta), device=ctx.device).to(dtype)
    start, delta = float(start), float(delta)
    if is_dynamic(limit) and min(start, delta) > 0 and delta.is_integer():
        whole = tynx.arange(int(start), limit, int(delta), device=ctx.device)
        return whole.to(dtype) + start % 1
    count = max(math.ceil((float(limit) - start) / delta), 0)
    return tynx.tensor(start + np.arange(count) * delta, dtype, ctx.device)


@lowers("OneHot", since=9, gradient=(2,), moves=True)
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = depth if isinstance(depth, int) else int(depth)
    if values.shape != (2,) or classes < 0:
        raise ValueError(
            f"expected a depth of 0 or more and the values [off, on], got {depth} and shape "
            f"{list(values.shape)}"
        )
    axis = axis_of(axis, indices.ndim + 1)
    chosen = indices.long().unsqueeze(axis)
    chosen = where(chosen < 0, chosen + classes, chosen)
    chosen, each = comparable(classes, chosen, counting(classes, chosen, axis, chosen.ndim))
    return where(chosen == each, values[1], values[0])
