"""Resizing images, and sampling them at given coordinates."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from tynx._dim import is_dynamic, same, size_max, size_min
from tynx._engine.composites import composite, is_recording_calls
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops import creation, shapes
from tynx._ops.arguments import Sizes
from tynx._ops.arithmetic import where
from tynx._primitives.elementwise import keep_where, widened
from tynx._primitives.indexing import take
from tynx._primitives.sources import positions
from tynx.nn._functional import pooling
from tynx.nn._functional.convolution import per_axis

_Taps = list[tuple[Tensor, Tensor]]
"""The positions that an interpolation reads, as floats, each with its weight."""
_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_AREA = (pooling.adaptive_avg_pool1d, pooling.adaptive_avg_pool2d, pooling.adaptive_avg_pool3d)


def _near_cubic(t: Tensor, a: float) -> Tensor:
    return (t * (a + 2) - (a + 3)) * t * t + 1


def _far_cubic(t: Tensor, a: float) -> Tensor:
    return (((t - 5) * t + 8) * t - 4) * a


def _taps(at: Tensor, cubic: bool) -> _Taps:
    first = at.detach().floor()
    t = at - first
    if not cubic:
        return [(first, 1 - t), (first + 1, t)]
    return [
        (first - 1, _far_cubic(t + 1, -0.75)),
        (first, _near_cubic(t, -0.75)),
        (first + 1, _near_cubic(1 - t, -0.75)),
        (first + 2, _far_cubic(2 - t, -0.75)),
    ]


def _antialiased_taps(centres: Tensor, scale: float, size: int, cubic: bool) -> _Taps:
    """A filter widened by the scale, and renormalised at the edges."""
    width = max(scale, 1.0)
    reach = width * (2 if cubic else 1)
    first, taps = (centres - reach + 0.5).floor(), []
    for offset in range(math.ceil(2 * reach) + 1):
        at = first + offset
        t = ((at + 0.5 - centres) / width).abs()
        if cubic:
            weight = where(t < 1, _near_cubic(t, -0.5), keep_where(t < 2, _far_cubic(t, -0.5)))
        else:
            weight = (1 - t).relu()
        taps.append((at, keep_where((at >= 0) & (at < size), weight)))
    total = reduce(operator.add, (weight for _, weight in taps))
    return [(at, weight / total) for at, weight in taps]


def _step(at: Tensor, size: int, count: int, factor: float | None) -> Tensor | float:
    """Between the positions that are read. A dynamic size may stay as it is, and then it is 1."""
    if factor is None:
        return at.new_full((), size) / count
    if not is_dynamic(size) or not 1 < factor < 2:
        return 1 / factor
    return keep_where(at.new_full((), count - size) != 0, at.new_full((), 1 / factor), 1)


def _nearest(x: Tensor, axis: int, count: int, factor: float | None, exact: bool) -> Tensor:
    size = x.shape[axis]
    if same(count, 2 * size) and (factor in (None, 2) or not exact):
        return x.repeat_interleave(2, axis)
    at = positions(count, x.device).float()
    scale = _step(at, size, count, factor)
    sources = (at + 0.5 if exact else at) * scale
    return take(x, sources.long().clamp(max=size - 1), axis=axis)


def _smooth(
    x: Tensor, axis: int, count: int, factor: float | None, cubic: bool, corners: bool, wide: bool
) -> Tensor:
    size, at = x.shape[axis], positions(count, x.device).to(x.dtype)
    if corners:
        above, below = size - 1, size_max(count - 1, 1)
        sources = at * (at.new_full((), above) / below)
    else:
        above, below = size, count
        step = 1 / factor if cubic and factor else _step(at, size, count, factor)
        sources = (at + 0.5) * step - 0.5
    if wide:
        scale = above / below if corners or factor is None else 1 / factor
        taps = _antialiased_taps((at + 0.5) * scale, scale, size, cubic)
    else:
        taps = _taps(sources if cubic else sources.relu(), cubic)
    column = (count, *(1 for _ in x.shape[axis + 1 :]))
    terms = (
        take(x, index.long().clamp(0, size - 1), axis=axis) * weight.reshape(column)
        for index, weight in taps
    )
    result: Tensor = reduce(operator.add, terms)
    return result


def _scaled(size: int, factor: float) -> int:
    above, below = float(factor).as_integer_ratio()
    # With a factor such as 2 or 0.5, a dynamic size stays an expression.
    if below <= 1024:
        return size * above // below
    if not (is_dynamic(size) and is_recording_calls()):
        return math.floor(size * factor)
    # An export has only one graph, so it spells out in integers what the float product gives.
    ratio, steps = _as_ratio(factor)
    shortfall = sum(sign * size_min(size // start, 1) for start, sign in steps)
    return (size * ratio.numerator - shortfall) // ratio.denominator


@cache
def _as_ratio(factor: float) -> tuple[Fraction, list[tuple[int, int]]]:
    """The factor, and the sizes where products start and stop falling short, as 90 * 0.7 does."""
    ratio = Fraction(factor).limit_denominator(1 << 24)
    sizes = np.arange(0, 1 << 24, ratio.denominator)
    is_short = np.floor(sizes * factor) < sizes // ratio.denominator * ratio.numerator
    changes = np.diff(is_short.astype(np.int8))
    return ratio, [(int(sizes[at + 1]), int(changes[at])) for at in np.flatnonzero(changes)]


@composite
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after the first two, to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic".
    """
    old, rank = input.shape[2:], len(input.shape) - 2
    if mode not in (*_SMOOTH_RANKS, "nearest", "nearest-exact", "area"):
        raise ValueError(f"interpolate: expected a mode such as nearest or bilinear, got {mode!r}")
    if not 1 <= rank <= 3 or _SMOOTH_RANKS.get(mode, rank) != rank:
        wanted = _SMOOTH_RANKS.get(mode, "1 to 3")
        raise ShapeError(
            f"interpolate: expected a batch, channels and {wanted} more dims for {mode}, got shape "
            f"{input.shape}"
        )
    if (align_corners is not None and mode not in _SMOOTH_RANKS) or (
        antialias and mode not in ("bilinear", "bicubic")
    ):
        raise ValueError(f"interpolate: align_corners or antialias does not apply to {mode}")
    factors: Sequence[float | None] = (None,) * rank
    if size is not None and scale_factor is None:
        new = per_axis(size, rank, "size")
    elif size is None and scale_factor is not None:
        given = scale_factor if isinstance(scale_factor, Sequence) else (scale_factor,) * rank
        if len(given) != rank:
            raise ShapeError(f"interpolate: expected {rank} scale factors, got {scale_factor}")
        new, factors = tuple(map(_scaled, old, given)), factors if recompute_scale_factor else given
    else:
        raise ValueError("interpolate: expected exactly one of size and scale_factor")
    if any(n < 1 for n in old + new):
        raise ShapeError(f"interpolate: expected positive sizes, got {old} and {new}")
    if mode == "area":
        return _AREA[rank - 1](input, new)
    if mode in _SMOOTH_RANKS and not input.dtype.is_floating_point:
        raise DTypeError(f"interpolate: expected floats for {mode}, got {input.dtype}")
    x = (widened(input) if mode in _SMOOTH_RANKS else input).clone()
    for axis, count, factor in reversed(list(zip(itertools.count(2), new, factors))):
        # Where the size stays, most of PyTorch's kernels disregard the factor.
        if same(count, x.shape[axis]) and (factor in (None, 1) or mode != "bicubic"):
            continue
        if mode in _SMOOTH_RANKS:
            x = _smooth(x, axis, count, factor, mode == "bicubic", bool(align_corners), antialias)
        else:
            x = _nearest(x, axis, count, factor, mode == "nearest-exact")
    return x.to(input.dtype)


