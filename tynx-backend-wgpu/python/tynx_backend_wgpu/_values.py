"""Lazy values: strided loads from memory, and pointwise terms over them.

Moving data only rewrites the addresses of a value's loads. Nothing runs until a kernel reads the
value or the planner stores it, which is how views and elementwise operations come to be fused.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ._dtypes import packing_of, words_of

Shape: TypeAlias = tuple[int, ...]


class Slot:
    """The memory of one array in a plan: `count` elements, perhaps packed."""

    __slots__ = ("bytes", "count", "packing")

    def __init__(self, count: int, dtype: str, packing: str = "") -> None:
        self.count, self.packing = count, packing
        self.bytes = count * packing_of(dtype, packing).itemsize


class Affine(NamedTuple):
    """A number for each position of a shape: the offset, plus each index times its stride."""

    offset: int
    strides: Shape

    def bounds(self, shape: Shape) -> tuple[int, int]:
        spans = [(size - 1) * stride for size, stride in zip(shape, self.strides, strict=True)]
        low = sum(span for span in spans if span < 0)
        return self.offset + low, self.offset + sum(spans) - low


class Load(NamedTuple):
    """Elements of a slot. With no slot, the uint32 addresses themselves."""

    shape: Shape
    dtype: str
    slot: Slot | None
    address: Affine
    guards: tuple[tuple[Affine, int], ...] = ()
    """Padding: the element is `fill` unless each of these lies from zero to below its limit."""
    fill: tuple[int, ...] = ()


class Term:
    """A WGSL template over values of one shape. It may index `slot`, which it calls {memory}."""

    __slots__ = ("args", "code", "cost", "dtype", "loads", "shape", "slot", "tables", "words")

    def __init__(
        self,
        shape: Shape,
        dtype: str,
        code: str,
        args: Sequence[Value] = (),
        slot: Slot | None = None,
        words: tuple[int, ...] = (),
    ) -> None:
        self.shape, self.dtype, self.code, self.args, self.slot = shape, dtype, code, args, slot
        self.words = words
        """A constant's bits."""
        self.cost: int = bool(args) + sum(map(cost_of, args))
        self.loads: dict[Load, None] = dict.fromkeys(load for a in args for load in loads_of(a))
        self.tables: set[Slot] = {slot} if slot else set()
        """The slots that it indexes at computed addresses."""
        for arg in args:
            if isinstance(arg, Term):
                self.tables |= arg.tables


Value: TypeAlias = Load | Term


def cost_of(value: Value) -> int:
    return value.cost if isinstance(value, Term) else 0


def loads_of(value: Value) -> Iterable[Load]:
    return value.loads if isinstance(value, Term) else (value,) if value.slot else ()


def slots_of(values: Iterable[Value]) -> Counter[Slot]:
    """How many different ways these values read each slot."""
    loads: set[Load] = set()
    tables: set[Slot] = set()
    for value in values:
        loads.update(loads_of(value))
        tables.update(value.tables if isinstance(value, Term) else ())
    return Counter([*(load.slot for load in loads if load.slot), *tables])


def bindings_of(values: Iterable[Value]) -> int:
    """The most bindings that reading these takes: a slot may be bound as scalars and as vectors.

    One of float16 may also be bound as words.
    """
    reads = slots_of(values).items()
    return sum(min(count, 2 + (slot.packing == "float16")) for slot, count in reads)


def dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def dense(shape: Shape, dtype: str, slot: Slot | None) -> Load:
    return Load(shape, dtype, slot, Affine(0, dense_strides(shape)))


def fresh(shape: Shape, dtype: str, packing: str = "") -> Load:
    """New memory, in row-major order."""
    return dense(shape, dtype, Slot(math.prod(shape), dtype, packing))


def counting(shape: Shape) -> Load:
    """0, 1, 2 … in row-major order."""
    return dense(shape, "uint32", None)


def constant(number: float, dtype: str, shape: Shape = ()) -> Term:
    return Term(shape, dtype, "", words=words_of(number, dtype))


