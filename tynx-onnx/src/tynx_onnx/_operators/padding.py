"""Padding and cropping."""

from __future__ import annotations

from typing import Literal

from tynx import Tensor
from tynx.extend import arrays, primitives
from tynx.extend.arrays import fit
from tynx.extend.primitives import take
from tynx.extend.sizes import replaced, same, size_max
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    axes_of,
    clamped,
    counting,
    expanded,
    expect_length,
    reshaped,
)

Mode = Literal["constant", "edge", "reflect", "wrap"]


def _sources(x: Tensor, axis: int, before: int, after: int, mode: Mode) -> Tensor:
    """The position of `x` that each position of the padded axis repeats."""
    size = x.shape[axis]
    if size == 0:
        raise ValueError(f"expected elements along axis {axis} to pad with, got {list(x.shape)}")
    at = counting(before + size + after, x) - before
    if mode == "edge":
        return clamped(at, 0, size - 1)
    if mode == "wrap":
        return at % size
    return -(at % size_max(2 * size - 2, 1) - (size - 1)).abs() + (size - 1)


def _extended(x: Tensor, axis: int, before: int, after: int, mode: Mode) -> Tensor:
    size, inset = x.shape[axis], int(mode == "reflect")
    if before + inset > size or after + inset > size or size == 0:
        return take(x, _sources(x, axis, before, after, mode), axis=axis)

    # Copying slices is many times faster than looking up each element.
    def border(count: int, from_end: bool) -> Tensor:
        if mode == "edge":
            edge = arrays.slice_axis(x, axis, size - 1 if from_end else 0, 1)
            return primitives.expand(edge, shape=replaced(x.shape, axis, count))
        part = arrays.slice_axis(x, axis, size - count - inset if from_end else inset, count)
        return primitives.flip(part, axes=(axis,)) if mode == "reflect" else part

    wraps = mode == "wrap"
    return primitives.concat(border(before, wraps), x, border(after, not wraps), axis=axis)


@lowers("Pad", since=2, moves=True)
def pad(
    x: Tensor,
    pads: list[int],
    value: Tensor | float = 0,
    axes: list[int] | None = None,
    *,
    mode: Mode = "constant",
) -> Tensor:
    chosen = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    expect_length("pads", pads, 2 * len(chosen))
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(chosen):
        before[axis], after[axis] = pads[index], pads[index + len(chosen)]
    shape = [first + size + last for first, size, last in zip(before, x.shape, after, strict=True)]
    if any(size < 0 for size in shape):
        raise ValueError(f"expected pads that remove no more than {list(x.shape)} has, got {pads}")

    for axis in chosen:
        start, dropped = size_max(-before[axis], 0), size_max(-after[axis], 0)
        if not same(start + dropped, 0):
            kept = x.shape[axis] - start - dropped
            if kept < 0:  # The crop reaches into the other side's padding.
                start, kept, before[axis], after[axis] = 0, 0, shape[axis], 0
            x = arrays.slice_axis(x, axis, start, kept)
            before[axis], after[axis] = size_max(before[axis], 0), size_max(after[axis], 0)
    padded = [axis for axis in chosen if not same(before[axis] + after[axis], 0)]
    if mode != "constant":
        for axis in padded:
            x = _extended(x, axis, before[axis], after[axis], mode)
        return x
    if isinstance(value, Tensor) and value.shape != (0,):
        canvas = expanded(reshaped(value), *shape)
        return primitives.slice_assign(canvas, x, starts=tuple(before), steps=(1,) * x.ndim)
    fill = fit(0 if isinstance(value, Tensor) else value, x.dtype)
    return primitives.pad(x, before=tuple(before), after=tuple(after), value=fill) if padded else x


@lowers("Pad", until=2, moves=True)
def pad_by_paddings(
    x: Tensor, *, paddings: list[int], mode: Mode = "constant", value: float = 0.0
) -> Tensor:
    return pad(x, paddings, value, mode=mode)


@lowers("CenterCropPad", since=18, moves=True)
def center_crop_pad(x: Tensor, shape: list[int], *, axes: list[int] | None = None) -> Tensor:
    chosen = list(axes_of(range(x.ndim) if axes is None else axes, x.ndim))
    expect_length("the shape", shape, len(chosen))
    changes = [size - x.shape[axis] for size, axis in zip(shape, chosen, strict=True)]
    before = [change // 2 if change >= 0 else -(-change // 2) for change in changes]
    after = [change - first for change, first in zip(changes, before, strict=True)]
    return pad(x, before + after, axes=chosen)
