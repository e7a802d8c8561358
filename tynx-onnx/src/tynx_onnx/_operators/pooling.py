"""Pooling, and its inverse."""

from __future__ import annotations

import math
from typing import Literal

from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import Window, filled, zeros_as
from tynx.extend.primitives import argmax, gather, scatter
from tynx.extend.sizes import same, size_max, size_min
from tynx_onnx._operators import reductions
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    as_float,
    counting,
    expanded,
    expect_length,
    permuted,
    reshaped,
)
from tynx_onnx._operators.windows import AutoPad, rounded_up, spatial_shape, window_over


def _spatial_axes(x: Tensor) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ValueError(f"expected an input (batch, channels, …), got shape {list(x.shape)}")
    return tuple(range(2, x.ndim))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return reductions.mean(x, _spatial_axes(x), True).to(x.dtype)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reductions.greatest(x, _spatial_axes(x), True)


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    powers = reductions.total(as_float(x).abs() ** p, _spatial_axes(x), True)
    return reductions.root(powers, p).to(x.dtype)


def _positions_of_maxima(x: Tensor, y: Tensor, window: Window, column_major: bool) -> Tensor:
    """Where in the flattened `x` each element of `y` came from."""
    size = x.shape[2:]
    area = math.prod(size)
    if column_major:
        grid = permuted(reshaped(counting(area, x), *size[::-1]), *range(len(size))[::-1])
    else:
        grid = counting(area, x)
    sources = window.unfold(reshaped(grid, 1, 1, *size), -1)
    values = window.unfold(x.detach())
    maxima = reshaped(y.detach(), *y.shape[:2], 1, values.shape[3])
    hits = ((values == maxima) | (values != values)) & (sources >= 0)
    first = argmax(hits.int(), axis=2).unsqueeze(2)
    planes = reshaped(counting(x.shape[0] * x.shape[1], x), *x.shape[:2], 1, 1)
    found = gather(expanded(sources, *values.shape), first, axis=2) + planes * area
    return reshaped(found, *y.shape)


@lowers("MaxPool", moves=True)
def max_pool(
    ctx: Context,
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: list[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    size = spatial_shape(x)
    window = window_over(size, kernel_shape, strides, pads, dilations, auto_pad)
    window = rounded_up(window, size) if ceil_mode else window
    y = primitives.max_pool(x, **window._asdict())
    return y, _positions_of_maxima(x, y, window, bool(storage_order)) if ctx.wants(1) else None


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    size = spatial_shape(x)
    asked = window_over(size, kernel_shape, strides, pads, dilations, auto_pad)
    window = rounded_up(asked, size) if ceil_mode else asked

    # The primitive counts all padding. Pooling ones gives the share of each window that should.
    counted, uncounted = size, window
    if count_include_pad and max(window.dilations) > 1:
        # ONNX's reference also counts the overhang of `ceil_mode`. PyTorch doesn't, and its
        # exports rely on that, but it has no dilated form.
        return primitives.avg_pool(x, **window._asdict())
    if count_include_pad:
        after = list(zip(window.pads_after, asked.pads_after, strict=True))
        counted = tuple(
            n + before + size_min(*ends)
            for n, before, ends in zip(size, window.pads_before, after, strict=True)
        )
        beyond = tuple(size_max(used - given, 0) for used, given in after)
        uncounted = window._replace(pads_before=(0,) * len(size), pads_after=beyond)
    if all(same(amount, 0) for amount in uncounted.pads_before + uncounted.pads_after):
        return primitives.avg_pool(x, **window._asdict())
    wide = as_float(x)
    ones = filled((1, 1, *counted), 1, wide.dtype, x.device)
    shares = primitives.avg_pool(ones, **uncounted._asdict())
    return (primitives.avg_pool(wide, **window._asdict()) / shares).to(x.dtype)


@lowers("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: float = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    size = spatial_shape(x)
    window = window_over(size, kernel_shape, strides, pads, dilations, auto_pad)
    window = rounded_up(window, size) if ceil_mode else window
    means = primitives.avg_pool(as_float(x).abs() ** p, **window._asdict())
    return reductions.root(means * math.prod(kernel_shape), p).to(x.dtype)


@lowers("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window = window_over(spatial_shape(x), kernel_shape, strides, pads)
    size = [
        (n - 1) * stride + kernel - before - after
        for n, kernel, stride, before, after in zip(x.shape[2:], *window[:4], strict=True)
    ]
    shape, count = output_shape or (*x.shape[:2], *size), math.prod(x.shape)
    expect_length("output_shape", shape, x.ndim)
    if indices.shape != x.shape:
        raise ValueError(f"expected indices of shape {list(x.shape)}, got {list(indices.shape)}")
    flat = zeros_as(x, (math.prod(shape),))
    flat = scatter(flat, reshaped(indices, count), reshaped(x, count), axis=0, reduce="set")
    return reshaped(flat, *shape)
