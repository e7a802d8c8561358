"""Moving, indexing, reducing and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from .. import _values as values
from .._kernels import order
from .._kernels.reduce import first_extreme, reduce
from .._planner import Planner
from .._values import Affine, Load, Shape, Term, Value

_OPERATIONS = {"set": None, "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def _flip(plan: Planner, x: Value, axes: Shape) -> Value:
    starts = [(size - 1) * (axis in axes) for axis, size in enumerate(x.shape)]
    return values.select(x, starts, x.shape, [-1 if a in axes else 1 for a in range(len(starts))])


def _slice_assign(plan: Planner, x: Value, update: Value, starts: Shape, steps: Shape) -> Value:
    if update.shape == x.shape:
        return update
    result = plan.target(x, values.memory_order(x))
    plan.store((result, x))
    plan.store((values.select(result, starts, update.shape, steps), update))
    return result


def _concat(plan: Planner, *parts: Value, axis: int) -> Value:
    shape = values.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    layout = values.memory_order(max(parts, key=lambda part: part.shape[axis]))
    result, start = plan.target(values.constant(0, parts[0].dtype, shape), layout), 0
    for part in parts:
        plan.store((values.narrow(result, axis, start, part.shape[axis]), part))
        start += part.shape[axis]
    return result


def _reduce(operation: str, plan: Planner, x: Value, axes: Shape, keepdims: bool) -> Value:
    result = reduce(plan, operation, x, axes)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return values.reshape(result, kept) if keepdims else result


def axis_last(x: Value, axis: int) -> tuple[Value, Shape]:
    """The value with `axis` last and the rest in memory order, and the permutation that was."""
    turn = (*(other for other in values.memory_order(x) if other != axis), axis)
    return values.permute(x, turn), turn


def _position(operation: str, plan: Planner, x: Value, axis: int) -> Value:
    by_rows = values.memory_order(x)[-1] == axis
    laid, turn = axis_last(x, axis)
    positions = first_extreme(plan, operation, laid, 1, by_rows)
    return plan.cast(values.permute(positions, values.inverse(turn[:-1])), "int64")


def _cumsum(plan: Planner, x: Value, axis: int) -> Value:
    laid, turn = axis_last(plan.widen(x), axis)
    return plan.cast(values.permute(order.running_sum(plan, laid), values.inverse(turn)), x.dtype)


def _argsort(plan: Planner, x: Value, axis: int, descending: bool) -> Value:
    laid, turn = axis_last(x, axis)
    positions = order.sorting_order(plan, laid, descending)
    return plan.cast(values.permute(positions, values.inverse(turn)), "int64")


def _checked(plan: Planner, indices: Value, size: int) -> Load:
    """The indices as uint32. One that is out of range is reported, and becomes zero."""
    plan.check_count(size)
    site = plan.fault(IndexError, f"index {{value}} is out of range for an axis of size {size}")
    code = "select({0}.x, 0u, report(({0}.y != 0u) | ({0}.x >= {1}), {2}, {0}))"
    return plan.checked(plan.term(code, "uint32", indices, values.constant(size, "uint32"), site))


def _look_up(plan: Planner, x: Value, indices: Value, axis: int, shape: Shape) -> Value:
    """`indices` broadcasts to `shape`, which is that of `x` with `axis` replaced by any axes."""
    if 0 in x.shape:
        return values.constant(0, x.dtype, shape)
    table = plan.plain(x)
    offset, strides = table.address
    rest = values.replaced(strides, axis, *[0] * (len(shape) - len(strides) + 1))
    base = Load(shape, "uint32", None, Affine(offset, rest))
    stride = values.constant(strides[axis] % 2**32, "uint32", shape)
    operands = [base, values.expand(indices, shape), stride]
    return Term(shape, x.dtype, "{memory}[{0} + {1} * {2}]", operands, table.slot)


def _gather(plan: Planner, x: Value, indices: Value, axis: int) -> Value:
    return _look_up(plan, x, _checked(plan, indices, x.shape[axis]), axis, indices.shape)


def _take(plan: Planner, x: Value, indices: Value, axis: int) -> Value:
    shape = values.replaced(x.shape, axis, *indices.shape)
    checked = _checked(plan, indices, x.shape[axis])
    if 0 in shape:
        return values.constant(0, x.dtype, shape)
    placed = values.reshape(checked, (*indices.shape, *[1] * (len(x.shape) - axis - 1)))
    return _look_up(plan, x, placed, axis, shape)


def _scatter(
    plan: Planner, x: Value, indices: Value, updates: Value, axis: int, reduce: str
) -> Value:
    checked = _checked(plan, indices, x.shape[axis])
    if 0 in x.shape or 0 in updates.shape:
        return x
    operation = _OPERATIONS[reduce]
    result = order.scatter(plan, plan.widen(x), checked, plan.widen(updates), axis, operation)
    return plan.cast(result, x.dtype)


def _index_add(plan: Planner, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    size, count, after = x.shape[axis], indices.shape[0], [1] * (len(x.shape) - axis - 1)
    if 0 in x.shape or size > 4:
        placed = plan.reshape(indices, (*[1] * axis, count, *after))
        return _scatter(plan, x, placed, updates, axis, "add")
    # With so few targets each has a long list of updates, which a reduction sums in parallel.
    chosen = values.reshape(_checked(plan, indices, size), (count, *after))
    matches = plan.apply("eq", chosen, values.counting((size, 1, *after)))
    spread = plan.reshape(plan.widen(updates), values.replaced(x.shape, axis, 1, count))
    terms = plan.apply("where", matches, spread, values.constant(0, spread.dtype))
    total = plan.apply("add", plan.widen(x), reduce(plan, "add", terms, [axis + 1]))
    return plan.cast(total, x.dtype)


def _pad(plan: Planner, x: Value, before: Shape, after: Shape, value: float) -> Value:
    if math.prod(x.shape) == 0:
        shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
        return values.constant(value, x.dtype, shape)
    return values.pad(plan.plain(x), before, after, value)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "reshape": lambda plan, x, shape: plan.reshape(x, tuple(shape)),
    "permute": lambda plan, x, axes: values.permute(x, axes),
    "expand": lambda plan, x, shape: plan.expand(x, tuple(shape)),
    "flip": _flip,
    "slice": lambda plan, x, starts, sizes, steps: values.select(x, starts, tuple(sizes), steps),
    "slice_assign": _slice_assign,
    "concat": _concat,
    "pad": _pad,
    "sum": functools.partial(_reduce, "add"),
    "prod": functools.partial(_reduce, "mul"),
    "max": functools.partial(_reduce, "maximum"),
    "min": functools.partial(_reduce, "minimum"),
    "argmax": functools.partial(_position, "maximum"),
    "argmin": functools.partial(_position, "minimum"),
    "cumsum": _cumsum,
    "argsort": _argsort,
    "gather": _gather,
    "take": _take,
    "scatter": _scatter,
    "index_add": _index_add,
}
