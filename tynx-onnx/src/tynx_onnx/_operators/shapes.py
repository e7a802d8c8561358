"""Operators that reshape, reorder, join and cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from tynx import Tensor
from tynx.extend import arrays, primitives
from tynx.extend.sizes import hint, is_dynamic, same, size_max, size_min
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    axes_of,
    axis_of,
    expanded,
    expect_length,
    expect_rank,
    permuted,
    reshaped,
)


def _cancelled(dividend: Sequence[int], divisor: Sequence[int]) -> tuple[int, int]:
    """The two products without the varying sizes that they share, which division would not find."""
    kept, others = list(dividend), 1
    for size in divisor:
        twin = next((i for i, own in enumerate(kept) if is_dynamic(own) and same(own, size)), None)
        if twin is None or size == 0:
            others *= size
        else:
            del kept[twin]
    return math.prod(kept), others


@lowers("Reshape", moves=True)
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    sizes = list(shape)
    for axis, size in enumerate(shape):
        copied = x.shape[axis] if axis < x.ndim else None
        if not allowzero and not same(size, copied) and size == 0:
            if copied is None:
                raise ValueError(f"expected an axis of {list(x.shape)} for each 0 in {shape}")
            sizes[axis] = copied
    unknown = [axis for axis, size in enumerate(sizes) if hint(size) == -1 and size == -1]
    if unknown:
        count, others = _cancelled(x.shape, sizes[: unknown[0]] + sizes[unknown[0] + 1 :])
        if len(unknown) == 1 and not allowzero and others == 0:
            # A size that is only copied over cancels out, even if it is 0.
            kept = [axis for axis, size in enumerate(shape) if size == 0]
            count = math.prod(n for axis, n in enumerate(x.shape) if axis not in kept)
            others = math.prod(n for n in shape if n > 0)
        if len(unknown) > 1 or others == 0 or count % others:
            raise ValueError(f"expected a shape that {list(x.shape)} fills exactly, got {shape}")
        sizes[unknown[0]] = count // others
    return reshaped(x, *sizes)


@lowers("Flatten", moves=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return reshaped(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze", moves=True)
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes:
        return reshaped(x, *(size for size in x.shape if size != 1))
    dropped = {axis_of(axis, x.ndim) for axis in axes}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"expected size 1 along the axes {axes}, got shape {list(x.shape)}")
    return reshaped(x, *(size for axis, size in enumerate(x.shape) if axis not in dropped))


@lowers("Unsqueeze", moves=True)
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return reshaped(x, *shape)


@lowers("Transpose", moves=True)
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return permuted(x, *(range(x.ndim)[::-1] if perm is None else axes_of(perm, x.ndim)))


@lowers("Expand", since=8, moves=True)
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return expanded(x, *shape)


@lowers("Tile", since=6, moves=True)
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    expect_length("repeats", repeats, x.ndim)
    spaced: list[int] = []
    repeated: list[int] = []
    for count, size in zip(repeats, x.shape, strict=True):
        spaced += [size] if same(count, 1) else [1, size]
        repeated += [size] if same(count, 1) else [count, size]
    tiles = expanded(reshaped(x, *spaced), *repeated)
    return reshaped(tiles, *(count * size for count, size in zip(repeats, x.shape, strict=True)))


@lowers("Tile", until=6, moves=True)
def tile_one_axis(x: Tensor, tiles: int, axis: int) -> Tensor:
    return tile(x, [tiles if each == axis_of(axis, x.ndim) else 1 for each in range(x.ndim)])


@lowers("Concat", since=4, moves=True)
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    parts, axis = (first, *others), axis_of(axis, first.ndim)
    # As in ONNX Runtime, the other sizes of a part that adds nothing need not match.
    if all(part.ndim == first.ndim and part.dtype is first.dtype for part in parts):
        parts = tuple(part for part in parts if not same(part.shape[axis], 0)) or parts
    return parts[0] if len(parts) == 1 else primitives.concat(*parts, axis=axis)


@lowers("Concat", until=4, moves=True)
def concat_channels(first: Tensor, *others: Tensor, axis: int = 1) -> Tensor:
    return concat(first, *others, axis=axis)


def pieces(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    """`x` cut along an axis."""
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ValueError(f"expected sizes that add up to {x.shape[axis]}, got {sizes}")
    return arrays.pieces(x, axis, sizes)


@lowers("Split", moves=True)
def split(
    ctx: Context,
    x: Tensor,
    split: list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    axis, count = axis_of(axis, x.ndim), ctx.output_count
    length = x.shape[axis]
    if num_outputs not in (None, count):
        raise ValueError(f"expected num_outputs={num_outputs} outputs, got {count}")
    if not split:
        if num_outputs is None and length % count:
            raise ValueError(f"expected a size that splits into {count} equal parts, got {length}")
        size = length // count if length % count == 0 else length // count + 1
        split = [size] * (count - 1) + [length - size * (count - 1)]
        if split[-1] < 0:
            split = [size_max(size_min(size, length - i * size), 0) for i in range(count)]
    expect_length("split, one for each output", split, count)
    return tuple(pieces(x, split, axis))


def _slice_region(start: int, end: int, step: int, size: int) -> tuple[int, int]:
    """The lowest position that a slice takes, and how many it takes."""

    def bound(value: int, low: int, high: int) -> int:
        if value < 0:
            return size_max(value + size, low)
        return size_min(value, high)

    if step > 0:
        first, last = bound(start, 0, size), bound(end, 0, size)
        return first, size_max(-((first - last) // step), 0)
    if size == 0:
        return 0, 0
    first, last = bound(start, 0, size - 1), bound(end, -1, size - 1)
    count = size_max(-((first - last) // step), 0)
    return (first + (count - 1) * step if count else 0), count


@lowers("Slice", moves=True)
def slice_(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    chosen = axes_of(range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    for name, values in (("ends", ends), ("axes", chosen), ("steps", steps)):
        expect_length(name, values, len(starts))
    firsts, sizes, strides, backwards = [0] * x.ndim, list(x.shape), [1] * x.ndim, []
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        if step == 0:
            raise ValueError(f"expected steps other than 0, got {steps}")
        firsts[axis], sizes[axis] = _slice_region(start, end, step, x.shape[axis])
        # A huge step takes one element, and would overflow a backend's offsets.
        strides[axis] = 1 if same(sizes[axis], 1) or same(sizes[axis], 0) else abs(step)
        if step < 0:
            backwards.append(axis)
    if not same(sizes, x.shape):
        x = primitives.slice_(x, starts=tuple(firsts), sizes=tuple(sizes), steps=tuple(strides))
    return primitives.flip(x, axes=tuple(sorted(backwards))) if backwards else x


def _blocks(size: int, block: int, name: str) -> int:
    if block < 1 or size % block:
        raise ValueError(f"expected {name} to be a multiple of {block}, got {size}")
    return size // block


@lowers("DepthToSpace", moves=True)
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    expect_rank("an input", x, 4)
    (batch, depth, height, width), block = x.shape, blocksize
    channels = _blocks(depth, block * block, "the channels")
    if mode == "DCR":
        x = permuted(reshaped(x, batch, block, block, channels, height, width), 0, 3, 4, 1, 5, 2)
    else:
        x = permuted(reshaped(x, batch, channels, block, block, height, width), 0, 1, 4, 2, 5, 3)
    return reshaped(x, batch, channels, height * block, width * block)


@lowers("SpaceToDepth", moves=True)
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    expect_rank("an input", x, 4)
    (batch, channels), block = x.shape[:2], blocksize
    height, width = (_blocks(size, block, "the height and width") for size in x.shape[2:])
    x = reshaped(x, batch, channels, height, block, width, block)
    x = permuted(x, 0, 3, 5, 1, 2, 4) if mode == "DCR" else permuted(x, 0, 1, 3, 5, 2, 4)
    return reshaped(x, batch, channels * block * block, height, width)
