"""Folders of images, one for each class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

import tynx
from tynx import Tensor
from tynx._files import PathLike
from tynx.utils.data._image_files import class_folders, find_images, read_image, read_picture
from tynx.utils.data.dataset import Dataset


class ImageFolder(Dataset[tuple[Any, Any]]):
    """Images under `root/<class>/`, with the classes numbered in sorted order. Needs Pillow.

    A sample is a float32 (channels, height, width) tensor and its class. The image is turned as its
    EXIF says, resized and cropped at the centre to `size`, scaled to [0, 1], normalised by `mean`
    and `std`, and last given to `transform`. `classes` fixes the numbering, as for a validation
    folder. Files that are skipped are named in a warning.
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
        found = class_folders(self.root)
        self.classes = found if classes is None else list(classes)
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}
        self.samples: list[tuple[str, int]] = []
        for name in found:
            if name not in self.class_to_idx:
                raise ValueError(
                    f"{self.root}: expected classes among {self.classes}, got {name!r}"
                )
            self.samples += [(x, self.class_to_idx[name]) for x in find_images(self.root / name)]
        self.targets = [target for _, target in self.samples]

    def _picture(self, path: str) -> Any:
        return read_picture(path, self._mode)

    def _decoded(self, path: str) -> Tensor:
        return tynx.from_numpy((read_image(path, self._mode, self._size) - self._mean) / self._std)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        image = self._decoded(path)
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(target) if self.target_transform else target,
        )

    def __len__(self) -> int:
        return len(self.samples)
