"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where, zeros_as
from tynx.extend.primitives import floor, round_, take, where
from tynx.extend.sizes import hint, is_dynamic
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    along,
    as_float,
    axes_of,
    clamped,
    constant,
    counting,
    expanded,
    expect_length,
    operand,
    reshaped,
)
from tynx_onnx._operators.narrow import integer_range

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

_ROUNDS_UP = {"round_prefer_floor": 0.5, "ceil": 0.0}
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# A scale with a denominator up to this multiplies any real size without rounding in float32.
_EXACT_DENOMINATOR = 64


@dataclass(frozen=True)
class _Axis:
    """How one axis changes."""

    axis: int
    length: int
    count: int
    scale: float | tuple[int, int]
    """As it was given, or the ratio of two sizes."""
    region: tuple[float, float]
    transformation: Transformation

    def scales_by(self, factor: int) -> bool:
        scale = self.scale
        return scale[0] == scale[1] * factor if isinstance(scale, tuple) else scale == factor

    @property
    def is_unchanged(self) -> bool:
        return (
            self.scales_by(1)
            and self.region == (0, 1)
            and self.transformation != "tf_half_pixel_for_nn"
            and self.count == self.length
        )

    def sources(self, at: Any, number: Callable[[int], Any]) -> Any:
        """The input coordinate of each position. `number` makes a size an operand for `at`."""
        length, count, scale = number(self.length), number(self.count), self.scale
        scale = number(scale[0]) / number(scale[1]) if isinstance(scale, tuple) else scale
        if self.transformation == "asymmetric":
            return at / scale
        if self.transformation == "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        if self.transformation in ("align_corners", "tf_crop_and_resize"):
            start, end = self.region
            if self.count > 1:
                return at * (end - start) * (length - 1) / (count - 1) + (length - 1) * start
            return at + (length - 1) * ((start + end) / 2 if "crop" in self.transformation else 0)
        if self.transformation == "pytorch_half_pixel" and self.count == 1:
            return at
        centred = (at + 0.5) / scale - 0.5
        if self.transformation == "half_pixel_symmetric":
            return centred + length / 2 * (1 - count / (length * scale))
        return centred

    def coordinates(self, like: Tensor) -> Tensor:
        at = counting(self.count, like).to(like.dtype)
        found: Tensor = self.sources(at, lambda size: operand(size, like))
        return found

    def host_coordinates(self) -> Any:
        """On the host in float32, so that ties fall alike on all backends and in ONNX Runtime."""
        at = np.arange(int(self.count), dtype=np.float32)
        return self.sources(at, lambda size: np.float32(int(size)))

    def repeats(self, mode: NearestMode) -> int | None:
        """How often nearest-neighbour resizing repeats each element, if that is all it does."""
        factor = hint(self.count) // hint(self.length)
        plain = (self.transformation, mode) == ("asymmetric", "floor")
        plain |= self.transformation in _CENTRED and mode.startswith("round")
        if plain and self.scales_by(factor) and self.count == self.length * factor:
            return factor
        return None


def _repeated(x: Tensor, factors: dict[int, int]) -> Tensor:
    """Each element several times along some axes, in one copy."""

    def split(times: Callable[[int], int]) -> list[int]:
        pairs = ([n, times(a)] if a in factors else [n] for a, n in enumerate(x.shape))
        return [size for pair in pairs for size in pair]

    copies = expanded(reshaped(x, *split(lambda _: 1)), *split(factors.__getitem__))
    return reshaped(copies, *(n * factors.get(a, 1) for a, n in enumerate(x.shape)))


def _nearest(x: Tensor, change: _Axis, mode: NearestMode) -> Tensor:
    # A CPU divides exactly as the host does, so there the positions can follow a size that varies.
    if is_dynamic((change.length, change.count, change.scale)) and x.device.type == "cpu":
        at = change.coordinates(tynx.zeros((), dtype=tynx.float32, device=x.device))
    else:
        at = tynx.from_numpy(change.host_coordinates(), device=x.device)
    below = floor(at)
    places, rest = below.long(), at - below
    if mode != "floor":
        places = places + (rest >= 0.5 if mode == "round_prefer_ceil" else rest > _ROUNDS_UP[mode])
    return take(x, clamped(places, 0, change.length - 1), axis=change.axis)


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel, at distances of 0 or more."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, keep_where(distance < 2, far))


