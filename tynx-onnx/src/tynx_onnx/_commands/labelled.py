"""Labelled data from a folder, an .npz or a CSV, in the form that a model takes."""

from __future__ import annotations

import argparse
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tynx
from tynx.extend.data import Table
from tynx.utils.data import CSVDataset, ImageFolder
from tynx_onnx._commands.feeds import Array, as_declared, read_arrays
from tynx_onnx._commands.text import shape_text
from tynx_onnx._ir.interface import ValueInfo

_LABEL_KEYS = ("y", "label", "labels", "target", "targets", "y_train", "train_labels", "arr_1")
_INPUT_KEYS = ("x", "images", "features", "inputs", "data", "x_train", "train_images", "arr_0")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_USUAL_SIDE = 224
_CACHED_PIXELS = 1 << 27


@dataclass
class Labelled:
    rows: Callable[[Sequence[int]], list[Array]]
    """The model's inputs for some samples."""
    labels: Array
    """Each sample's position in `classes`."""
    classes: list[str]
    fingerprint: str
    preprocessing: str = ""
    """What is done to an image, and so must be done to those that the tuned model gets."""


class _Pictures(NamedTuple):
    """How a model takes images."""

    info: ValueInfo
    channels: int
    size: tuple[int, int]
    channels_last: bool
    mean: Array
    std: Array

    def __call__(self, pixels: Array) -> Array:
        """From `[n, 1 or 3, h, w]`, with bytes scaled to [0, 1]."""
        if pixels.shape[1] == 3 and self.channels == 1:
            pixels = np.einsum("nchw,c->nhw", pixels, _LUMA)[:, None]
        if pixels.shape[2:] != self.size:
            resize = tynx.nn.functional.interpolate
            pixels = resize(tynx.from_numpy(pixels), self.size, mode="bilinear").numpy()
        pixels = np.broadcast_to(pixels, (len(pixels), self.channels, *self.size))
        pixels = (pixels - self.mean) / self.std
        pixels = np.round(pixels * 255) if self.info.dtype == "uint8" else pixels
        pixels = pixels.transpose(0, 2, 3, 1) if self.channels_last else pixels
        shape = {2: (-1,), 3: self.size}.get(len(self.info.shape), pixels.shape[1:])
        return as_declared(pixels.reshape(len(pixels), *shape), self.info)

    def described(self, scaled: bool) -> str:
        steps = [f"{'RGB' if self.channels == 3 else 'grey'}, {self.size[0]}x{self.size[1]}"]
        steps += ["scaled to [0, 1]"] * (scaled and self.info.dtype != "uint8")
        for verb, values, neutral in (("minus", self.mean, 0), ("over", self.std, 1)):
            if (values != neutral).any():
                steps.append(f"{verb} {','.join(f'{value:g}' for value in values.flat)}")
        return ", ".join(steps)


def _pictures(info: ValueInfo, arguments: argparse.Namespace) -> _Pictures | None:
    sizes = [size if isinstance(size, int) else 0 for size in info.shape[1:]]
    channels_last = len(sizes) == 3 and sizes[0] not in (1, 3) and sizes[2] in (1, 3)
    if len(sizes) == 1 and sizes[0] and math.isqrt(sizes[0]) ** 2 == sizes[0]:
        sizes = [math.isqrt(sizes[0])] * 2
    channels, *sides = sizes[2:] + sizes[:2] if channels_last else [1, *sizes][-3:]
    if len(sizes) not in (2, 3) or channels not in (0, 1, 3):
        return None
    asked = arguments.image_size or [_USUAL_SIDE]
    size = sides[0] or asked[0], sides[1] or asked[-1]
    if arguments.image_size and (len(asked) > 2 or size != (asked[0], asked[-1])):
        raise ValueError(f"--image-size: the model takes {shape_text(info.shape)}, got {asked}")
    channels = channels or 3
    for option, values in (("--mean", arguments.mean), ("--std", arguments.std)):
        if values and len(values) not in (1, channels):
            raise ValueError(f"{option}: expected 1 value or {channels}, got {len(values)}")
    given = arguments.mean or [0], arguments.std or [1]
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in given)
    return _Pictures(info, channels, size, channels_last, mean, std)


