"""What each required primitive must return, written from the specification.

Floats are computed in float64 and integers in Python's own, which cannot overflow; `answer` then
rounds or wraps. Anything that indexes is a plain loop.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ._data import FLOATS, INTS, Array, Ints, Value, value
from ._reference_optional import OPTIONAL
from ._reference_quantized import QUANTIZED
from ._reference_sequential import SEQUENTIAL


def _each(function: Callable[..., Any]) -> Callable[..., Array]:
    def mapped(*operands: Array) -> Array:
        arrays = np.broadcast_arrays(*operands)
        items = [function(*group) for group in zip(*(array.flat for array in arrays), strict=True)]
        return np.array(items, dtype=arrays[0].dtype).reshape(arrays[0].shape)

    return mapped


def _toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _div(a: Array, b: Array) -> Any:
    return _each(_toward_zero)(a, b) if a.dtype == object else a / b


def _rem(a: Array, b: Array) -> Any:
    return a - _div(a, b) * b if a.dtype == object else np.fmod(a, b)


def _pow(a: float, b: float) -> float:
    try:
        return math.pow(a, b)
    except (ValueError, OverflowError):
        if a < 0 and b != math.floor(b):
            return math.nan
        return math.copysign(math.inf, a) if b % 2 == 1 else math.inf


def _greater(a: Any, b: Any) -> Any:
    return a if a != a or a >= b else b


def _lesser(a: Any, b: Any) -> Any:
    return a if a != a or a <= b else b


def _lanes(x: Array, axes: Ints) -> tuple[list[list[Any]], Ints]:
    """The elements along `axes` for each position of the other axes, and the shape of those."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    length = math.prod(x.shape[axis] for axis in axes)
    return x.transpose([*kept, *axes]).reshape(math.prod(shape), length).tolist(), shape


def _reduction(combine: Callable[[Any, Any], Any], *start: int) -> Callable[..., Array]:
    def reduce(x: Array, axes: Ints, keepdims: bool) -> Array:
        lanes, shape = _lanes(x, axes)
        items = [functools.reduce(combine, [*start, *lane]) for lane in lanes]
        result = np.array(items, x.dtype).reshape(shape)
        return np.expand_dims(result, axes) if keepdims else result

    return reduce


def _position(best: Callable[[list[Any]], Any]) -> Callable[..., Array]:
    def first(lane: list[Any]) -> int:
        nans = [position for position, item in enumerate(lane) if item != item]
        return nans[0] if nans else lane.index(best(lane))

    def find(x: Array, axis: int) -> Array:
        lanes, shape = _lanes(x, (axis,))
        return np.array([first(lane) for lane in lanes], np.int64).reshape(shape)

    return find


def _argsort(x: Array, axis: int, descending: bool) -> Array:
    def order(lane: list[Any]) -> list[int]:
        keys = [(1, 0) if item != item else (0, item) for item in lane]
        return sorted(range(len(lane)), key=keys.__getitem__, reverse=descending)

    lanes, shape = _lanes(x, (axis,))
    result = np.array([order(lane) for lane in lanes], np.int64).reshape(*shape, x.shape[axis])
    return np.moveaxis(result, -1, axis)


def _slice(x: Array, starts: Ints, sizes: Ints, steps: Ints) -> Array:
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        x = x.take(start + step * np.arange(size), axis)
    return x


def _slice_assign(x: Array, update: Array, starts: Ints, steps: Ints) -> Array:
    result = x.copy()
    for at in np.ndindex(update.shape):
        target = tuple(start + step * i for start, step, i in zip(starts, steps, at, strict=True))
        result[target] = update[at]
    return result


def _gather(x: Array, indices: Array, axis: int) -> Array:
    result = np.empty(indices.shape, x.dtype)
    for at in np.ndindex(indices.shape):
        result[at] = x[(*at[:axis], indices[at], *at[axis + 1 :])]
    return result


