"""Reading an image between its pixels: GridSample, DeformConv, and pooling over regions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where, zeros_as
from tynx.extend.graph import Staged
from tynx.extend.primitives import add, floor, maximum, round_, take, where
from tynx.extend.sizes import size_max
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._operators import reductions
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    as_float,
    clamped,
    constant,
    counting,
    expanded,
    expect_length,
    expect_rank,
    moved,
    operand,
    permuted,
    reshaped,
)
from tynx_onnx._operators.convolution import kernel_of
from tynx_onnx._operators.resize import cubic_weights
from tynx_onnx._operators.windows import spatial_shape, window_over

Padding = Literal["zeros", "border", "reflection"]

# The samples of one step of RoiAlign, times the channels: a bound on its temporaries.
_ELEMENTS_AT_ONCE = 1 << 22
# With these sampling ratios it takes one step instead, and so is captured.
_FEW_SAMPLES = (1, 2)


class _Tap(NamedTuple):
    """One of the pixels that a sample reads along one axis. Its position is always valid."""

    position: Tensor
    weight: Tensor


def _tap(position: Tensor, weight: Tensor, size: int) -> _Tap:
    """Outside the image is 0."""
    inside = (position >= 0) & (position <= size - 1)
    return _Tap(keep_where(inside, position.detach()).long(), keep_where(inside, weight))


def _linear_taps(at: Tensor, size: int) -> list[_Tap]:
    below = floor(at.detach())
    return [_tap(below, 1 - (at - below), size), _tap(below + 1, at - below, size)]


def _pixels(x: Tensor) -> Tensor:
    """`[n, c, *size]` as one row of channels for each pixel."""
    return reshaped(moved(x, 1, x.ndim - 1), x.shape[0] * math.prod(x.shape[2:]), x.shape[1])


def _corners(
    pixels: Tensor, size: Sequence[int], image: Tensor, taps: Sequence[list[_Tap]]
) -> Iterator[Tensor]:
    """The weighted rows `[*samples, c]` whose sum is the samples."""
    for corner in itertools.product(*taps):
        row, weight = image, corner[0].weight
        for axis, (length, tap) in enumerate(zip(size, corner, strict=True)):
            row, weight = row * length + tap.position, weight * tap.weight if axis else weight
        yield take(pixels, row, axis=0) * weight.unsqueeze(-1)


def _total(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))


def _padded(at: Tensor, size: int, padding: Padding, align_corners: bool) -> Tensor:
    if padding == "zeros":
        return at
    if padding == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        if span > 0:
            folded = (at - low).abs().fmod(2 * span)
            at = where(folded > span, -folded + 2 * span, folded) + low
    return clamped(at, 0, size - 1)


def _grid_taps(
    unit: Tensor, size: int, mode: str, padding: Padding, align_corners: bool
) -> list[_Tap]:
    at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
    if mode == "nearest":
        nearest = _padded(round_(at.detach()), size, padding, align_corners)
        return [_tap(nearest, operand(1, at), size)]
    if mode.endswith("linear"):
        return _linear_taps(_padded(at, size, padding, align_corners), size)
    neighbours = [floor(at.detach()) + offset for offset in (-1, 0, 1, 2)]
    return [
        _tap(_padded(n, size, padding, align_corners), cubic_weights((n - at).abs(), -0.75), size)
        for n in neighbours
    ]


@lowers("GridSample", since=16)
@lowers("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Tensor:
    size = spatial_shape(x)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(size)):
        raise ValueError(
            f"expected a grid ({x.shape[0]}, …, {len(size)}) of rank {x.ndim}, got "
            f"{list(grid.shape)}"
        )
    wide = as_float(x)
    taps = [
        _grid_taps(grid[..., -1 - axis].to(wide.dtype), n, mode, padding_mode, bool(align_corners))
        for axis, n in enumerate(size)
    ]
    samples = _total(_corners(_pixels(wide), size, counting(x.shape[0], x, 0, x.ndim - 1), taps))
    return moved(samples, x.ndim - 1, 1).to(x.dtype)


@lowers("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int = 0) -> Tensor:
    extents, rank = size[2:], len(size) - 2
    if rank < 1 or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"expected a matrix for each image of size {size}, got {list(theta.shape)}"
        )
    wide, units = as_float(theta), []
    for axis, extent in enumerate(extents):
        at = counting(extent, theta, axis, rank + 1).to(wide.dtype) * 2
        unit = at / size_max(extent - 1, 1) if align_corners else (at + 1) / extent
        units.append(unit - 1)
    # A line along the last axis is one long row of a product, where a point would be a short one.
    batch, lead, width = size[0], extents[:-1], extents[-1]
    columns = [reshaped(wide[:, :, axis], batch, 1, 1, rank) for axis in range(rank + 1)]
    first_line = columns[0] * reshaped(units[-1], width, 1) + columns[rank]
    steps = [expanded(column, batch, 1, width, rank) for column in columns[1:rank]]
    lines = reshaped(tynx.cat([first_line, *steps], 1), batch, rank, width * rank)
    factors = [expanded(unit, *lead, 1, 1) for unit in (operand(1, wide), *units[-2::-1])]
    grid = reshaped(tynx.cat(factors, rank), math.prod(lead), rank) @ lines
    return reshaped(grid, batch, *extents, rank).to(theta.dtype)


@lowers("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    size, (batch, channels) = spatial_shape(x), x.shape[:2]
    window = window_over(size, kernel_of(weight, kernel_shape), strides, pads, dilations)
    counts, rank, elements = window.counts(size), len(size), math.prod(window.kernel)
    if offset.shape != (wanted := (batch, offset_group * elements * rank, *counts)):
        raise ValueError(f"expected offsets of shape {list(wanted)}, got {list(offset.shape)}")
    if channels != weight.shape[1] * group or channels % offset_group or weight.shape[0] % group:
        raise ValueError(
            f"expected channels that suit a weight of shape {list(weight.shape)}, group={group} "
            f"and offset_group={offset_group}; got {channels}"
        )

    # Each offset group is an image of its own.
    wide, images = as_float(x), batch * offset_group
    shifts = reshaped(as_float(offset), images, elements, rank, *counts)
    within = np.indices(window.kernel).reshape(rank, elements)
    taps = []
    for axis, length in enumerate(size):
        reach = within[axis] * window.dilations[axis] - window.pads_before[axis]
        starts = counting(counts[axis], x, 2 + axis, 2 + rank) * window.strides[axis]
        at = shifts[:, :, axis] + (along(constant(reach, starts), 1, 2 + rank) + starts)
        taps.append(_linear_taps(at, length))
    pixels = _pixels(reshaped(wide, images, channels // offset_group, *size))
    samples = _total(_corners(pixels, size, counting(images, x, 0, 2 + rank), taps))
    if mask is not None:
        samples = samples * reshaped(as_float(mask), images, elements, *counts, 1)

    terms = weight.shape[1] * elements
    columns = reshaped(moved(samples, 2 + rank, 1), batch, group, terms, math.prod(counts))
    y = reshaped(as_float(weight), group, weight.shape[0] // group, terms) @ columns
    y = reshaped(y, batch, weight.shape[0], *counts).to(x.dtype)
    return y if bias is None else add(y, along(bias, 1, y.ndim))


def _region_taps(start: Tensor, extent: Tensor, steps: Tensor, size: int) -> list[_Tap]:
    """Shaped `[regions, bins, samples]`. `steps` has each sample's place, in bins."""
    at = along(start, 0, 3) + steps * along(extent / steps.shape[0], 0, 3)
    near = (at >= -1) & (at <= size)
    taps = _linear_taps(clamped(at, 0, size - 1), size)
    return [_Tap(tap.position, keep_where(near, tap.weight)) for tap in taps]


