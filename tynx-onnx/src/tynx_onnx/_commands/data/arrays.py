"""Data in NumPy's files, and any arrays fitted to a model's inputs."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tynx_onnx._commands.data.labels import array_labels
from tynx_onnx._commands.data.masks import array_masks
from tynx_onnx._commands.data.pictures import USUAL_SIDE, pictures_for
from tynx_onnx._commands.data.samples import Data, Wanted, fixed_batch
from tynx_onnx._commands.feeds import Array, as_declared, read_arrays
from tynx_onnx._commands.runs import file_digest
from tynx_onnx._commands.text import shape_text
from tynx_onnx._ir.interface import ValueInfo

_LABEL_KEYS = (
    *("y", "label", "labels", "target", "targets", "y_train", "train_labels", "arr_1"),
    *("masks", "mask"),
)
_INPUT_KEYS = ("x", "images", "features", "inputs", "data", "x_train", "train_images", "arr_0")


def from_numpy_file(arguments: argparse.Namespace, wanted: Wanted) -> Data:
    arrays, path = read_arrays(arguments.data), arguments.data
    if not isinstance(arrays, dict):
        if wanted.output is not None:
            raise ValueError(f"expected inputs and labels, but {path!r} holds one array")
        arrays = {"x": arrays}
    by_lowercase, names = {key.lower(): key for key in arrays}, [x.name for x in wanted.inputs]
    usual = (by_lowercase[key] for key in _LABEL_KEYS if key in by_lowercase and key not in names)
    label = arguments.label or next(usual, None)
    if label not in arrays and (label or wanted.output is not None):
        asked = repr(label) if label else "labels called y, labels or target, or named by --label"
        raise ValueError(f"{path}: expected {asked}; it has {list(arrays)}")
    others = [key for key in arrays if key != label]
    if arguments.features and len(names := arguments.features.split(",")) != len(wanted.inputs):
        raise ValueError(f"--features: expected {len(wanted.inputs)} arrays, got {names}")
    if len(names) == 1 and names[0] not in others and not arguments.features:
        known = [by_lowercase[key] for key in _INPUT_KEYS if key in by_lowercase]
        names = others if len(others) == 1 else known[:1] or names
    if not set(names) <= set(others):
        raise ValueError(f"{path}: expected the arrays {names}; it has {list(arrays)}")
    inputs = [arrays[name] for name in names]
    if wanted.output is None or label is None:
        return from_arrays(inputs, arguments, wanted.inputs)
    targets, source = arrays[label], f"the array {label!r}"
    if targets.ndim > 2:
        masks = array_masks(targets, source)
        data = from_arrays(inputs, arguments, wanted.inputs, len(targets), masks.size)
        data.masks = masks
    else:
        labels = array_labels(targets, source)
        data = from_arrays(inputs, arguments, wanted.inputs, len(targets))
        data.labels = labels
    return data


def from_arrays(
    arrays: Sequence[Array],
    arguments: argparse.Namespace,
    inputs: Sequence[ValueInfo],
    labels: int | None = None,
    image_size: Sequence[int] = (USUAL_SIDE,),
) -> Data:
    """An array for each input. `labels` is how many samples there must be."""
    count = len(np.atleast_1d(arrays[0])) if labels is None else labels
    for info, array in zip(inputs, arrays, strict=True):
        if array.dtype.kind not in "biuf":
            raise ValueError(f"expected numbers for the input {info.name!r}, got {array.dtype}")
        if array.shape[:1] != (count,) or not count:
            each = f"each of {count} labels" if labels else f"each of {count or 'some'} rows"
            raise ValueError(
                f"expected a sample of {info.name!r} for {each}, got the shape {list(array.shape)}"
            )
        if not (finite := np.isfinite(array).reshape(count, -1).all(1)).all():
            raise ValueError(f"sample {finite.argmin()} of {info.name!r} has a NaN or an infinity")
    pairs = zip(inputs, arrays, strict=True)
    fitted = [_fitted(array, info, arguments, image_size) for info, array in pairs]
    return Data(
        count,
        lambda indices: [take(indices) for take, _ in fitted],
        file_digest(Path(arguments.data)),
        preprocessing="".join(description for _, description in fitted),
    )


def _fitted(
    array: Array, info: ValueInfo, arguments: argparse.Namespace, usual: Sequence[int]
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

    pictures = pictures_for(info, arguments, usual)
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
