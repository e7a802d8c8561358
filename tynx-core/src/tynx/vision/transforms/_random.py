"""Transforms that draw from tynx's generator, so that `manual_seed` repeats them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import tynx
from tynx import Tensor
from tynx.vision.transforms import functional as F
from tynx.vision.transforms._fixed import Compose
from tynx.vision.transforms._geometry import Fill, InterpolationMode, Size, as_pair
from tynx.vision.transforms._pixels import Image, extent

_Range = float | Sequence[float]
_ATTEMPTS = 10


def _between(low: float, high: float) -> float:
    return low + (high - low) * float(tynx.rand((), device="cpu"))


def _happens(p: float) -> bool:
    return _between(0, 1) < p


def _corner(img: Image, height: int, width: int) -> tuple[int, int]:
    rows, columns = extent(img)
    return int(_between(0, rows - height + 1)), int(_between(0, columns - width + 1))


def _rectangles(img: Image, scale: Sequence[float], ratio: Sequence[float]) -> Iterator[Any]:
    """Two sides, of a share of the image's area and with the first over the second in `ratio`."""
    for _ in range(_ATTEMPTS):
        area = math.prod(extent(img)) * _between(*scale)
        aspect = math.exp(_between(*map(math.log, ratio)))
        yield round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))


def _around(centre: float, spread: _Range, least: float = -math.inf) -> tuple[float, float]:
    low, high = spread if isinstance(spread, Sequence) else (centre - spread, centre + spread)
    if low > high:
        raise ValueError(f"expected a number of 0 or more, or a rising pair; got {spread}")
    return max(low, least), high


@dataclass(eq=False)
class RandomApply:
    """All of some transforms, with probability `p`."""

    transforms: Sequence[Callable[[Any], Any]]
    p: float = 0.5

    def __call__(self, img: Image) -> Any:
        return Compose(self.transforms)(img) if _happens(self.p) else img


@dataclass(eq=False)
class RandomHorizontalFlip:
    """Left becomes right, with probability `p`."""

    p: float = 0.5

    def __call__(self, img: Image) -> Image:
        return F.hflip(img) if _happens(self.p) else img


@dataclass(eq=False)
class RandomVerticalFlip:
    """Top becomes bottom, with probability `p`."""

    p: float = 0.5

    def __call__(self, img: Image) -> Image:
        return F.vflip(img) if _happens(self.p) else img


@dataclass(eq=False)
class RandomGrayscale:
    """Drops the colour but keeps the channels, with probability `p`."""

    p: float = 0.1

    def __call__(self, img: Image) -> Image:
        channels = img.shape[-3] if isinstance(img, Tensor) else len(img.getbands())
        return F.rgb_to_grayscale(img, channels) if _happens(self.p) else img


@dataclass(eq=False)
class RandomCrop:
    """A rectangle from anywhere in the image, after padding."""

    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    def __call__(self, img: Image) -> Image:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        (height, width), (rows, columns) = as_pair(self.size), extent(img)
        lacking = max(width - columns, 0), max(height - rows, 0)
        if any(lacking):
            if not self.pad_if_needed:
                raise ValueError(
                    f"RandomCrop: expected an image of at least {height} by {width}, got {rows} by "
                    f"{columns}; pass pad_if_needed=True"
                )
            img = F.pad(img, lacking, self.fill, self.padding_mode)
        return F.crop(img, *_corner(img, height, width), height, width)


@dataclass(eq=False)
class RandomResizedCrop:
    """A rectangle with a share of the area in `scale` and an aspect in `ratio`, resized."""

    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Any = InterpolationMode.BILINEAR
    antialias: bool | None = True

    def _part(self, img: Image) -> Image:
        rows, columns = extent(img)
        for width, height in _rectangles(img, self.scale, self.ratio):
            if 0 < width <= columns and 0 < height <= rows:
                return F.crop(img, *_corner(img, height, width), height, width)
        height = min(rows, round(columns / min(self.ratio)))
        return F.center_crop(img, (height, min(columns, round(rows * max(self.ratio)))))

    def __call__(self, img: Image) -> Image:
        size = as_pair(self.size)
        return F.resize(self._part(img), size, self.interpolation, antialias=self.antialias)


@dataclass(eq=False)
class RandomRotation:
    """Turns by up to `degrees` each way, or by an angle between two."""

    degrees: _Range
    interpolation: Any = InterpolationMode.NEAREST
    _: KW_ONLY
    fill: Fill = 0

    def __call__(self, img: Image) -> Image:
        angle = _between(*_around(0, self.degrees))
        return F.rotate(img, angle, self.interpolation, fill=self.fill)


@dataclass(eq=False)
class ColorJitter:
    """Changes each property by up to so much, or by a factor between two, in a random order."""

    brightness: _Range = 0
    contrast: _Range = 0
    saturation: _Range = 0
    hue: _Range = 0

    def __call__(self, img: Image) -> Image:
        changes = [
            (F.adjust_brightness, self.brightness, _around(1, self.brightness, 0)),
            (F.adjust_contrast, self.contrast, _around(1, self.contrast, 0)),
            (F.adjust_saturation, self.saturation, _around(1, self.saturation, 0)),
            (F.adjust_hue, self.hue, _around(0, self.hue)),
        ]
        for adjust, wanted, bounds in sorted(changes, key=lambda _: _between(0, 1)):
            img = adjust(img, _between(*bounds)) if wanted else img
        return img


@dataclass(eq=False)
class RandomErasing:
    """With probability `p`, overwrites a rectangle of a tensor by `value`, or by "random" noise."""

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: Fill | str = 0
    inplace: bool = False

    def __call__(self, img: Tensor) -> Tensor:
        if not isinstance(img, Tensor):
            raise TypeError("RandomErasing: expected a tensor; use ToTensor first")
        rows, columns = extent(img)
        for height, width in _rectangles(img, self.scale, self.ratio) if _happens(self.p) else ():
            if height < rows and width < columns:
                (top, left), img = _corner(img, height, width), img if self.inplace else img.clone()
                patch = img[..., top : top + height, left : left + width]
                if self.value == "random":
                    patch.normal_()
                else:
                    patch.copy_(img.new_tensor(self.value).view(-1, 1, 1))
                break
        return img