def runs(sizes: Iterable[int], strides: Iterable[int]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbouring axes merged wherever that addresses the same."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def is_plain(value: Value) -> bool:
    """Whether a value is just a strided view of memory."""
    return isinstance(value, Load) and value.slot is not None and not value.guards


def is_half(value: Value) -> bool:
    """Whether a value is read straight from float16 memory, with no padding but zeros."""
    if not isinstance(value, Load) or value.slot is None:
        return False
    return value.slot.packing == "float16" and not (value.guards and any(value.fill))


def is_row_major(value: Value) -> bool:
    if not isinstance(value, Load) or not is_plain(value):
        return False
    return [stride for _, stride in runs(value.shape, value.address.strides)] in ([], [1])


def memory_order(value: Value) -> Shape:
    """The axes from outermost to innermost, as the first load that is not broadcast lays them."""
    axes = range(len(value.shape))
    for load in loads_of(value):
        strides = load.address.strides
        if all(stride or size == 1 for size, stride in zip(load.shape, strides, strict=True)):
            moving = iter(
                sorted((a for a in axes if load.shape[a] > 1), key=lambda a: -abs(strides[a]))
            )
            return tuple(next(moving) if load.shape[axis] > 1 else axis for axis in axes)
    return tuple(axes)


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def rewrite(value: Value, shape: Shape, replace: Callable[[Load], Value]) -> Value:
    """The same term over other loads."""
    done: dict[int, Value] = {}

    def visit(part: Value) -> Value:
        if isinstance(part, Load):
            return replace(part)
        if id(part) not in done:
            args = [visit(arg) for arg in part.args]
            done[id(part)] = Term(shape, part.dtype, part.code, args, part.slot, part.words)
        return done[id(part)]

    return visit(value)


def unbroadcast(value: Value) -> Value:
    """The value with each axis that it does not vary along cut to one element."""
    varies = [False] * len(value.shape)

    def note(load: Load) -> Load:
        for affine in (load.address, *(guard for guard, _ in load.guards)):
            varies[:] = [old or bool(new) for old, new in zip(varies, affine.strides, strict=True)]
        return load

    rewrite(value, value.shape, note)
    shape = tuple(
        size if kept else min(size, 1) for size, kept in zip(value.shape, varies, strict=True)
    )
    return (
        value if shape == value.shape else select(value, [0] * len(shape), shape, [1] * len(shape))
    )


def _move(value: Value, shape: Shape, change: Callable[[Affine], Affine]) -> Value:
    def moved(load: Load) -> Load:
        guards = tuple((change(guard), limit) for guard, limit in load.guards)
        return Load(shape, load.dtype, load.slot, change(load.address), guards, load.fill)

    return rewrite(value, shape, moved)


def permute(value: Value, axes: Sequence[int]) -> Value:
    if list(axes) == sorted(axes):
        return value
    shape = tuple(value.shape[axis] for axis in axes)
    return _move(value, shape, lambda a: Affine(a.offset, tuple(a.strides[axis] for axis in axes)))


def expand(value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    added = (0,) * (len(shape) - len(value.shape))

    def change(a: Affine) -> Affine:
        kept = (stride * (size != 1) for size, stride in zip(value.shape, a.strides, strict=True))
        return Affine(a.offset, (*added, *kept))

    return _move(value, shape, change)


def select(value: Value, starts: Sequence[int], sizes: Shape, steps: Sequence[int]) -> Value:
    """A slice, whose steps may be negative."""

    def change(a: Affine) -> Affine:
        offset = a.offset + sum(i * stride for i, stride in zip(starts, a.strides, strict=True))
        return Affine(offset, tuple(n * stride for n, stride in zip(steps, a.strides, strict=True)))

    return _move(value, sizes, change)


def narrow(value: Value, axis: int, start: int, size: int) -> Value:
    starts = [start * (other == axis) for other in range(len(value.shape))]
    return select(value, starts, replaced(value.shape, axis, size), [1] * len(starts))


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class NotAViewError(Exception):
    """No strides give that shape: the value has to be copied first."""


def reshape(value: Value, shape: Shape) -> Value:
    def change(a: Affine) -> Affine:
        pending, strides = runs(value.shape, a.strides), []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = pending.pop()
            if left % size:
                raise NotAViewError
            strides.append(stride)
            left, stride = left // size, stride * size
        return Affine(a.offset, tuple(reversed(strides)))

    if 0 in shape:
        return constant(0, value.dtype, shape)
    return value if shape == value.shape else _move(value, shape, change)


def gathered(load: Load, shape: Shape, positions: Sequence[Affine], fill: float) -> Load:
    """Read each axis of a plain load at a position that varies over `shape`, or `fill` outside."""
    offset, strides, guards = load.address.offset, [0] * len(shape), []
    for size, stride, position in zip(load.shape, load.address.strides, positions, strict=True):
        offset += position.offset * stride
        strides = [old + stride * step for old, step in zip(strides, position.strides, strict=True)]
        low, high = position.bounds(shape)
        if low < 0 or high >= size:
            guards.append((position, size))
    address = Affine(offset, tuple(strides))
    return Load(shape, load.dtype, load.slot, address, tuple(guards), words_of(fill, load.dtype))


def along(rank: int, steps: dict[int, int], offset: int = 0) -> Affine:
    """A position that moves by the given step along each of the given axes."""
    return Affine(offset, tuple(steps.get(axis, 0) for axis in range(rank)))


def pad(load: Load, before: Sequence[int], after: Sequence[int], fill: float) -> Load:
    shape = tuple(map(sum, zip(before, load.shape, after, strict=True)))
    positions = [along(len(shape), {axis: 1}, -amount) for axis, amount in enumerate(before)]
    return gathered(load, shape, positions, fill)
