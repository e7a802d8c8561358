"""Datasets in IDX and .npz files."""

from __future__ import annotations

import gzip
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx._files import HEAD_BYTES, PathLike, looks_like
from tynx.utils.data.dataset import ArrayDataset

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def unpacked_bytes(path: PathLike) -> bytes:
    """A file's contents, unpacked if it is gzip."""
    data = Path(path).read_bytes()
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{os.fspath(path)}: the gzip archive is damaged: {error}") from None


def _wrong_kind(path: PathLike, expected: str, head: bytes) -> ValueError:
    kind = looks_like(head[:HEAD_BYTES]) or f"one that starts {head[:8]!r}"
    return ValueError(f"{os.fspath(path)}: expected {expected}, got {kind}")


def _read_idx(path: PathLike) -> NDArray[Any]:
    data = unpacked_bytes(path)
    if len(data) < 4 or data[:2] != bytes(2) or data[2] not in _IDX_TYPES or not 0 < data[3] <= 8:
        raise _wrong_kind(path, "an IDX file", data)
    dtype, start = np.dtype(_IDX_TYPES[data[2]]), 4 + 4 * data[3]
    shape = struct.unpack(f">{data[3]}I", data[4:start].ljust(start - 4, b"\0"))
    if len(data) != (size := start + math.prod(shape) * dtype.itemsize):
        raise ValueError(
            f"{os.fspath(path)}: expected {size} bytes for the shape {shape}, got {len(data)}"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape)


class IDXDataset(ArrayDataset):
    """Images and labels in MNIST's format, gzipped or not.

    A sample is a float32 image of shape (1, height, width), with bytes scaled to [0, 1], and an
    int64 label.
    """

    def __init__(self, images: PathLike, labels: PathLike) -> None:
        pixels, targets = _read_idx(images), _read_idx(labels)
        if pixels.ndim < 2 or targets.dtype.kind == "f":
            raise ValueError(
                f"IDXDataset: expected images and then integer labels, got {pixels.shape} "
                f"and then {targets.dtype.name} {targets.shape}"
            )
        super().__init__(pixels[:, None] if pixels.ndim == 3 else pixels, targets.astype(np.int64))

    def _rows(self, index: Any) -> Iterable[NDArray[Any]]:
        pixels, labels = super()._rows(index)
        scale = np.float32(255 if pixels.dtype == np.uint8 else 1)
        return pixels.astype(np.float32) / scale, labels


class NPZDataset(ArrayDataset):
    """The rows of the arrays in a .npz file: those named in `keys`, or all in the file's order.

    float64 narrows to float32, and other dtypes are kept. Nothing is unpickled.
    """

    def __init__(self, path: PathLike, keys: Sequence[str] | None = None) -> None:
        with open(path, "rb") as stream:
            if not (head := stream.read(HEAD_BYTES)).startswith(b"PK"):
                raise _wrong_kind(path, "a .npz file", head)
            stream.seek(0)
            try:
                archive = np.load(stream, allow_pickle=False)
                self.keys = [keys] if isinstance(keys, str) else list(keys or archive.files)
                if not self.keys or set(self.keys) - set(archive.files):
                    raise ValueError(f"expected keys among {archive.files}, got {self.keys}")
                arrays = {key: np.asarray(archive[key]) for key in self.keys}
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{os.fspath(path)}: {error}") from None
        for key, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise ValueError(
                    f"{os.fspath(path)}: expected numbers in {key!r}, got {array.dtype}"
                )
        shapes = {key: array.shape for key, array in arrays.items()}
        if len({shape[:1] for shape in shapes.values()}) > 1:
            raise ValueError(
                f"{os.fspath(path)}: expected arrays with the same first size, got {shapes}; "
                "choose some with keys="
            )
        narrowed = (
            x.astype(np.float32) if x.dtype.name == "float64" else x for x in arrays.values()
        )
        super().__init__(*narrowed)
