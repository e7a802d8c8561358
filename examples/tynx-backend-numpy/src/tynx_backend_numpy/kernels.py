"""One function per required primitive. Operands come by position and settings by name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = tuple[int, ...]


def widen(x: Array) -> Array:
    """16-bit floats accumulate in float32."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def erf(x: Array) -> Array:
    values = np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size)
    return values.astype(x.dtype).reshape(x.shape)


def check_divisor(primitive: str, a: Array, b: Array) -> None:
    if np.broadcast_arrays(a, b == 0)[1].any():
        raise ZeroDivisionError(f"{primitive}: integer division by zero")


def div(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    check_divisor("div", a, b)
    least = np.iinfo(a.dtype).min
    if a.dtype.kind == "i" and ((a == least) & (b == -1)).any():
        raise OverflowError(f"div: {least} / -1 does not fit {a.dtype}")
    # NumPy rounds down, so take the remainder off first: the division is then exact.
    return (a - rem(a, b)) // b


def rem(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    check_divisor("rem", a, b)
    # The processor traps on the least value % -1, and % 1 gives the same 0.
    return np.fmod(a, np.where(b == -1, b.dtype.type(1), b) if a.dtype.kind == "i" else b)


def power(a: Array, b: Array) -> Any:
    # NumPy takes a square root for an exponent of 0.5, which differs from C at -inf.
    return np.where((a == -np.inf) & (b == 0.5), -a, np.power(a, b))


def window(starts: Ints, sizes: Ints, steps: Ints) -> tuple[slice, ...]:
    return tuple(
        slice(start, start + size * step, step)
        for start, size, step in zip(starts, sizes, steps, strict=True)
    )


def slice_assign(x: Array, update: Array, starts: Ints, steps: Ints) -> Array:
    result = x.copy()
    result[window(starts, update.shape, steps)] = update
    return result


def accumulating(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Array, axes: Ints, keepdims: bool) -> Any:
        wide = widen(x)
        return reduce(wide, axis=axes, keepdims=keepdims, dtype=wide.dtype).astype(x.dtype)

    return kernel


def cumsum(x: Array, axis: int) -> Array:
    wide = widen(x)
    return np.cumsum(wide, axis, dtype=wide.dtype).astype(x.dtype, copy=False)


def argsort(x: Array, axis: int, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, axis, kind="stable").astype(np.int64)
    # Reversing before and after an ascending sort leaves equal elements in their first order.
    order = np.argsort(np.flip(x, axis), axis, kind="stable").astype(np.int64)
    return x.shape[axis] - 1 - np.flip(order, axis)


def check_indices(primitive: str, indices: Array, size: int) -> None:
    bad = indices[(indices < 0) | (indices >= size)]
    if bad.size:
        raise IndexError(f"{primitive}: index {bad[0]} is out of range for an axis of size {size}")


def gather(x: Array, indices: Array, axis: int) -> Array:
    check_indices("gather", indices, x.shape[axis])
    return np.take_along_axis(x, indices, axis)


COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def scatter(x: Array, indices: Array, updates: Array, axis: int, reduce: str) -> Array:
    check_indices("scatter", indices, x.shape[axis])
    if indices.size == 0:
        return x
    positions = np.take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis).ravel()
    result = widen(x).flatten()
    if reduce == "set":
        np.put(result, positions, updates.ravel())
    else:
        COMBINERS[reduce].at(result, positions, widen(updates).ravel())
    return result.reshape(x.shape).astype(x.dtype, copy=False)


KERNELS: dict[str, Callable[..., Any]] = {
    "full": lambda shape, value, dtype: np.full(shape, value, dtype),
    "arange": lambda size: np.arange(size, dtype=np.int64),
    "cast": lambda x, dtype: x.astype(dtype),
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": erf,
    "floor": np.floor,
    "round": np.rint,
    "bitwise_not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "div": div,
    "rem": rem,
    "pow": power,
    "atan2": np.arctan2,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "where": np.where,
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "expand": lambda x, shape: np.broadcast_to(x, shape),
    "flip": lambda x, axes: np.flip(x, axes),
    "slice": lambda x, starts, sizes, steps: x[window(starts, sizes, steps)],
    "slice_assign": slice_assign,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "sum": accumulating(np.sum),
    "prod": accumulating(np.prod),
    "max": lambda x, axes, keepdims: x.max(axes, keepdims=keepdims),
    "min": lambda x, axes, keepdims: x.min(axes, keepdims=keepdims),
    "argmax": lambda x, axis: x.argmax(axis).astype(np.int64),
    "argmin": lambda x, axis: x.argmin(axis).astype(np.int64),
    "cumsum": cumsum,
    "argsort": argsort,
    "gather": gather,
    "scatter": scatter,
    "matmul": lambda a, b: (widen(a) @ widen(b)).astype(a.dtype, copy=False),
}
