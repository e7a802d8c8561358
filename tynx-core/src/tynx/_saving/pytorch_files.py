"""What `torch.save` writes: a zip archive, and before 1.6 a run of pickles."""

from __future__ import annotations

import functools
import io
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from tynx._devices import Device, get_default_backend
from tynx._errors import DTypeError
from tynx._saving.container import CheckpointError
from tynx._saving.pickles import Reader
from tynx._saving.pytorch_objects import ObjectReader

_GROWTH, _ALLOWANCE = 16, 2**28
"""Views and compression may make a file's contents this many times its size, and so much more."""


def _from_archive(data: bytes, device: Callable[[], Device], budget: int) -> Any:
    archive = zipfile.ZipFile(io.BytesIO(data))
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries:
        raise CheckpointError("it is a TorchScript program; export that to ONNX in PyTorch")
    if "data.pkl" not in entries:
        raise CheckpointError("expected a PyTorch archive, got a zip file with no data.pkl")
    if sum(entry.file_size for entry in entries.values()) > budget:
        raise CheckpointError("its contents are many times larger than the file")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise CheckpointError("it was written on a big-endian machine")

    @functools.cache
    def storage(key: str) -> memoryview:
        return memoryview(archive.read(entries[f"data/{key}"]))

    return ObjectReader(storage, device, budget).read(io.BytesIO(archive.read(entries["data.pkl"])))


class _Survey(ObjectReader):
    """A first pass, for each storage's element size: the storages follow, with counts alone."""

    def __init__(self, device: Callable[[], Device]) -> None:
        super().__init__(lambda key: b"", device, 0)
        self.widths: dict[str, int] = {}

    def called(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        return _Anything()

    def given_state(self, target: Any, state: Any) -> None:
        pass

    def persistent(self, identity: Any) -> Any:
        storage = super().persistent(identity)
        self.widths[storage.key] = storage.dtype.itemsize


class _Anything(dict[Any, Any]):
    __hash__ = object.__hash__  # type: ignore[assignment]


def _from_pickles(data: bytes, device: Callable[[], Device], budget: int) -> Any:
    stream = io.BytesIO(data)
    _magic, _version, system = (Reader().read(stream) for _ in range(3))
    if not system["little_endian"]:
        raise CheckpointError("it was written on a big-endian machine")
    start, survey, storages = stream.tell(), _Survey(device), {}
    survey.read(stream)
    keys, position = Reader().read(stream), stream.tell()
    for key in map(str.__str__, keys):
        size = int.from_bytes(data[position : position + 8], "little") * survey.widths[key]
        storages[key] = memoryview(data)[position + 8 : position + 8 + size]
        position += 8 + size
    if position > len(data):
        raise CheckpointError(f"it is truncated: expected {position} bytes, got {len(data)}")
    stream.seek(start)
    return ObjectReader(storages.__getitem__, device, budget).read(stream)


def _from_one_pickle(data: bytes, device: Callable[[], Device], budget: int) -> Any:
    return ObjectReader(lambda key: b"", device, budget).read(io.BytesIO(data))


def read_plain(data: bytes) -> Any:
    """The arrays and plain values in an ordinary pickle."""
    return _checked(_from_one_pickle, data, get_default_backend)


def read(data: bytes, device: Callable[[], Device]) -> Any:
    """The tensors and plain values that `torch.save` stored."""
    return _checked(_from_archive if data.startswith(b"PK") else _from_pickles, data, device)


def _checked(reader: Callable[..., Any], data: bytes, device: Callable[[], Device]) -> Any:
    try:
        return reader(data, device, _GROWTH * len(data) + _ALLOWANCE)
    except (CheckpointError, DTypeError) as error:
        raise CheckpointError(str(error)) from None
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        NotImplementedError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        reason = f"{type(error).__name__}: {error}"[:300]
        raise CheckpointError(f"it is truncated or damaged ({reason})") from None
