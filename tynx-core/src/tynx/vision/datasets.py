"""Datasets whose `transform` gets a PIL image, as in torchvision. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tynx
from tynx._files import PathLike
from tynx._saving.pytorch_files import read_plain
from tynx.utils import data
from tynx.vision.transforms._pixels import Image, to_pil_image

__all__ = ["CIFAR10", "MNIST", "FakeData", "FashionMNIST", "ImageFolder"]

_Transform = Callable[[Any], Any] | None


class ImageFolder(data.ImageFolder):
    """RGB images under `root/<class>/`, with the classes numbered in sorted order."""

    def __init__(
        self, root: PathLike, transform: _Transform = None, target_transform: _Transform = None
    ) -> None:
        super().__init__(root, transform, target_transform)
        self.imgs = self.samples

    def _decoded(self, path: str) -> Image:
        return self._picture(path)


class _Pictures(data.Dataset[tuple[Any, Any]]):
    transform: _Transform
    target_transform: _Transform

    def _sample(self, pixels: Any, target: int) -> tuple[Any, Any]:
        image = to_pil_image(pixels)
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(target) if self.target_transform else target,
        )


class MNIST(_Pictures):
    """The digits in `root/MNIST/raw`, gzipped or not. They must be there, even with `download`."""

    _SOURCE = "https://ossci-datasets.s3.amazonaws.com/mnist"
    classes: Sequence[str] = tuple(
        f"{digit} - {word}"
        for digit, word in enumerate(
            ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
        )
    )

    def __init__(
        self,
        root: PathLike,
        train: bool = True,
        transform: _Transform = None,
        target_transform: _Transform = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = Path(root).expanduser(), train
        self.transform, self.target_transform = transform, target_transform
        names = (
            f"{'train' if train else 't10k'}-{x}-ubyte" for x in ("images-idx3", "labels-idx1")
        )
        pixels, labels = data.IDXDataset(*map(self._found, names)).arrays
        self.data, self.targets = tynx.tensor(pixels[:, 0], device="cpu"), tynx.tensor(labels)

    def _found(self, name: str) -> Path:
        folder = self.root / type(self).__name__ / "raw"
        for path in (folder / name, folder / f"{name}.gz"):
            if path.is_file():
                return path
        raise FileNotFoundError(
            f"tynx downloads nothing: save {self._SOURCE}/{name}.gz in {folder}"
        )

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._sample(self.data[index], int(self.targets[index]))

    def __len__(self) -> int:
        return len(self.data)


class FashionMNIST(MNIST):
    """The clothes in `root/FashionMNIST/raw`, in MNIST's format."""

    _SOURCE = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    classes = (
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    )


class CIFAR10(_Pictures):
    """The photos in `root/cifar-10-batches-py`. Its pickles are read as data, and never run."""

    def __init__(
        self,
        root: PathLike,
        train: bool = True,
        transform: _Transform = None,
        target_transform: _Transform = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = Path(root).expanduser(), train
        self.transform, self.target_transform = transform, target_transform
        names = [f"data_batch_{number}" for number in range(1, 6)] if train else ["test_batch"]
        batches = list(map(self._read, names))
        pixels = np.concatenate([batch["data"] for batch in batches])
        self.data = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        self.targets = [label for batch in batches for label in batch["labels"]]
        self.classes = self._read("batches.meta")["label_names"]

    def _read(self, name: str) -> Any:
        path = self.root / "cifar-10-batches-py" / name
        if not path.is_file():
            raise FileNotFoundError(
                f"expected {path}; tynx downloads nothing, so unpack "
                f"https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz in {self.root}"
            )
        try:
            return read_plain(path.read_bytes())
        except tynx.CheckpointError as error:
            raise ValueError(f"cannot read {path}: {error}") from None

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._sample(self.data[index], self.targets[index])

    def __len__(self) -> int:
        return len(self.data)


class FakeData(_Pictures):
    """Noise with random classes. An index always gives the same sample."""

    def __init__(
        self,
        size: int = 1000,
        image_size: tuple[int, int, int] = (3, 224, 224),
        num_classes: int = 10,
        transform: _Transform = None,
        target_transform: _Transform = None,
        random_offset: int = 0,
    ) -> None:
        self.size, self.image_size, self.num_classes = size, image_size, num_classes
        self.transform, self.target_transform = transform, target_transform
        self.random_offset = random_offset

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        random = np.random.default_rng(range(self.size)[index] + self.random_offset)
        channels, *extent = self.image_size
        pixels = random.integers(256, size=(*extent, channels), dtype=np.uint8)
        return self._sample(pixels, int(random.integers(self.num_classes)))

    def __len__(self) -> int:
        return self.size