def _pooled_regions(
    mode: str, pixels: Tensor, image: Tensor, starts: Tensor, extents: Tensor, *steps: Tensor
) -> Tensor:
    """`pixels` is `[n, h, w, c]`."""
    size = pixels.shape[1:3]
    taps = [_region_taps(starts[:, a], extents[:, a], steps[a], n) for a, n in enumerate(size)]
    pixels = reshaped(pixels, math.prod(pixels.shape[:3]), pixels.shape[3])
    rows = [_Tap(*(part[:, :, None, :, None] for part in tap)) for tap in taps[0]]
    columns = [_Tap(*(part[:, None, :, None, :] for part in tap)) for tap in taps[1]]
    corners = _corners(pixels, size, along(image, 0, 5), [rows, columns])
    if mode == "avg":
        return reductions.mean(_total(corners), (3, 4), False)
    # ONNX takes the greatest weighted corner, not the greatest sample.
    return reductions.greatest(tynx.stack(list(corners)), (0, 4, 5), False)


@functools.cache
def _staged_pooling(mode: str) -> Staged:
    """`_pooled_regions`, traced once for any images, regions and numbers of samples."""
    dynamic = [dict(enumerate("nhwc")), *[{0: "regions"}] * 3, {1: "down"}, {1: "across"}]
    return Staged(lambda *operands: _pooled_regions(mode, *operands), dynamic, frozen=True)


def _goes_in_steps(node: OnnxNode) -> bool:
    return node.attributes.get("sampling_ratio") not in _FEW_SAMPLES


