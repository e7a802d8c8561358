"""Folders of images, one for each class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

import tynx
from tynx import Tensor
from tynx._files import PathLike
from tynx.utils.data.dataset import Dataset

_SUFFIXES = (
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _images_in(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(filter(_is_visible, folders))
        for name in sorted(filter(_is_visible, names)):
            if name.lower().endswith(_SUFFIXES):
                yield os.path.join(parent, name)


class ImageFolder(Dataset[tuple[Any, Any]]):
    """Images under `root/<class>/`, with the classes numbered in sorted order. Needs Pillow.

    A sample is a float32 (channels, height, width) tensor and its class. The image is turned as its
    EXIF says, resized and cropped at the centre to `size`, scaled to [0, 1], normalised by `mean`
    and `std`, and last given to `transform`. `classes` fixes the numbering, as for a validation
    folder.
    """

    def __init__(
        self,
        root: PathLike,
        transform: Callable[[Tensor], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        size: int | tuple[int, int] | None = None,
        mode: Literal["RGB", "L"] = "RGB",
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        classes: Sequence[str] | None = None,
    ) -> None:
        try:
            import PIL.Image  # noqa: F401
        except ImportError as error:
            raise ImportError("ImageFolder needs Pillow: pip install pillow") from error
        if mode not in ("RGB", "L"):
            raise ValueError(f'ImageFolder: expected the mode "RGB" or "L", got {mode!r}')
        self._mean, self._std = (np.array(x, np.float32).reshape(-1, 1, 1) for x in (mean, std))
        if {len(self._mean), len(self._std)} - {1, len(mode)} or not self._std.all():
            raise ValueError(
                f"ImageFolder: expected 1 or {len(mode)} values for mean and a nonzero std; "
                f"got {mean} and {std}"
            )
        self.root, self._mode = Path(root), mode
        self.transform, self.target_transform = transform, target_transform
        self._size = (size, size) if isinstance(size, int) else size
        found = sorted(x.name for x in self.root.iterdir() if x.is_dir() and _is_visible(x.name))
        if not found:
            raise FileNotFoundError(f"{self.root}: expected a folder for each class, got none")
        self.classes = found if classes is None else list(classes)
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}
        self.samples: list[tuple[str, int]] = []
        for name in found:
            if name not in self.class_to_idx:
                raise ValueError(
                    f"{self.root}: expected classes among {self.classes}, got {name!r}"
                )
            if not (paths := list(_images_in(self.root / name))):
                raise FileNotFoundError(
                    f"{self.root / name}: expected images ({', '.join(_SUFFIXES)}), got none"
                )
            self.samples += [(path, self.class_to_idx[name]) for path in paths]
        self.targets = [target for _, target in self.samples]

    def _decoded(self, path: str) -> Tensor:
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert(self._mode)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path}: cannot read the image: {error}") from error
        if self._size is not None:
            height, width = self._size
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
        return tynx.from_numpy((pixels / 255 - self._mean) / self._std)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        image = self._decoded(path)
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(target) if self.target_transform else target,
        )

    def __len__(self) -> int:
        return len(self.samples)
