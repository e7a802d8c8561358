"""ONNX's attributes of a sliding window, as the primitives' settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tynx import Tensor
from tynx.extend.arrays import Window
from tynx.extend.sizes import size_max, size_min
from tynx_onnx._operators.common import expect_length

# Some exporters write an empty string for NOTSET.
AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


def per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> tuple[int, ...]:
    if not values:
        return (default,) * count
    expect_length(name, values, count)
    if any(value < default for value in values):
        raise ValueError(f"expected {name} of {default} or more, got {list(values)}")
    return tuple(values)


def spatial_shape(x: Tensor) -> tuple[int, ...]:
    if x.ndim < 3:
        raise ValueError(f"expected an input (batch, channels, …), got shape {list(x.shape)}")
    return x.shape[2:]


def spans(window: Window) -> list[int]:
    """How far a window reaches along each axis."""
    return [(k - 1) * d + 1 for k, d in zip(window.kernel, window.dilations, strict=True)]


def split_padding(window: Window, totals: Sequence[int], more_after: bool) -> Window:
    halves = tuple([total // 2 for total in totals])
    rests = tuple([total - total // 2 for total in totals])
    before, after = (halves, rests) if more_after else (rests, halves)
    return window._replace(pads_before=before, pads_after=after)


def window_over(
    size: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> Window:
    rank = len(size)
    expect_length("the kernel's shape", kernel, rank)
    amounts = per_axis("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
    window = Window(
        per_axis("the kernel's shape", kernel, rank, 1),
        per_axis("strides", strides, rank, 1),
        amounts[:rank],
        amounts[rank:],
        per_axis("dilations", dilations, rank, 1),
    )
    if not auto_pad.startswith("SAME"):
        return window
    totals = [
        size_max((length - 1) // stride * stride + span - length, 0)
        for length, stride, span in zip(size, window.strides, spans(window), strict=True)
    ]
    return split_padding(window, totals, more_after=auto_pad == "SAME_UPPER")


def rounded_up(window: Window, size: Sequence[int]) -> Window:
    """The window of `ceil_mode`: padded for a last, partial step, unless that starts in padding."""
    after = []
    for axis, (length, span) in enumerate(zip(size, spans(window), strict=True)):
        stride, reach = window.strides[axis], length + window.pads_before[axis]
        steps = -((span - reach - window.pads_after[axis]) // stride)
        steps = size_min(steps, (reach - 1) // stride)
        after.append(size_max(steps * stride + span - reach, 0))
    return window._replace(pads_after=tuple(after))
