"""TensorBoard event files, written without TensorBoard."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self, SupportsFloat

from tynx._engine.tracing import graph_break
from tynx._files import PathLike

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
    """Logs scalars and text to a new event file in `log_dir`, by default a new folder in `runs`."""

    def __init__(self, log_dir: PathLike | None = None, comment: str = "") -> None:
        self.log_dir = os.fspath(log_dir or Path("runs", time.strftime("%b%d_%H-%M-%S") + comment))
        os.makedirs(self.log_dir, exist_ok=True)
        self._path = Path(self.log_dir, f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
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
        value = float(scalar_value)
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

    def flush(self) -> None:
        """Nothing is buffered, so there is nothing to do."""

    def close(self) -> None:
        """No file is held open, so there is nothing to do."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