def read_labelled(arguments: argparse.Namespace, inputs: Sequence[ValueInfo]) -> Labelled:
    path = Path(arguments.data)
    expected = "expected a folder of images by class, an .npz or a CSV"
    if path.is_dir():
        return _from_folder(path, inputs, arguments)
    if not path.is_file():
        raise FileNotFoundError(f"{expected}, but {arguments.data!r} does not exist")
    if path.suffix.lower() == ".npz":
        arrays, labels = _from_npz(arguments, inputs)
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        arrays, labels = _from_csv(arguments, inputs)
    else:
        raise ValueError(f"{expected}, got {arguments.data!r}")
    classes, positions = _numbered(labels)
    for info, array in zip(inputs, arrays, strict=True):
        if array.dtype.kind not in "biuf":
            raise ValueError(f"expected numbers for the input {info.name!r}, got {array.dtype}")
        if array.shape[:1] != positions.shape:
            raise ValueError(
                f"expected a sample of {info.name!r} for each of {len(positions)} labels, got the "
                f"shape {list(array.shape)}"
            )
        if not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
            raise ValueError(f"sample {finite.argmin()} of {info.name!r} has a NaN or an infinity")
    fitted = [_fitted(array, info, arguments) for info, array in zip(inputs, arrays, strict=True)]
    return Labelled(
        lambda indices: [take(indices) for take, _ in fitted],
        positions,
        classes,
        file_digest(path),
        "".join(description for _, description in fitted),
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _from_folder(
    path: Path, inputs: Sequence[ValueInfo], arguments: argparse.Namespace
) -> Labelled:
    pictures = _pictures(inputs[0], arguments) if len(inputs) == 1 else None
    if pictures is None:
        taken = ", ".join(f"{info.name} {shape_text(info.shape)}" for info in inputs)
        raise ValueError(f"{str(path)!r} is a folder of images, but the model takes {taken}")
    folder = ImageFolder(path, size=pictures.size, mode="RGB" if pictures.channels == 3 else "L")
    names = np.array(folder.classes)[folder.targets]
    is_numbered = all(name.isdecimal() and name == str(int(name)) for name in folder.classes)
    classes, labels = _numbered(names.astype(np.int64) if is_numbered else names)
    decoded: dict[int, Array] = {}
    room = _CACHED_PIXELS // (pictures.channels * math.prod(pictures.size))

    def image(index: int) -> Array:
        pixels = decoded[index] if index in decoded else folder[index][0].numpy()
        if len(decoded) < room:
            decoded[index] = pixels
        return pixels

    listing = [(os.path.relpath(name, path), os.path.getsize(name)) for name, _ in folder.samples]
    return Labelled(
        lambda indices: [pictures(np.stack(list(map(image, indices))))],
        labels,
        classes,
        hashlib.sha256(ascii(listing).encode()).hexdigest(),
        pictures.described(scaled=True),
    )


def _from_npz(
    arguments: argparse.Namespace, inputs: Sequence[ValueInfo]
) -> tuple[list[Array], Array]:
    arrays = read_arrays(arguments.data)
    if not isinstance(arrays, dict):
        raise ValueError(f"expected inputs and labels, but {arguments.data!r} holds one array")
    by_lowercase, names = {key.lower(): key for key in arrays}, [info.name for info in inputs]
    usual = (by_lowercase[key] for key in _LABEL_KEYS if key in by_lowercase and key not in names)
    label = arguments.label or next(usual, None)
    if label not in arrays:
        wanted = repr(label) if label else "labels called y, labels or target, or named by --label"
        raise ValueError(f"{arguments.data}: expected {wanted}; it has {list(arrays)}")
    others = [key for key in arrays if key != label]
    if len(names) == 1 and names[0] not in others:
        known = [by_lowercase[key] for key in _INPUT_KEYS if key in by_lowercase]
        names = others if len(others) == 1 else known[:1] or names
    if not set(names) <= set(others):
        raise ValueError(f"{arguments.data}: expected the arrays {names}; it has {list(arrays)}")
    return [arrays[name] for name in names], arrays[label]


def _from_csv(
    arguments: argparse.Namespace, inputs: Sequence[ValueInfo]
) -> tuple[list[Array], Array]:
    if len(inputs) != 1:
        raise ValueError(f"a CSV gives one input, but the model takes {len(inputs)}; use an .npz")
    label = arguments.label
    if label is None:
        label = _label_column(arguments.data)
    table = CSVDataset(arguments.data, int(label) if str(label).lstrip("-").isdecimal() else label)
    features, targets = table.arrays
    return [features], np.array(table.classes)[targets] if table.classes else targets


def _label_column(path: str) -> str | int:
    """The column that has a usual name for labels, or else the last."""
    table = Table.from_csv(path)
    usual = (name for name in table.names if name.lower() in ("label", "class", "target"))
    return next(usual, -1)


def _numbered(labels: Array) -> tuple[list[str], Array]:
    """The distinct labels in order, and each sample's position among them."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or not labels.size:
        raise ValueError(f"expected one label for each sample, got the shape {list(labels.shape)}")
    if labels.dtype.kind == "f":
        for odd in labels[~np.isfinite(labels) | (labels != np.round(labels))]:
            raise ValueError(f"expected classes as labels, got the number {odd:g}; see --label")
    labels = labels.astype(np.int64 if labels.dtype.kind in "biuf" else str)
    classes, positions = np.unique(labels, return_inverse=True)
    return [str(each) for each in classes.tolist()], positions.astype(np.int64)


def _fitted(
    array: Array, info: ValueInfo, arguments: argparse.Namespace
) -> tuple[Callable[[Sequence[int]], Array], str]:
    """A function from positions to a batch of this input, and what it does to images."""
    wanted = info.shape[1:]
    fixed = [size for size in wanted if isinstance(size, int)]
    fits = not info._has_shape or info._fits([fixed_batch(info) or 1, *array.shape[1:]])
    is_flat = 2 in (array.ndim, len(info.shape))
    if not fits and is_flat and fixed == wanted and math.prod(fixed) == array[0].size:
        array, fits = array.reshape(-1, *fixed), True
    is_bytes = array.dtype == np.uint8 and info.dtype != "uint8" and array.ndim > 2
    if fits and not (is_bytes or arguments.mean or arguments.std or arguments.image_size):
        return lambda indices: as_declared(array[list(indices)], info), ""

    pictures = _pictures(info, arguments)
    images = array[:, None] if array.ndim == 3 else array
    if array.ndim == 2 and len(wanted) > 1 and math.isqrt(array.shape[1]) ** 2 == array.shape[1]:
        images = array.reshape(len(array), 1, math.isqrt(array.shape[1]), -1)
    elif array.ndim == 4 and array.shape[1] not in (1, 3):
        images = array.transpose(0, 3, 1, 2)
    # Only what is plainly a picture is resized: 16 features are not a 4×4 image of 25.
    is_picture = images.ndim == 4 and images.shape[1] in (1, 3) and (fits or len(wanted) == 3)
    if pictures is None or not is_picture:
        problem = "only images can be normalised or resized" if fits else "they differ"
        raise ValueError(
            f"the model's input {info.name!r} takes samples of shape {shape_text(wanted)}, the "
            f"data has {list(array.shape[1:])}, and {problem}"
        )
    scale = np.float32(255 if array.dtype == np.uint8 else 1)

    def take(indices: Sequence[int]) -> Array:
        return pictures(images[list(indices)].astype(np.float32) / scale)

    return take, pictures.described(scaled=array.dtype == np.uint8)


def fixed_batch(info: ValueInfo) -> int | None:
    return info.shape[0] if info.shape and isinstance(info.shape[0], int) else None