def _interpolated(
    x: Tensor, change: _Axis, cubic: float | None, antialias: bool, exclude_outside: bool
) -> Tensor:
    reach = 1 if cubic is None else 2
    squeeze: Tensor | float = 1
    if antialias and not isinstance(change.scale, tuple):
        squeeze = min(change.scale, 1)
        reach = math.ceil(reach / squeeze)
    elif antialias and isinstance(change.scale, tuple) and change.scale[0] < change.scale[1]:
        after, before = change.scale
        squeeze, reach = operand(after, x) / operand(before, x), int(-(-reach * before // after))
    centres = change.coordinates(x)
    taps = floor(centres) + constant(np.arange(1 - reach, reach + 1)[:, None], x)
    distances = (taps - centres).abs() * squeeze
    weights = (1 - distances).relu() if cubic is None else cubic_weights(distances, cubic)
    sources = clamped(taps, 0, change.length - 1)
    if exclude_outside:
        weights = keep_where(sources == taps, weights)
    if exclude_outside or antialias:
        sums = weights.sum(0)
        weights = weights / keep_where(sums != 0, sums, 1)
    terms = (
        take(x, sources[tap].long(), axis=change.axis) * along(weights[tap], change.axis, x.ndim)
        for tap in range(2 * reach)
    )
    return sum(terms, next(terms))


def _scaled_length(length: int, scale: float) -> int:
    if not 0 < scale < math.inf:
        raise ValueError(f"expected scales above 0, got {scale}")
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= _EXACT_DENOMINATOR:
        return length * numerator // denominator
    # ONNX Runtime rounds the product to float32, which lifts one just below a whole number to it.
    # How far it reaches is the same over each octave, so one trace serves that.
    octave = 1 << max((hint(length) * numerator // denominator).bit_length() - 1, 0)
    if octave < 1 << 22 and octave <= length * numerator // denominator < 2 * octave:
        return (length * numerator + (denominator * octave >> 24)) // denominator
    return int(np.float32(int(length)) * np.float32(scale))


def _targets(
    lengths: list[int], scales: list[float] | None, sizes: list[int] | None, policy: Policy
) -> list[tuple[int, float | tuple[int, int]]]:
    """The new length of each axis, and its scale."""
    if bool(scales) == bool(sizes):
        raise ValueError(f"expected either scales or sizes, got {scales} and {sizes}")
    if not sizes:
        assert scales is not None
        expect_length("scales", scales, len(lengths))
        return [(_scaled_length(n, scale), scale) for n, scale in zip(lengths, scales, strict=True)]
    expect_length("sizes", sizes, len(lengths))
    ratios = list(zip(sizes, lengths, strict=True))
    if policy == "stretch":
        return [(size, (size, length)) for size, length in ratios]
    after, before = ratios[0]
    for size, length in ratios[1:]:
        if (size * before < after * length) == (policy == "not_larger"):
            after, before = size, length
    return [((2 * length * after + before) // (2 * before), (after, before)) for length in lengths]


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: NearestMode = "round_prefer_floor",
) -> Tensor:
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    lengths, crops = [x.shape[a] for a in chosen], "crop" in coordinate_transformation_mode
    bounds = roi if crops and roi else [0] * len(chosen) + [1] * len(chosen)
    expect_length("roi", bounds, 2 * len(chosen))
    changes = [
        _Axis(
            axis,
            x.shape[axis],
            *target,
            (bounds[index], bounds[index + len(chosen)]),
            coordinate_transformation_mode,
        )
        for index, (axis, target) in enumerate(
            zip(chosen, _targets(lengths, scales, sizes, keep_aspect_ratio_policy), strict=True)
        )
    ]
    changes = [change for change in changes if not change.is_unchanged]
    if any(change.count <= 0 or change.length == 0 for change in changes):
        counts = {change.axis: change.count for change in changes}
        shape = tuple(counts.get(axis, size) for axis, size in enumerate(x.shape))
        if math.prod(shape) != 0:
            raise ValueError(f"cannot resize shape {list(x.shape)} to {list(shape)}")
        return zeros_as(x, shape)

    # The last axis is the dearest to index, so it goes first unless others shrink the data.
    changes.sort(
        key=lambda c: (True, -c.axis) if hint(c.count) > hint(c.length) else (False, c.axis)
    )
    if mode == "nearest":
        y, factors = x, {c.axis: n for c in changes if (n := c.repeats(nearest_mode)) is not None}
        for change in changes:
            y = y if change.axis in factors else _nearest(y, change, nearest_mode)
        y = _repeated(y, factors)
    else:
        y, cubic = as_float(x), cubic_coeff_a if mode == "cubic" else None
        for change in changes:
            y = _interpolated(y, change, cubic, bool(antialias), bool(exclude_outside))
    for change in changes if crops else ():
        at = change.host_coordinates()
        inside = tynx.from_numpy((at >= 0) & (at <= int(change.length) - 1), device=x.device)
        y = keep_where(along(inside, change.axis, y.ndim), y, extrapolation_value)
    if x.dtype.is_integer and y.dtype is not x.dtype:
        y = clamped(round_(y), *integer_range(x.dtype))
    return y.to(x.dtype)


@lowers("Upsample", since=7)
@lowers("Resize", since=10, until=11)
def resize_from_corner(
    x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Tensor:
    if mode != "nearest":
        return resize(x, None, scales, mode="linear", coordinate_transformation_mode="asymmetric")
    expect_length("scales", scales, x.ndim)
    # These versions round down where they enlarge, and up where they shrink.
    for shrinks in (True, False):
        if axes := [axis for axis, scale in enumerate(scales) if (scale < 1) == shrinks]:
            x = resize(
                x,
                scales=[scales[axis] for axis in axes],
                axes=axes,
                coordinate_transformation_mode="asymmetric",
                nearest_mode="ceil" if shrinks else "floor",
            )
    return x


@lowers("Upsample", until=7)
def upsample_image(
    x: Tensor,
    *,
    height_scale: float,
    width_scale: float,
    mode: Literal["nearest", "bilinear"] = "nearest",
) -> Tensor:
    return resize_from_corner(x, [1, 1, height_scale, width_scale], mode=mode)
