"""Primitives that make, move or index elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from tynx.extend.graph import Value
from tynx.extend.sizes import is_dynamic, replaced, same
from tynx_onnx._export.writer import Operand, Writer, prints
from tynx_onnx._ir.dtypes import numpy_dtype

Shape = tuple[int, ...]

_TO_THE_START = np.iinfo(np.int64).min
_TO_THE_END = np.iinfo(np.int64).max


@prints("full")
def _full(write: Writer, y: Value, shape: Shape, value: Any, dtype: str) -> str:
    if not shape:
        return write.number(value, dtype)
    if is_dynamic(value) or dtype == "bfloat16":
        return write("Expand", write.number(value, dtype), write.sizes(shape))
    with np.errstate(over="ignore"):
        element = numpy_helper.from_array(np.array([value]).astype(numpy_dtype(dtype)))
    return write("ConstantOfShape", write.sizes(shape), value=element)


@prints("arange")
def _arange(write: Writer, y: Value, size: int) -> str:
    return write("Range", write.number(0), write.number(size), write.number(1))


def _added_axes(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that turn one shape into the other, if that is all that differs."""
    added: list[int] = []
    for axis, size in enumerate(long):
        kept = axis - len(added)
        if kept >= len(short) or not same(size, short[kept]):
            if not same(size, 1):
                return None
            added.append(axis)
    return added if added and len(long) - len(added) == len(short) else None


@prints("reshape")
def _reshape(write: Writer, y: Value, x: Value, shape: Shape) -> str:
    before = x.shape
    if len(shape) == 2 < len(before) and same(shape, (before[0], math.prod(before[1:]))):
        return write("Flatten", x)
    if axes := _added_axes(before, shape):
        return write("Unsqueeze", x, write.sizes(axes))
    if axes := _added_axes(shape, before):
        return write("Squeeze", x, write.sizes(axes))
    # 0 copies a size and -1 infers one, which spares most graphs any shape arithmetic.
    varying = [axis for axis, size in enumerate(shape) if is_dynamic(size)]
    copied = {a for a in varying if a < len(before) and same(shape[a], before[a])}
    if not any(same(size, 0) for size in shape):
        if copied == set(varying):
            return write("Reshape", x, write.sizes([0 if is_dynamic(n) else n for n in shape]))
        if len(varying) == 1:
            return write("Reshape", x, write.sizes(replaced(shape, varying[0], -1)))
    if any(same(size, 0) for size in shape):
        write.require(14, "reshaping to a size of 0")
    return write("Reshape", x, write.sizes(shape), allowzero=1 if write.opset >= 14 else None)


@prints("permute")
def _permute(write: Writer, y: Value, x: Value, axes: Shape) -> str:
    return write("Transpose", x, perm=axes)


@prints("expand")
def _expand(write: Writer, y: Value, x: Value, shape: Shape) -> str:
    before = (*(None,) * (len(shape) - len(x.shape)), *x.shape)
    grown = [1 if same(old, new) else new for old, new in zip(before, shape, strict=True)]
    return write("Expand", x, write.sizes(grown))


@prints("concat")
def _concat(write: Writer, y: Value, *parts: Value, axis: int) -> str:
    return write("Concat", *parts, axis=axis)


@prints("flip")
def _flip(write: Writer, y: Value, x: Value, axes: Shape) -> str:
    backwards, ends = write.sizes([-1] * len(axes)), write.sizes([_TO_THE_START] * len(axes))
    return (
        write("Slice", x, backwards, ends, write.sizes(axes), backwards) if axes else write.name(x)
    )


def _sliced(write: Writer, x: Operand, regions: Sequence[tuple[int, int, int, int, int]]) -> str:
    """Each region is an axis, that axis's length, and a start, a size and a step."""
    if not regions:
        return write.name(x)
    starts, ends = [], []
    for _, length, start, size, step in regions:
        end = start + size * step
        # Counted from the end, a bound is often a constant.
        from_end = is_dynamic(start) and not is_dynamic(start - length) and start - length < 0
        starts.append(start - length if from_end else start)
        ends.append(_TO_THE_END if is_dynamic(end) and same(end, length) else end)
    axes, steps = [region[0] for region in regions], [region[4] for region in regions]
    strides = "" if same(steps, [1] * len(steps)) else write.sizes(steps)
    return write("Slice", x, write.sizes(starts), write.sizes(ends), write.sizes(axes), strides)


def _regions(shape: Shape, *region: Shape) -> list[Any]:
    return [
        (axis, length, start, size, step)
        for axis, (length, start, size, step) in enumerate(zip(shape, *region, strict=True))
        if not same(size, length)
    ]


@prints("slice")
def _slice(write: Writer, y: Value, x: Value, starts: Shape, sizes: Shape, steps: Shape) -> str:
    return _sliced(write, x, _regions(x.shape, starts, sizes, steps))


@prints("slice_assign")
def _slice_assign(
    write: Writer, y: Value, x: Value, update: Value, starts: Shape, steps: Shape
) -> str:
    def assigned(whole: str, shape: Shape, regions: list[Any]) -> str:
        if not regions:
            return write.name(update)
        axis, length, start, size, step = regions[0]
        inner = replaced(shape, axis, size)
        part = assigned(_sliced(write, whole, regions[:1]), inner, regions[1:])
        if same(step, 1):
            ends = (0, start), (start + size, length - start - size)
            head, tail = (
                [] if same(count, 0) else [_sliced(write, whole, [(axis, length, at, count, 1)])]
                for at, count in ends
            )
            return write("Concat", *head, part, *tail, axis=axis)
        places = write("Range", *map(write.number, (start, start + size * step, step)))
        column = write("Reshape", places, write.sizes(replaced((1,) * len(shape), axis, -1)))
        indices = write("Expand", column, write.sizes(inner))
        return write("ScatterElements", whole, indices, part, axis=axis)

    return assigned(write.name(x), x.shape, _regions(x.shape, starts, update.shape, steps))


@prints("pad")
def pad(write: Writer, y: Value, x: Operand, before: Shape, after: Shape, value: Any) -> str:
    fill = "" if same(value, 0) or same(value, 0.0) else write.number(value, y.dtype)
    return write("Pad", x, write.sizes([*before, *after]), fill)


@prints("take")
def _take(write: Writer, y: Value, x: Value, indices: Value, axis: int) -> str:
    return write("Gather", x, indices, axis=axis)


@prints("gather")
def _gather(write: Writer, y: Value, x: Value, indices: Value, axis: int) -> str:
    return write("GatherElements", x, indices, axis=axis)


@prints("scatter")
def _scatter(write: Writer, y: Value, *operands: Value, axis: int, reduce: str) -> str:
    if reduce == "set":
        return write("ScatterElements", *operands, axis=axis)
    write.require(18 if reduce in ("max", "min") else 16, f"a scatter that reduces by {reduce}")
    return write("ScatterElements", *operands, axis=axis, reduction=reduce)
