"""Data in folders of images: by class, beside their masks, or with no labels."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tynx.extend.data import class_folders, find_images, open_image
from tynx_onnx._commands.data.labels import Labels
from tynx_onnx._commands.data.masks import file_masks
from tynx_onnx._commands.data.pictures import USUAL_SIDE, Pictures, pictures_for
from tynx_onnx._commands.data.samples import Data, Wanted, listing_digest
from tynx_onnx._commands.text import shape_text

_IMAGES = re.compile(r"(images?|imgs?|photos?|inputs?|jpegimages)", re.I)
_MASKS = re.compile(r"(masks?|labels?|annotations?|targets?|gt|segmentation(class|s)?)", re.I)
_MASK_MARK = re.compile(r"^(mask|seg|label|gt)[_ -]|[_ .-](mask|seg|segmentation|label|gt)$", re.I)
_IMAGE_MARK = re.compile(r"^(image|img)[_ -]|[_ .-](image|img)$", re.I)
_LARGEST_KEPT_SIDE = 512


def from_folder(arguments: argparse.Namespace, wanted: Wanted) -> Data:
    root = Path(arguments.data)
    pictures = require_pictures(arguments, wanted)
    parts = [
        [entry for entry in sorted(root.iterdir()) if entry.is_dir() and name.fullmatch(entry.name)]
        for name in (_IMAGES, _MASKS)
    ]
    has_masks = all(len(found) == 1 for found in parts)
    if wanted.output is None:
        return from_images(find_images(parts[0][0] if has_masks else root), root, pictures)
    is_dense = len(wanted.output.shape) != 2 and 1 not in wanted.output.shape[2:3]
    if has_masks and wanted.task in (None, "segmentation"):
        images, masks = (_by_name(find_images(folder), folder) for (folder,) in parts)
        if wanted.task or is_dense or images.keys() == masks.keys():
            return _with_masks(images, masks, arguments, wanted)
    elif wanted.task == "segmentation" or (
        wanted.task is None and is_dense and not any(map(Path.is_dir, root.iterdir()))
    ):
        paths = find_images(root)
        marked = [path for path in paths if _MASK_MARK.search(Path(path).stem)]
        if not marked:
            raise ValueError(
                f"{root}: expected the folders images and masks, or x.png and x_mask.png"
            )
        images = _by_name(sorted(set(paths) - set(marked)), root)
        return _with_masks(images, _by_name(marked, root), arguments, wanted)
    samples = [(path, name) for name in class_folders(root) for path in find_images(root / name)]
    data = from_images([path for path, _ in samples], root, pictures)
    data.labels = Labels(f"the folders of {root}", words=[name for _, name in samples])
    return data


def require_pictures(
    arguments: argparse.Namespace, wanted: Wanted, usual: Sequence[int] = (USUAL_SIDE,)
) -> Pictures:
    inputs = wanted.inputs
    pictures = pictures_for(inputs[0], arguments, usual) if len(inputs) == 1 else None
    if pictures is None:
        taken = ", ".join(f"{info.name} {shape_text(info.shape)}" for info in inputs)
        raise ValueError(f"{arguments.data!r} is a folder of images, but the model takes {taken}")
    return pictures


def from_images(paths: Sequence[str], root: Path, pictures: Pictures, *, crop: bool = True) -> Data:
    steps = pictures.described(scaled=True) + ", stretched" * (not crop)
    rows = pictures.reader(paths, crop=crop)
    return Data(len(paths), rows, listing_digest(paths, root), preprocessing=steps)


def _by_name(paths: Sequence[str], folder: Path) -> dict[str, str]:
    """By what an image's name and its mask's have in common."""
    named: dict[str, str] = {}
    for path in paths:
        place = Path(os.path.relpath(path, folder))
        stem = _IMAGE_MARK.sub("", _MASK_MARK.sub("", place.stem))
        if (other := named.setdefault(str(place.parent / stem).casefold(), path)) != path:
            raise ValueError(f"{other} and {path} have one name, so masks cannot be paired by it")
    return named


def _with_masks(
    images: dict[str, str], masks: dict[str, str], arguments: argparse.Namespace, wanted: Wanted
) -> Data:
    for have, lack, missing in ((images, masks, "mask"), (masks, images, "image")):
        if alone := [path for name, path in have.items() if name not in lack]:
            more = f", nor do {len(alone) - 1} more" * (len(alone) > 1)
            raise ValueError(f"{alone[0]} has no {missing} of the same name{more}")
    root, sizes = Path(arguments.data), set()
    for name, path in images.items():
        (width, height), (mask_width, mask_height) = (
            open_image(x).size for x in (path, masks[name])
        )
        if abs(width * mask_height / (height * mask_width) - 1) > 0.05:
            raise ValueError(
                f"{path} is {width}x{height}, but its mask is {mask_width}x{mask_height}; "
                "is one of them turned or cropped?"
            )
        sizes.add((height, width))
    keeps_size = len(sizes) == 1 and max(*sizes.copy().pop()) <= _LARGEST_KEPT_SIDE
    pictures = require_pictures(arguments, wanted, sizes.pop() if keeps_size else (USUAL_SIDE,))
    data = from_images(list(images.values()), root, pictures, crop=False)
    mask_paths = [masks[name] for name in images]
    data.masks = file_masks(mask_paths, pictures.size, f"the masks of {root}")
    data.fingerprint += listing_digest(mask_paths, root)
    return data
