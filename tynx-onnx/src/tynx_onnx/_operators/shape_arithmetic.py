"""Operators on the host, for the small integer arrays that exporters compute shapes with.

Working on ints and `Dim`s keeps a reshape's target an expression of the input sizes, so that one
trace serves them all. A rule is tried when every input is on the host, and returns NotImplemented
to leave a case, or the reporting of an error, to the operator's lowering.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tynx.extend.graph import is_tracing
from tynx.extend.sizes import is_dynamic, size_max, size_min
from tynx_onnx._ir.dtypes import INTEGERS, dtype_name
from tynx_onnx._ir.limits import MAX_SHAPE_ELEMENTS
from tynx_onnx._ir.values import Known, Value, describe, known_sizes
from tynx_onnx._operators._binding.registry import Lowering, lowers

_EXACT_UP_TO = {"float32": 2**24, "float64": 2**53, "int32": 2**31 - 1, "int64": 2**63 - 1}

RULES: dict[str, Lowering] = {}


def _rule(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES[op_type] = Lowering(function, op_type)
        return function

    return register


def _shape_of(value: Value) -> tuple[int, ...]:
    if value is None or isinstance(value, list):
        raise TypeError(f"expected a tensor, got {describe(value)}")
    return value.shape


@lowers("Shape", gradient=False)
def shape(data: Value, *, start: int = 0, end: int | None = None) -> Known:
    return known_sizes(list(_shape_of(data)[start:end]))


@lowers("Size", gradient=False)
def size(data: Value) -> Known:
    return known_sizes(math.prod(_shape_of(data)))


@lowers("Identity")
def identity(data: Value) -> Value:
    return data


def _like(array: Any, source: Known) -> Known:
    if source.is_dynamic or (source.dtype in INTEGERS and array.dtype.hasobject):
        return known_sizes(array, source.dtype)
    return Known(np.asarray(array, source.array.dtype), source.dtype)


def _is_small(sizes: Any) -> bool:
    return (
        not is_dynamic(sizes)
        and all(n >= 0 for n in sizes)
        and math.prod(sizes) <= MAX_SHAPE_ELEMENTS
    )


@_rule("Gather")
def _gather(data: Known, indices: Known, *, axis: int = 0) -> Any:
    if indices.is_dynamic or indices.dtype not in INTEGERS or not data.shape:
        return NotImplemented
    return _like(data.array.take(indices.array, axis), data)


@_rule("Concat")
def _concat(first: Known, *rest: Known, axis: int) -> Any:
    if any(part.dtype != first.dtype for part in rest):
        return NotImplemented
    joined = np.concatenate([first.array, *(part.array for part in rest)], axis)
    return Known(joined, first.dtype)


@_rule("Slice")
def _slice(
    data: Known,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Any:
    if is_dynamic([starts, ends]):
        return NotImplemented
    index = [slice(None)] * data.array.ndim
    every = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in every:
        # Python would stop short of element 0 here, where ONNX clamps the start to it.
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return _like(data.array[tuple(index)], data)


@_rule("Unsqueeze")
def _unsqueeze(data: Known, axes: list[int]) -> Any:
    return Known(np.expand_dims(data.array, tuple(axes)), data.dtype)


@_rule("Squeeze")
def _squeeze(data: Known, axes: list[int] | None = None) -> Any:
    if axes == []:
        return NotImplemented
    return Known(data.array.squeeze(None if axes is None else tuple(axes)), data.dtype)


@_rule("Reshape")
def _reshape(data: Known, shape: list[int], *, allowzero: int = 0) -> Any:
    if is_dynamic(shape) or 0 in shape or min(shape, default=0) < -1:
        return NotImplemented
    return Known(data.array.reshape(shape), data.dtype)


@_rule("Transpose")
def _transpose(data: Known, *, perm: list[int] | None = None) -> Any:
    return Known(data.array.transpose(perm), data.dtype)


@_rule("Split")
def _split(data: Known, split: list[int], *, axis: int = 0) -> Any:
    if not _is_small(split) or sum(split) != data.shape[axis]:
        return NotImplemented
    return tuple(_like(part, data) for part in np.split(data.array, np.cumsum(split)[:-1], axis))


@_rule("Expand")
def _expand(data: Known, shape: list[int]) -> Any:
    if not _is_small(shape):
        return NotImplemented
    target = np.broadcast_shapes(data.shape, tuple(shape))
    return Known(np.broadcast_to(data.array, target), data.dtype)


@_rule("ConstantOfShape")
def _constant_of_shape(shape: list[int], *, value: Any) -> Any:
    if not _is_small(shape) or value.dtype.kind not in "iub":
        return NotImplemented
    return Known(np.full(shape, value.reshape(()), value.dtype))


@_rule("Range")
def _range(start: Known, limit: Known, delta: Known) -> Any:
    bounds = (start, limit, delta)
    if any(bound.is_dynamic or bound.dtype not in INTEGERS for bound in bounds):
        return NotImplemented
    numbers = range(*(bound.array.item() for bound in bounds))
    return known_sizes(list(numbers), start.dtype) if _is_small([len(numbers)]) else NotImplemented


@_rule("Cast")
def _cast(data: Known, *, to: int, saturate: int = 1) -> Any:
    target = dtype_name(to)
    if target == data.dtype:
        return data
    if data.is_dynamic:
        # A size stays an expression even as a float, so that a Range up to it does too.
        limit = _EXACT_UP_TO.get(target, 0)
        is_exact = all(
            isinstance(size, int) and -limit <= size <= limit for size in data.array.flat
        )
        return Known(data.array, target) if limit and is_exact else NotImplemented
    is_size = (
        target in _EXACT_UP_TO and _may_be_sizes([data]) and are_whole(data.array.flat, target)
    )
    if is_size or {data.dtype, target} <= INTEGERS | {"bool"}:
        return Known(data.array.astype(target))
    return NotImplemented


@_rule("Where")
def _where(condition: Known, x: Known, y: Known) -> Any:
    if condition.dtype != "bool" or x.dtype != y.dtype or x.dtype not in INTEGERS:
        return NotImplemented
    return _like(np.where(condition.array, x.array, y.array), x)


def _divide(left: int, right: int) -> int:
    """Division toward zero."""
    return left // right if (left >= 0) == (right >= 0) else -(-left // right)


def are_whole(numbers: Any, dtype: str) -> bool:
    """Whether floats are whole, and small enough for their type to hold every such number."""
    limit = _EXACT_UP_TO.get(dtype, -1)
    return all(-limit <= n <= limit and (is_dynamic(n) or n == int(n)) for n in numbers)


def _may_be_sizes(numbers: Sequence[Known]) -> bool:
    """In a trace, a fixed size may yet meet one that varies. Integers have no negative zero."""
    if any(each.is_dynamic for each in numbers):
        return True
    return is_tracing() and all(
        each.dtype in _EXACT_UP_TO and not np.signbit(each.array).any() for each in numbers
    )


def _exactly(
    function: Callable[..., Any], *given: Known, dtype: str | None = None, floats: bool = True
) -> Any:
    """Apply a function of integers. Overflow raises, and so goes to the lowering.

    With `floats` it also serves sizes that were cast to floats, as some exporters count in them.
    """
    own, is_float = given[0].dtype, given[0].dtype not in INTEGERS
    if any(operand.dtype != own for operand in given):
        return NotImplemented
    if is_float and not (floats and _may_be_sizes(given)):
        return NotImplemented
    operands = np.broadcast_arrays(*(operand.array for operand in given))
    columns = [operand.reshape(-1).tolist() for operand in operands]
    if is_float:
        if not all(are_whole(column, own) for column in columns):
            return NotImplemented
        columns = [[n if is_dynamic(n) else int(n) for n in column] for column in columns]
    results = np.array(list(map(function, *columns)), dtype or object)
    if is_float and not dtype and not are_whole(results, own):
        return NotImplemented
    results = results.reshape(operands[0].shape)
    return Known(results) if dtype else known_sizes(results, own)


def _elementwise(op_type: str, function: Callable[..., Any], **options: Any) -> None:
    def rule(first: Known, *rest: Known) -> Any:
        return _exactly(function, first, *rest, **options)

    _rule(op_type)(rule)


def _reduction(op_type: str, combine: Callable[[int, int], int], *, floats: bool) -> None:
    def rule(data: Known, axes: list[int] | None = None, *, keepdims: int = 1) -> Any:
        if data.array.ndim != 1 or not data.array.size or axes not in (None, [0], [-1]):
            return NotImplemented
        shape = (1,) if keepdims else ()
        parts = [Known(part.reshape(shape), data.dtype) for part in data.array[:, None]]
        return _exactly(lambda *sizes: reduce(combine, sizes), *parts, floats=floats)

    _rule(op_type)(rule)


@_rule("Mod")
def _mod(a: Known, b: Known, *, fmod: int = 0) -> Any:
    rest = (lambda a, b: a - _divide(a, b) * b) if fmod else operator.mod
    return _exactly(rest, a, b, floats=False)


@_rule("Clip")
def _clip(data: Known, min: Known | None = None, max: Known | None = None) -> Any:
    for bound, pick in (min, size_max), (max, size_min):
        if bound is not None and data is not NotImplemented:
            is_scalar = type(bound) is Known and not bound.shape  # Or else an old attribute.
            data = _exactly(pick, data, bound) if is_scalar else NotImplemented
    return data


def _as_ratio(number: Any) -> tuple[int, int]:
    return (number, 1) if is_dynamic(number) else float(number).as_integer_ratio()


def rounded_fraction(left: Value, op_type: str, right: Value, how: str, to: str) -> Known | None:
    """The Floor, the Ceil or the Cast `to` integers of a Mul or a Div of sizes as floats.

    While the numerator is exact in the floats' type, their own rounding crosses no whole number.
    """
    if type(left) is not Known or type(right) is not Known or left.dtype != right.dtype:
        return None
    limit = min(_EXACT_UP_TO.get(dtype, 0) for dtype in (left.dtype, to or left.dtype))
    if left.dtype in INTEGERS or not limit or not _may_be_sizes([left, right]):
        return None
    pairs, results = np.broadcast(left.array, right.array), []
    for pair in pairs:
        if not all(is_dynamic(number) or math.isfinite(number) for number in pair):
            return None
        (a, b), (c, d) = map(_as_ratio, pair)
        top, bottom = (a * c, b * d) if op_type == "Mul" else (a * d, b * c)
        if not (0 <= top < limit and 0 < bottom < limit):
            return None
        results.append((top + bottom - 1 if how == "Ceil" else top) // bottom)
    return known_sizes(np.array(results, object).reshape(pairs.shape), to or left.dtype)


def _logical(op_type: str, function: Callable[..., Any]) -> None:
    def rule(*operands: Known) -> Any:
        if any(operand.dtype != "bool" for operand in operands):
            return NotImplemented
        return Known(np.asarray(function(*(operand.array for operand in operands))))

    _rule(op_type)(rule)


_elementwise("Add", operator.add)
_elementwise("Sub", operator.sub)
_elementwise("Mul", operator.mul)
_elementwise("Div", _divide, floats=False)
_elementwise("Neg", operator.neg, floats=False)
_elementwise("Abs", abs)
_elementwise("Floor", operator.pos)
_elementwise("Ceil", operator.pos)
_elementwise("Min", lambda *sizes: reduce(size_min, sizes))
_elementwise("Max", lambda *sizes: reduce(size_max, sizes))
_elementwise("Equal", operator.eq, dtype="bool")
_elementwise("Less", operator.lt, dtype="bool")
_elementwise("LessOrEqual", operator.le, dtype="bool")
_elementwise("Greater", operator.gt, dtype="bool")
_elementwise("GreaterOrEqual", operator.ge, dtype="bool")
_reduction("ReduceProd", operator.mul, floats=False)
_reduction("ReduceSum", operator.add, floats=False)
_reduction("ReduceMin", size_min, floats=True)
_reduction("ReduceMax", size_max, floats=True)
_logical("Not", operator.invert)
_logical("And", operator.and_)
_logical("Or", operator.or_)
_logical("Xor", operator.xor)