_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda old, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": _greater,
    "min": _lesser,
}


def _scatter(x: Array, indices: Array, updates: Array, axis: int, reduce: str) -> Array:
    result = x.copy()
    for at in np.ndindex(indices.shape):
        target = (*at[:axis], indices[at], *at[axis + 1 :])
        result[target] = _COMBINERS[reduce](result[target], updates[at])
    return result


def _matmul(a: Array, b: Array) -> Any:
    return (a[..., None] * b[..., None, :, :]).sum(-2) if a.dtype == object else a @ b


def _shift(primitive: str, bits: int) -> Callable[..., Array]:
    shift = operator.lshift if primitive == "shift_left" else operator.rshift
    return _each(lambda a, count: shift(a, count if 0 <= count < bits else bits))


REQUIRED: dict[str, Callable[..., Any]] = {
    "full": lambda shape, value, dtype: np.full(shape, value, object),
    "arange": lambda size: np.array(range(size)),
    "cast": lambda x, dtype: x != 0 if dtype == "bool" else x,
    "neg": operator.neg,
    "abs": abs,
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh")},
    "erf": _each(math.erf),
    "floor": np.floor,
    "round": _each(lambda x: round(x) if math.isfinite(x) else x),
    "bitwise_not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": _each(_greater),
    "minimum": _each(_lesser),
    "div": _div,
    "rem": _rem,
    "pow": _each(_pow),
    "atan2": _each(math.atan2),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "where": np.where,
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "expand": lambda x, shape: np.broadcast_to(x, shape),
    "flip": lambda x, axes: np.flip(x, axes),
    "slice": _slice,
    "slice_assign": _slice_assign,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "sum": _reduction(operator.add, 0),
    "prod": _reduction(operator.mul, 1),
    "max": _reduction(_greater),
    "min": _reduction(_lesser),
    "argmax": _position(max),
    "argmin": _position(min),
    "cumsum": lambda x, axis: np.cumsum(x, axis),
    "argsort": _argsort,
    "gather": _gather,
    "scatter": _scatter,
    "matmul": _matmul,
}

_RESULT_DTYPES = {
    **dict.fromkeys(("eq", "lt", "le"), "bool"),
    **dict.fromkeys(("arange", "argmax", "argmin", "argsort"), "int64"),
    **dict.fromkeys(("matmul_integer", "conv_integer"), "int32"),
    **dict.fromkeys(("top_k", "suppress_boxes"), "int64"),
    "random_uniform": "float32",
}


def _widen(operand: Value) -> Array:
    if operand.dtype in FLOATS:
        return operand.array.astype(np.float64)
    return operand.array.astype(object) if operand.dtype in INTS else operand.array


def answer(primitive: str, operands: Sequence[Value], settings: Mapping[str, Any]) -> list[Value]:
    """The results that the specification asks for."""
    if primitive in ("shift_left", "shift_right"):
        function = _shift(primitive, np.iinfo(operands[0].dtype).bits)
    else:
        function = REQUIRED.get(primitive) or (OPTIONAL | QUANTIZED | SEQUENTIAL)[primitive]
    # float64 holds every code, and every sum of their products, exactly.
    arrays = [x.array.astype(float) if primitive in QUANTIZED else _widen(x) for x in operands]
    with np.errstate(all="ignore"):
        results = function(*arrays, **settings)
    dtype = settings.get("dtype") or _RESULT_DTYPES.get(primitive)
    dtype = (
        dtype or operands[primitive in ("where", "dequantize", "dequantize_blocks", "lookup")].dtype
    )
    if not isinstance(results, tuple):
        return [value(results, dtype)]
    dtypes = [dtype] * 3 + [operands[-1].dtype] if primitive == "adam_update" else [dtype] * 6
    dtypes = ["uint8", dtype, "uint8"] if primitive == "quantize_dynamic" else dtypes
    return [value(result, name) for result, name in zip(results, dtypes, strict=False)]
