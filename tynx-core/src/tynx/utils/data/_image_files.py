"""Finding image files, and decoding one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx._files import PathLike
from tynx.utils.data._text import warn

_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpg", ".jxl", ".pbm", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga"),
    *(".tif", ".tiff", ".webp"),
)
# What lies beside photos and is none. Anything else that is skipped may be one, and is said.
_COMPANIONS = (
    *(".aae", ".csv", ".db", ".html", ".ini", ".json", ".jsonl", ".log", ".md", ".py", ".tsv"),
    *(".txt", ".xml", ".xmp", ".yaml", ".yml", "license", "readme", "icon\r", ":zone.identifier"),
)
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_WHITE_16, _WHITE_12, _WHITE_8 = 65535, 4095, 255


def _readable_suffixes() -> tuple[str, ...]:
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("reading images needs Pillow: pip install pillow") from error
    return (".jfif", *(each for each in _SUFFIXES if each in Image.registered_extensions()))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _may_be_image(path: Path) -> bool:
    name = path.name.lower()
    if _is_visible(name):
        return not name.endswith(_COMPANIONS)
    return name.endswith(_SUFFIXES) and not name.startswith("._")


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links to folders are followed, but for those that lead back up."""
    above = (*above, folder.resolve())
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    folders = {entry: entry.resolve() for entry in entries if entry.is_dir()}
    yield from (entry for entry in entries if entry not in folders)
    for entry, real in folders.items():
        if _is_visible(entry.name) and not any(each.is_relative_to(real) for each in above):
            yield from _files_in(entry, above)


def _listed(paths: Sequence[Path]) -> str:
    names = ", ".join(repr(path.name) for path in paths[:3]) + ", ..." * (len(paths) > 3)
    return f"{len(paths)} file{'s' * (len(paths) > 1)} ({names})"


def find_images(folder: PathLike) -> list[str]:
    """The images in a folder and below it, in order. What is skipped is named in a warning."""
    suffixes = _readable_suffixes()
    images, skipped = [], []
    for path in _files_in(Path(folder)):
        if _is_visible(path.name) and path.name.lower().endswith(suffixes):
            images.append(str(path))
        elif _may_be_image(path):
            skipped.append(path)
    cause = f"{_listed(skipped)}: hidden, or not of a kind that Pillow reads here"
    if not images:
        expected = f"{os.fspath(folder)}: expected images ({', '.join(sorted(set(suffixes)))})"
        raise FileNotFoundError(f"{expected}, got {f'only {cause}' if skipped else 'none'}")
    if skipped:
        warn(f"{os.fspath(folder)}: skipped {cause}; convert any photos to PNG or JPEG")
    return images


def class_folders(root: PathLike) -> list[str]:
    """The names of the folders in `root`, sorted. Images beside them are named in a warning."""
    entries = sorted(Path(root).iterdir(), key=lambda entry: entry.name)
    found = [entry.name for entry in entries if entry.is_dir() and _is_visible(entry.name)]
    if not found:
        raise FileNotFoundError(f"{os.fspath(root)}: expected a folder for each class, got none")
    if _SPLITS.issuperset(map(str.lower, found)):
        advice = f"to read the classes of one, name it, as in {Path(root, found[0])}"
        warn(f"{os.fspath(root)}: {found} are read as classes, but look like splits; {advice}")
    files = [entry for entry in entries if not entry.is_dir() and _may_be_image(entry)]
    if loose := [x for x in files if x.name.lower().endswith(_SUFFIXES) or not x.exists()]:
        warn(f"{os.fspath(root)}: skipped {_listed(loose)}: images in no class, or broken links")
    return found


def open_image(path: PathLike) -> Any:
    """A Pillow image as it is stored, but turned as its EXIF says."""
    _readable_suffixes()
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            # A camera's MPO holds a preview or a second view, not another photo.
            pages = getattr(file, "n_frames", 1) if file.format != "MPO" else 1
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{os.fspath(path)}: cannot read the image: {error}") from error
    if pages > 1:
        warn(f"{os.fspath(path)}: only the first of its {pages} frames or pages is read")
    return image


def read_image(
    path: PathLike,
    mode: Literal["RGB", "L"] = "RGB",
    size: tuple[int, int] | None = None,
    *,
    crop: bool = True,
) -> NDArray[np.float32]:
    """An image as `(channels, height, width)` in [0, 1], with white behind what is transparent.

    It is resized to `size`, and cropped at the centre unless `crop` is false, which stretches it.
    """
    image, white = _opaque(path, mode)
    from PIL import Image, ImageOps

    if size is not None:
        resize = ImageOps.fit if crop else Image.Image.resize
        image = resize(image, size[::-1], Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / np.float32(white)
    return pixels if len(pixels) == len(mode) else pixels.repeat(len(mode), 0)


def read_picture(path: PathLike, mode: str) -> Any:
    """What `read_image` gives, as a Pillow image of bytes in its own size."""
    image, white = _opaque(path, mode)
    if image.mode == "F":
        image = image.point(lambda value: value * (_WHITE_8 / white) + 0.5)
    return image.convert(mode)


def _opaque(path: PathLike, mode: str) -> tuple[Any, float]:
    """An image in this mode, or as floats if it is deeper than a byte, and its value of white."""
    image = open_image(path)
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Pillow would clip these to bytes, not scale them.
        values = np.asarray(image, np.float32)
        return Image.fromarray(values), _white(path, values, image.mode == "F")
    try:
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        return image.convert(mode), _WHITE_8
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: cannot read the image: {error}") from error


def _white(path: PathLike, values: NDArray[np.float32], is_float: bool) -> float:
    """The value of white in a grey image that is deeper than a byte. Its file does not say."""
    low, high = float(values.min()), float(values.max())
    if is_float and low > -0.05 and high < 1.05:
        return 1.0
    if is_float and low >= 0 and _WHITE_8 / 16 < high <= _WHITE_8:
        return _WHITE_8
    if is_float or low < 0 or high > _WHITE_16:
        expected = "floats in [0, 1] or [0, 255]" if is_float else f"integers in [0, {_WHITE_16}]"
        raise ValueError(
            f"{os.fspath(path)}: expected {expected} as pixels, got {low:g} to {high:g}; scale them"
        )
    if 0 < high <= _WHITE_12:
        # By folder, so that a set of such images gives one warning.
        warn(
            f"{Path(path).parent}: a 16-bit image has no value above {_WHITE_12} of {_WHITE_16}, "
            "so it is read as nearly black; if it holds fewer bits, scale it up"
        )
    return _WHITE_16