@lowers("RoiAlign", since=16, eager=_goes_in_steps)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    expect_rank("an input", x, 4)
    if batch_indices.ndim != 1 or rois.shape != (batch_indices.shape[0], 4):
        raise ValueError(
            f"expected regions (n, 4) and batch indices (n), got {list(rois.shape)} and "
            f"{list(batch_indices.shape)}"
        )
    bins, centred = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    if rois.shape[0] == 0:
        return zeros_as(x, (0, x.shape[1], *bins))
    boxes = (as_float(rois) * spatial_scale - (0.5 if centred else 0.0)).flip(1)
    starts, extents = boxes[:, 2:], boxes[:, :2] - boxes[:, 2:]
    extents = extents if centred else maximum(extents, operand(1, extents))
    pixels = moved(as_float(x), 1, 3)

    def steps(grid: Sequence[int]) -> list[Tensor]:
        pairs = zip(bins, grid, strict=True)
        return [
            constant(np.arange(n)[:, None] + (np.arange(k) + 0.5) / k, starts) for n, k in pairs
        ]

    regions = batch_indices, starts, extents
    if sampling_ratio in _FEW_SAMPLES:
        pooled = _pooled_regions(mode, pixels, *regions, *steps([sampling_ratio] * 2))
        return permuted(pooled, 0, 3, 1, 2).to(x.dtype)
    # Laid out once, for all the steps.
    pixels = reshaped(reshaped(pixels, pixels.numel()), *pixels.shape)
    grids: NDArray[Any] = np.full(extents.shape, sampling_ratio)
    if sampling_ratio <= 0:
        grids = np.ceil(np.nan_to_num(extents.detach().numpy()) / np.array(bins, np.float32))

    # Regions with the same number of samples in a bin are computed together.
    parts, order = [], []
    kinds, kind_of = np.unique(grids.clip(0).astype(np.int64), axis=0, return_inverse=True)
    for kind, grid in enumerate(kinds.tolist()):
        members = np.flatnonzero(kind_of.reshape(-1) == kind)
        order.append(members)
        if 0 in grid:
            parts.append(zeros_as(pixels, (len(members), *bins, x.shape[1])))
            continue
        step = max(_ELEMENTS_AT_ONCE // max(math.prod((*grid, *bins, x.shape[1])), 1), 1)
        for first in range(0, len(members), step):
            chosen = constant(members[first : first + step], x, "int64")
            own = (take(each, chosen, axis=0) for each in regions)
            parts.append(_staged_pooling(mode)(pixels, *own, *steps(grid)))
    restored = constant(np.argsort(np.concatenate(order)), x, "int64")
    return permuted(take(tynx.cat(parts), restored, axis=0), 0, 3, 1, 2).to(x.dtype)


@lowers("RoiAlign", since=10, until=16, eager=_goes_in_steps)
def roi_align_from_corner(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    return roi_align(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _bins(first: NDArray[Any], last: NDArray[Any], bins: int, size: int) -> NDArray[Any]:
    """For each region and bin, its first position in the image and its count of them."""
    steps = (last - first + 1).clip(1).astype(np.float32)[:, None] / np.float32(bins)
    edges = np.arange(bins + 1, dtype=np.float32) * steps
    low = (np.floor(edges[:, :-1]).astype(np.int64) + first[:, None]).clip(0, size)
    high = (np.ceil(edges[:, 1:]).astype(np.int64) + first[:, None]).clip(0, size)
    return np.stack([low, high - low])


@lowers("MaxRoiPool", eager=True)
def max_roi_pool(
    x: Tensor, rois: NDArray[Any], *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Tensor:
    expect_rank("an input", x, 4)
    expect_length("pooled_shape", pooled_shape, 2)
    if rois.shape[1:] != (5,):
        raise ValueError(f"expected regions of shape (n, 5), got {list(rois.shape)}")
    scaled = rois[:, 1:].astype(np.float32) * np.float32(spatial_scale)
    left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64).T
    (images, channels, height, width), image = x.shape, rois[:, :1, None].astype(np.int64)
    for outside in image[(image < 0) | (image >= images)][:1]:
        raise IndexError(f"expected a batch index below {images}, got {outside}")
    row, rows = _bins(top, bottom, pooled_shape[0], height)[:, :, :, None]
    column, columns = _bins(left, right, pooled_shape[1], width)[:, :, None, :]
    # An empty bin reads a last pixel of zeros, and a short one reads its last position again.
    pixels = tynx.cat([_pixels(x), zeros_as(x, (1, channels))])
    pooled = None
    for down, across in np.ndindex(rows.max(initial=1), columns.max(initial=1)):
        at = (image * height + row + np.minimum(down, rows - 1)) * width
        at = at + column + np.minimum(across, columns - 1)
        at = np.where((rows > 0) & (columns > 0), at, images * height * width)
        found = take(pixels, constant(at, x, "int64"), axis=0)
        pooled = found if pooled is None else where(found > pooled, found, pooled)
    assert pooled is not None
    return permuted(pooled, 0, 3, 1, 2)
