"""Images and histograms, in the forms that TensorBoard stores."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx._engine.tensor import Tensor
from tynx._engine.transfer import download

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_COLUMNS = 8


def as_array(values: Any) -> NDArray[Any]:
    """A tensor's values, or those of an array or a number."""
    is_tensor = isinstance(values, Tensor)
    return download(values, "logging to TensorBoard") if is_tensor else np.asarray(values)


def as_pixels(images: NDArray[Any], axes: str) -> NDArray[np.uint8]:
    """Bytes by row, column and channel. Floats run from 0 to 1, and a batch becomes a grid."""
    axes = axes.upper()
    if images.ndim != len(axes) or "".join(sorted(axes)) not in ("HW", "CHW", "HNW", "CHNW"):
        raise ValueError(
            f"expected dataformats of H, W, C and N that name each axis of {images.shape}, got "
            f"{axes!r}"
        )
    missing = "".join(set("NC") - set(axes))
    images = images.reshape(images.shape + (1,) * len(missing))
    batch: Any = images.transpose([(axes + missing).index(axis) for axis in "NHWC"])
    images, (count, height, width, channels) = batch, batch.shape
    if channels not in _COLOUR_TYPES or not images.size:
        raise ValueError(
            f"expected an image of 1, 3 or 4 channels, got {channels} of {height} by {width} "
            f"with dataformats={axes!r}"
        )
    if images.dtype != np.uint8:
        images = np.nan_to_num(images.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    columns = min(count, _COLUMNS)
    images = np.pad(images, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    grid = images.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return grid.reshape(-1, columns * width, channels)


def png(pixels: NDArray[np.uint8]) -> bytes:
    """A PNG file. Written here, since Pillow is no dependency."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    header = struct.pack(">4sIIBB3x", b"IHDR", width, height, 8, _COLOUR_TYPES[channels])
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # Each starts with its filter.
    chunks = header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def buckets(
    values: NDArray[np.float64], bins: Any, max_bins: int | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The right edges and the counts, from an empty bucket on the left to the last one in use."""
    if isinstance(bins, str) and bins == "tensorflow":
        positive = np.append(1e-12 * 1.1 ** np.arange(774), np.finfo(np.float64).max)
        bins = np.concatenate([-positive[::-1], [0], positive])
    counts, edges = np.histogram(values, bins)
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), -(-len(counts) // max_bins))
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    used = np.flatnonzero(counts)
    if not used.size:
        raise ValueError("add_histogram: expected values within the bins, got none")
    return edges[used[0] : used[-1] + 2], np.append(0, counts[used[0] : used[-1] + 1])
