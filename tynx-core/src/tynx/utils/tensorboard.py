"""TensorBoard event files, written without TensorBoard."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import numpy as np

from tynx._engine.tracing import graph_break
from tynx._files import PathLike
from tynx.utils._summaries import as_array, as_pixels, buckets, png

__all__ = ["SummaryWriter"]

_CASTAGNOLI = 0x82F63B78
_STRING_TENSOR = 7


def _crc_of_byte(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (_CASTAGNOLI if value & 1 else 0)
    return value


_CRC_TABLE = list(map(_crc_of_byte, range(256)))


def _checked(data: bytes) -> bytes:
    """`data` and its masked CRC-32C, as a TFRecord wants."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(value: int) -> bytes:
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    """A protobuf field: an integer, or a string or message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


class SummaryWriter:
    """Logs to a new event file in `log_dir`, by default a new folder in `runs`.

    Each event is written at once, so `max_queue` and `flush_secs` change nothing.
    """

    def __init__(
        self,
        log_dir: PathLike | None = None,
        comment: str = "",
        *,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        self.log_dir = os.fspath(log_dir or Path("runs", time.strftime("%b%d_%H-%M-%S") + comment))
        os.makedirs(self.log_dir, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}{filename_suffix}"
        self._path = Path(self.log_dir, name)
        self._event(_field(3, b"brain.Event:2"), None)

    def _event(self, fields: bytes, walltime: float | None) -> None:
        graph_break("logging to TensorBoard")
        event = b"\x09" + struct.pack("<d", time.time() if walltime is None else walltime) + fields
        # Opened for each event, so that a crash or a forgotten `close` loses nothing.
        with self._path.open("ab") as stream:
            stream.write(_checked(struct.pack("<Q", len(event))) + _checked(event))

    def _summary(self, tag: str, body: bytes, step: int | None, walltime: float | None) -> None:
        summary = _field(1, _field(1, tag.encode()) + body)
        self._event(_field(2, int(step or 0)) + _field(5, summary), walltime)

    def add_scalar(
        self,
        tag: str,
        scalar_value: SupportsFloat,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log one number."""
        values = as_array(scalar_value)
        if values.size != 1:
            raise ValueError(f"add_scalar: expected one number, got shape {values.shape}")
        value = float(values.item())
        value = value * float("inf") if abs(value) > 3.4e38 else value
        self._summary(tag, b"\x15" + struct.pack("<f", value), global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, SupportsFloat],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log several numbers, each as `main_tag/name`."""
        for name, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{name}", value, global_step, walltime)

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log Markdown."""
        shape = _field(2, _field(2, _field(1, 1)))
        tensor = _field(1, _STRING_TENSOR) + shape + _field(8, text_string.encode())
        body = _field(8, tensor) + _field(9, _field(1, _field(1, b"text")))
        self._summary(f"{tag}/text_summary", body, global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image of bytes, or of floats from 0 to 1, whose axes `dataformats` names."""
        pixels = as_pixels(as_array(img_tensor), dataformats)
        sizes = b"".join(_field(number, size) for number, size in enumerate(pixels.shape, 1))
        self._summary(tag, _field(4, sizes + _field(4, png(pixels))), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch of images as a grid, eight to a row."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log how finite values are spread. `bins` is NumPy's, or by default grows by 10% each."""
        flat = as_array(values).astype(np.float64).reshape(-1)
        if not flat.size or not np.isfinite(flat).all():
            got = "NaN or infinity" if flat.size else "none"
            raise ValueError(f"add_histogram: expected finite values for {tag!r}, got {got}")
        totals = flat.min(), flat.max(), flat.size, flat.sum(), flat @ flat
        body = b"".join(struct.pack("<Bd", n << 3 | 1, x) for n, x in enumerate(totals, 1))
        for number, column in enumerate(buckets(flat, bins, max_bins), 6):
            body += _field(number, column.astype("<f8").tobytes())
        self._summary(tag, _field(5, body), global_step, walltime)

    def get_logdir(self) -> str:
        """The folder of the event file."""
        return self.log_dir

    def flush(self) -> None:
        """Nothing is buffered, so there is nothing to do."""

    def close(self) -> None:
        """No file is held open, so there is nothing to do."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
