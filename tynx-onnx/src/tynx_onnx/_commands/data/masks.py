"""Masks, which give each pixel a class."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tynx.extend.data import open_image
from tynx_onnx._commands.feeds import Array

IGNORED = -100
_WHITE = 255
_MOST_SHADES, _MOST_COLOURS, _HIGHEST_INDEX = 32, 256, 200
_CACHED_PIXELS = 1 << 27


class Masks(NamedTuple):
    classes: list[str]
    """Each one's value in the masks, or its colour."""
    size: tuple[int, int]
    take: Callable[[Sequence[int]], Array]
    """For some samples, each pixel's position in `classes`, or `IGNORED`."""


def array_masks(array: Array, source: str) -> Masks:
    given = list(array.shape)
    if array.ndim == 4 and 1 in (array.shape[1], array.shape[3]):
        array = array[:, 0] if array.shape[1] == 1 else array[..., 0]
    if array.ndim != 3 or array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"expected a label or a mask for each sample, got the shape {given}")
    values = np.unique(array)
    if (values != values.astype(np.int64)).any():
        raise ValueError(f"expected masks of whole numbers, but {source} has others")
    classes = _classes(set(values.astype(np.int64).tolist()), source)

    def take(indices: Sequence[int]) -> Array:
        return _positions(array[list(indices)].astype(np.int64), classes)

    return Masks(list(map(str, classes)), (array.shape[1], array.shape[2]), take)


def file_masks(paths: Sequence[str], size: tuple[int, int], source: str) -> Masks:
    """Masks of indices, of shades of grey or of colours, stretched to `size`."""
    in_colour = any(_is_in_colour(path) for path in paths)
    found = [set(np.unique(_stored(path, in_colour)).tolist()) for path in paths]
    values = set().union(*found)
    if in_colour and len(values) > _MOST_COLOURS:
        raise _blended(source, len(values))
    if values == {0, 1, _WHITE} and not any({1, _WHITE} <= each for each in found):
        one, white = (
            next(p for p, x in zip(paths, found, strict=True) if n in x) for n in (1, 255)
        )
        raise ValueError(f"{one} marks with 1 and {white} with 255; use one value in all masks")
    classes = sorted(values) if in_colour else _classes(values, source)

    @lru_cache(_CACHED_PIXELS // (size[0] * size[1]))
    def mask(index: int) -> Array:
        stored = _stored(paths[index], in_colour)
        rows, columns = (
            (2 * np.arange(n) + 1) * m // (2 * n) for n, m in zip(size, stored.shape, strict=True)
        )
        return _positions(stored[rows[:, None], columns], classes).astype(np.int16)

    names = [f"#{value:06x}" if in_colour else str(value) for value in classes]
    return Masks(names, size, lambda indices: np.stack(list(map(mask, indices))).astype(np.int64))


def _is_in_colour(path: str) -> bool:
    image = open_image(path)
    return len(image.getbands()) > 2 and bool(np.ptp(np.asarray(image.convert("RGB")), 2).any())


def _stored(path: str, in_colour: bool) -> Array:
    image = open_image(path)
    if in_colour:
        colours: Array = np.asarray(image.convert("RGB"), np.int64) @ np.array([1 << 16, 1 << 8, 1])
        return colours
    values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if image.mode == "P":
        # A palette of greys is a way to store them. One of colours only shows the indices.
        colours = np.asarray(image.convert("RGB"))
        if not np.ptp(colours, 2).any() and len(np.unique(colours)) == len(np.unique(values)):
            values = colours
    if values.ndim == 3:
        is_drawn_in_alpha = "A" in image.mode and not np.ptp(values[..., 0])
        values = values[..., -1 if is_drawn_in_alpha and values[..., -1].min() < _WHITE else 0]
    if (values != values.astype(np.int64)).any():
        raise ValueError(f"{path}: expected a mask of whole numbers, got fractions")
    return values.astype(np.int64)


def _classes(values: set[int], source: str) -> list[int]:
    """Beside small indices, 255 marks pixels that have no label, and so does a negative value."""
    others = sorted(value for value in values if value >= 0 and value != _WHITE)
    if len(others) > _MOST_SHADES and _HIGHEST_INDEX < others[-1] < _WHITE:
        raise _blended(source, len(values))
    if _WHITE in values and len(others) > 1 and others[-1] < max(_MOST_SHADES, 2 * len(others)):
        message = f"pixels of 255 in {source} count as having no label, beside the classes {others}"
        warnings.warn(message, stacklevel=1)
        return others
    return sorted(value for value in values if value >= 0)


def _blended(source: str, count: int) -> ValueError:
    return ValueError(
        f"expected one value for each class, but {source} has {count}; masks that were saved as "
        "JPEG or resized smoothly blend their classes, so save them as PNG with hard edges"
    )


def _positions(values: Array, classes: Sequence[int]) -> Array:
    return np.where(np.isin(values, classes), np.searchsorted(classes, values), IGNORED)