def _bounded(at: Tensor, size: int, padding_mode: str, corners: bool) -> Tensor:
    """A coordinate brought inside the image, unless the padding is zeros."""
    if padding_mode == "zeros":
        return at
    if padding_mode == "reflection":
        low, span = (0.0, size_max(size - 1, 1)) if corners else (-0.5, size)
        phase = (at - low).abs().fmod(2 * span)
        at = where(phase > span, 2 * span - phase, phase) + low
    return keep_where(at < size - 1, keep_where(at > 0, at), size - 1)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample an image or a volume at `grid`'s (x, y[, z]) coordinates, which run from -1 to 1."""
    if mode not in ("bilinear", "nearest", "bicubic") or (
        padding_mode not in ("zeros", "border", "reflection")
    ):
        raise ValueError(
            "grid_sample: expected bilinear, nearest or bicubic with zeros, border or reflection; "
            f"got {mode!r} with {padding_mode!r}"
        )
    sizes, corners = input.shape[2:], bool(align_corners)
    if (
        not sizes
        or grid.ndim != input.ndim
        or grid.shape[:: grid.ndim - 1] != (input.shape[0], len(sizes))
    ):
        raise ShapeError(
            f"grid_sample: expected a grid (batch, …, {len(sizes)}) of the rank of an input of "
            f"shape {input.shape}, got {grid.shape}"
        )
    points, axes = widened(grid).flatten(1, -2).unsqueeze(1), []
    for size, unit in zip(sizes, reversed(points.unbind(-1)), strict=True):
        at = (unit + 1) / 2 * (size - 1) if corners else ((unit + 1) * size - 1) / 2
        if mode == "bicubic":
            taps = [(_bounded(i, size, padding_mode, corners), w) for i, w in _taps(at, True)]
        else:
            at = _bounded(at, size, padding_mode, corners)
            taps = _taps(at, False) if mode == "bilinear" else [(at.round(), at.round() * 0 + 1)]
        inside = [(index >= 0) & (index < size) for index, _ in taps]
        axes.append(
            [(keep_where(ok, i).long(), w, ok) for (i, w), ok in zip(taps, inside, strict=True)]
        )
    flat, terms = widened(input).flatten(2), []
    for corner in itertools.product(*axes):
        index, weight, valid = corner[0]
        for size, (offset, share, ok) in zip(sizes[1:], corner[1:], strict=True):
            index, weight, valid = index * size + offset, weight * share, valid & ok
        terms.append(
            keep_where(valid, flat.gather(2, index.expand(-1, flat.shape[1], -1))) * weight
        )
    total: Tensor = reduce(operator.add, terms)
    return total.reshape(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies a batch of affine maps to images of shape `size`."""
    spatial, rank = tuple(size[2:]), len(size) - 2
    if theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(
            f"affine_grid: expected a theta of shape {(size[0], rank, rank + 1)}, got {theta.shape}"
        )
    columns = []
    for axis, count in enumerate(spatial):
        doubled = (positions(count, theta.device) * 2 - (count - 1)).to(theta.dtype)
        line = doubled / (size_max(count - 1, 1) if align_corners else count)
        columns.append(line.reshape(count, *(1,) * (rank - axis - 1)).expand(spatial))
    base = shapes.stack([*columns[::-1], creation.ones_like(columns[0])], -1).flatten(0, -2)
    return (base @ theta.mT).reshape(size[0], *spatial, rank)


@composite
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Move channels into space: (…, c·r², h, w) becomes (…, c, h·r, w·r)."""
    r = upscale_factor
    if input.ndim < 3 or input.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle: expected shape (…, c·{r * r}, h, w), got {input.shape}")
    *lead, channels, height, width = input.shape
    blocks = input.reshape(math.prod(lead) * (channels // r**2), r, r, height, width)
    shape = (*lead, channels // r**2, height * r, width * r)
    return blocks.permute(0, 3, 1, 4, 2).reshape(shape).clone()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    r = downscale_factor
    if input.ndim < 3 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle: expected shape (…, c, h·{r}, w·{r}), got {input.shape}")
    *lead, channels, height, width = input.shape
    blocks = input.reshape(math.prod(lead) * channels, height // r, r, width // r, r)
    shape = (*lead, channels * r * r, height // r, width // r)
    return blocks.permute(0, 2, 4, 1, 3).reshape(shape).clone()
