"""Moving, indexing, reducing and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, cast

from .. import _values as values
from .._dtypes import packing_of
from .._kernels import order
from .._kernels.reduce import first_extreme, reduce
from .._planner import Planner
from .._values import Affine, Load, Shape, Term, Value

_OPERATIONS = {"set": None, "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def flip(planner: Planner, x: Value, axes: Shape) -> Value:
    starts = [(size - 1) * (axis in axes) for axis, size in enumerate(x.shape)]
    return values.select(x, starts, x.shape, [-1 if a in axes else 1 for a in range(len(starts))])


def _slice_assign(planner: Planner, x: Value, update: Value, starts: Shape, steps: Shape) -> Value:
    if update.shape == x.shape:
        return update
    if isinstance(x, Term) and x.words and not any(x.words) and set(steps) == {1}:
        # The gradient of a slice. As padding it stays lazy, and several are added in one kernel.
        after = tuple(
            n - start - size for n, start, size in zip(x.shape, starts, update.shape, strict=True)
        )
        return _pad(planner, update, starts, after, 0)
    result = planner.target(x, values.memory_order(x))
    planner.store((result, x))
    planner.store((values.select(result, starts, update.shape, steps), update))
    return result


def concat(planner: Planner, *parts: Value, axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = values.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    layout = values.memory_order(max(parts, key=lambda part: part.shape[axis]))
    result, start = planner.target(values.constant(0, parts[0].dtype, shape), layout), 0
    for part in parts:
        planner.store((values.narrow(result, axis, start, part.shape[axis]), part))
        start += part.shape[axis]
    return result


def _reduce(operation: str, planner: Planner, x: Value, axes: Shape, keepdims: bool) -> Value:
    # Results that repeat along a broadcast axis are computed once.
    distinct = values.unbroadcast(x).shape
    sizes = tuple((x.shape if axis in axes else distinct)[axis] for axis in range(len(distinct)))
    part = x if sizes == x.shape else values.select(x, [0] * len(sizes), sizes, [1] * len(sizes))
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    result = values.expand(reduce(planner, operation, part, axes), shape)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return values.reshape(result, kept) if keepdims else result


def axis_last(x: Value, axis: int) -> tuple[Value, Shape]:
    """The value with `axis` last and the rest in memory order, and the permutation that was."""
    turn = (*(other for other in values.memory_order(x) if other != axis), axis)
    return values.permute(x, turn), turn


def _position(operation: str, planner: Planner, x: Value, axis: int) -> Value:
    by_rows = values.memory_order(x)[-1] == axis
    laid, turn = axis_last(x, axis)
    positions = first_extreme(planner, operation, laid, 1, by_rows)
    return planner.cast(values.permute(positions, values.inverse(turn[:-1])), "int64")


def _cumsum(planner: Planner, x: Value, axis: int) -> Value:
    laid, turn = axis_last(planner.widen(x), axis)
    return planner.cast(
        values.permute(order.running_sum(planner, laid), values.inverse(turn)), x.dtype
    )


def _argsort(planner: Planner, x: Value, axis: int, descending: bool) -> Value:
    laid, turn = axis_last(x, axis)
    positions = planner.below(order.sorting_order(planner, laid, descending), x.shape[axis])
    return planner.cast(values.permute(positions, values.inverse(turn)), "int64")


def _top_k(planner: Planner, x: Value, k: int, axis: int, descending: bool) -> Value:
    """One sort. The decomposition does less work, but in three times the launches."""
    return values.narrow(_argsort(planner, x, axis, descending), axis, 0, k)


def _checked(planner: Planner, indices: Value, size: int) -> Load:
    """The indices as uint32. One that is out of range is reported, and becomes zero."""
    if (indices, size) in planner.checked_indices:
        return planner.checked_indices[indices, size]
    planner.check_count(size)
    if planner.limit_of(indices) <= size:
        return planner.plain(planner.cast(indices, "uint32"))
    site = planner.fault(
        IndexError, "index {value} is out of range for an axis of size {limit}", size
    )
    code = "select({0}.x, 0u, report(({0}.y != 0u) | ({0}.x >= {1}), {2}, {0}))"
    term = planner.term(code, "uint32", indices, values.constant(size, "uint32"), site)
    return planner.checked_indices.setdefault((indices, size), planner.checked(term))


def look_up(planner: Planner, x: Value, indices: Value, axis: int, shape: Shape) -> Value:
    """`indices` broadcasts to `shape`, which is that of `x` with `axis` replaced by any axes."""
    if 0 in x.shape:
        return values.constant(0, x.dtype, shape)
    table = planner.plain(x)
    offset, strides = table.address
    rest = values.replaced(strides, axis, *[0] * (len(shape) - len(strides) + 1))
    base = Load(shape, "uint32", None, Affine(offset, rest))
    stride = values.constant(strides[axis] % 2**32, "uint32", shape)
    operands = [base, values.expand(indices, shape), stride]
    read = packing_of(x.dtype, table.slot.packing if table.slot else "").one
    return Term(
        shape, x.dtype, read.replace("{address}", "({0} + {1} * {2})"), operands, table.slot
    )


def _gather(planner: Planner, x: Value, indices: Value, axis: int) -> Value:
    return look_up(planner, x, _checked(planner, indices, x.shape[axis]), axis, indices.shape)


def _take(planner: Planner, x: Value, indices: Value, axis: int) -> Value:
    shape = values.replaced(x.shape, axis, *indices.shape)
    checked = _checked(planner, indices, x.shape[axis])
    if 0 in shape:
        return values.constant(0, x.dtype, shape)
    placed = values.reshape(checked, (*indices.shape, *[1] * (len(x.shape) - axis - 1)))
    return look_up(planner, x, placed, axis, shape)


def _may_overwrite(planner: Planner, x: Value) -> bool:
    """Threads cannot write parts of a word apart, nor elements that repeat."""
    is_dense = x in planner.spent and values.is_row_major(values.permute(x, values.memory_order(x)))
    return is_dense and x.dtype not in ("int8", "uint8")


def _scatter(
    planner: Planner, x: Value, indices: Value, updates: Value, axis: int, reduce: str
) -> Value:
    checked = _checked(planner, indices, x.shape[axis])
    if 0 in x.shape or 0 in updates.shape:
        return x
    operation = _OPERATIONS[reduce]
    if updates.shape[axis] == 1 and not operation and _may_overwrite(planner, x):
        return order.overwrite(planner, cast(Load, x), checked, updates, axis)
    if updates.shape[axis] == 1:
        # As in the gradient of a loss, which then needs no array of mostly zeros.
        positions = values.counting((x.shape[axis], *[1] * (len(x.shape) - axis - 1)))
        updates = planner.plain(updates)
        changed = planner.apply(operation, x, updates) if operation else updates
        return planner.apply("where", planner.apply("eq", checked, positions), changed, x)
    result = order.scatter(
        planner, planner.widen(x), checked, planner.widen(updates), axis, operation
    )
    return planner.cast(result, x.dtype)


def _index_add(planner: Planner, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    size, count, after = x.shape[axis], indices.shape[0], [1] * (len(x.shape) - axis - 1)
    if 0 in x.shape or size > 4:
        placed = planner.reshape(indices, (*[1] * axis, count, *after))
        return _scatter(planner, x, placed, updates, axis, "add")
    # With so few targets each has a long list of updates, which a reduction sums in parallel.
    chosen = values.reshape(_checked(planner, indices, size), (count, *after))
    matches = planner.apply("eq", chosen, values.counting((size, 1, *after)))
    spread = planner.reshape(planner.widen(updates), values.replaced(x.shape, axis, 1, count))
    terms = planner.apply("where", matches, spread, values.constant(0, spread.dtype))
    total = planner.apply("add", planner.widen(x), reduce(planner, "add", terms, [axis + 1]))
    return planner.cast(total, x.dtype)


def _pad(planner: Planner, x: Value, before: Shape, after: Shape, value: float) -> Value:
    if math.prod(x.shape) == 0:
        shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
        return values.constant(value, x.dtype, shape)
    return values.pad(planner.plain(x), before, after, value)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "reshape": lambda planner, x, shape: planner.reshape(x, tuple(shape)),
    "permute": lambda planner, x, axes: values.permute(x, axes),
    "expand": lambda planner, x, shape: planner.expand(x, tuple(shape)),
    "flip": flip,
    "slice": lambda planner, x, starts, sizes, steps: values.select(x, starts, tuple(sizes), steps),
    "slice_assign": _slice_assign,
    "concat": concat,
    "pad": _pad,
    "sum": functools.partial(_reduce, "add"),
    "prod": functools.partial(_reduce, "mul"),
    "max": functools.partial(_reduce, "maximum"),
    "min": functools.partial(_reduce, "minimum"),
    "argmax": functools.partial(_position, "maximum"),
    "argmin": functools.partial(_position, "minimum"),
    "cumsum": _cumsum,
    "argsort": _argsort,
    "top_k": _top_k,
    "gather": _gather,
    "take": _take,
    "scatter": _scatter,
    "index_add": _index_add,
}
