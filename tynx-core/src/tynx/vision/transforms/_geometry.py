"""Resizing, cropping, padding and turning an image. Pillow does it for its own images."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx.vision.transforms._pixels import Image, extent, in_dtype, pillow

Size = int | Sequence[int]
Fill = float | Sequence[float]


class InterpolationMode(enum.Enum):
    """How values between pixels are found. Pillow's numbers for these are accepted too."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


_FILTERS = {"nearest": 0, "nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_PADDINGS = ("constant", "edge", "reflect", "symmetric")


def _mode(interpolation: Any) -> str:
    by_number = (name for name, number in _FILTERS.items() if number == interpolation)
    return InterpolationMode(next(by_number, interpolation)).value


def as_pair(size: Size) -> tuple[int, int]:
    """A height and a width, from one number or two."""
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    if len(sizes) not in (1, 2) or min(sizes) < 1:
        raise ValueError(f"expected one positive size or two, got {size}")
    return int(sizes[0]), int(sizes[-1])


def _as_batch(img: Tensor) -> Tensor:
    return (img if img.dtype.is_floating_point else img.float()).reshape(1, -1, *img.shape[-2:])


def _like(batch: Tensor, img: Tensor) -> Tensor:
    return in_dtype(batch, img.dtype).reshape(*img.shape[:-2], *batch.shape[-2:])


def _colour(fill: Fill, img: Image) -> Any:
    if isinstance(img, Tensor):
        return img.new_tensor(fill).reshape((-1, 1, 1) if isinstance(fill, Sequence) else ())
    values = tuple(fill) if isinstance(fill, Sequence) else (fill,) * len(img.getbands())
    return tuple(map(int, values)) if img.mode != "F" else values[0]


def resize(
    img: Image,
    size: Size,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Image:
    """To a height and a width; or, given one number, the shorter side to that."""
    old, new, mode = extent(img), as_pair(size), _mode(interpolation)
    if not isinstance(size, Sequence) or len(size) == 1:
        short, long = new[0], int(new[0] * max(old) / min(old))
        if max_size is not None and long > max_size:
            short, long = int(max_size * short / long), max_size
        new = (long, short) if old[1] <= old[0] else (short, long)
    if new == old:
        return img
    if not isinstance(img, Tensor):
        return img.resize(new[::-1], _FILTERS[mode])
    smooths = bool(antialias) and mode in ("bilinear", "bicubic")
    return _like(F.interpolate(_as_batch(img), new, mode=mode, antialias=smooths), img)


def pad(img: Image, padding: Size, fill: Fill = 0, padding_mode: str = "constant") -> Image:
    """Pad all sides alike, by (each side, top and bottom), or by (left, top, right, bottom)."""
    amounts = tuple(padding) if isinstance(padding, Sequence) else (padding,)
    if len(amounts) not in (1, 2, 4) or min(amounts) < 0 or padding_mode not in _PADDINGS:
        raise ValueError(
            f"pad: expected 1, 2 or 4 amounts of 0 or more, and a mode among {_PADDINGS}; got "
            f"{padding} and {padding_mode!r}"
        )
    (height, width), (left, top, right, bottom) = extent(img), (amounts * 4)[:4]
    if padding_mode != "constant":
        mode: Any = padding_mode
        rows = np.pad(np.arange(height), (top, bottom), mode)
        columns = np.pad(np.arange(width), (left, right), mode)
        if isinstance(img, Tensor):
            return img[..., rows, :][..., columns]
        padded = pillow().fromarray(np.asarray(img)[rows][:, columns])
        if img.mode == "P":
            padded.putpalette(img.getpalette())
        return padded
    shape = (top + height + bottom, left + width + right)
    if isinstance(img, Tensor):
        canvas = _colour(fill, img).expand(*img.shape[:-2], *shape).clone()
        canvas[..., top : top + height, left : left + width] = img
        return canvas
    picture = img.crop((0, 0, *shape[::-1]))  # Unlike a new image, this keeps a palette.
    picture.paste(_colour(fill, img), (0, 0, *shape[::-1]))
    picture.paste(img, (left, top))
    return picture


def crop(img: Image, top: int, left: int, height: int, width: int) -> Image:
    """A rectangle, which is black where it leaves the image."""
    rows, columns = extent(img)
    if not isinstance(img, Tensor):
        return img.crop((left, top, left + width, top + height))
    before = max(-left, 0), max(-top, 0)
    margins = (*before, max(left + width - columns, 0), max(top + height - rows, 0))
    img, left, top = pad(img, margins) if any(margins) else img, max(left, 0), max(top, 0)
    return img[..., top : top + height, left : left + width]


def center_crop(img: Image, output_size: Size) -> Image:
    """The middle of an image."""
    wanted = as_pair(output_size)
    spare = (have - want for have, want in zip(extent(img), wanted, strict=True))
    top, left = (round(n / 2) if n >= 0 else -(-n // 2) for n in spare)
    return crop(img, top, left, *wanted)


def hflip(img: Image) -> Image:
    """Left becomes right."""
    extent(img)
    return img.flip(-1) if isinstance(img, Tensor) else img.transpose(pillow().FLIP_LEFT_RIGHT)


def vflip(img: Image) -> Image:
    """Top becomes bottom."""
    extent(img)
    return img.flip(-2) if isinstance(img, Tensor) else img.transpose(pillow().FLIP_TOP_BOTTOM)


def rotate(
    img: Image, angle: float, interpolation: Any = InterpolationMode.NEAREST, *, fill: Fill = 0
) -> Image:
    """Turn anticlockwise about the centre, by degrees, keeping the size."""
    (height, width), mode = extent(img), _mode(interpolation)
    if not isinstance(img, Tensor):
        return img.rotate(angle, _FILTERS[mode], fillcolor=_colour(fill, img))
    cos, sin, batch = math.cos(math.radians(angle)), math.sin(math.radians(angle)), _as_batch(img)
    turn = batch.new_tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(turn, batch.shape, align_corners=False)
    values, cover = (
        F.grid_sample(x, grid, mode, align_corners=False)
        for x in (batch, tynx.ones_like(batch[:, :1]))
    )
    values, cover = values.reshape(img.shape), cover[0, 0]
    return in_dtype(values * cover + (1 - cover) * _colour(fill, values), img.dtype)
