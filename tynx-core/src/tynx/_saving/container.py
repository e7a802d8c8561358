"""safetensors files, with a format version and a checksum over every byte.

The library reads and validates them. Writing is done here, one tensor at a time, because the
checksum covers the header too and a model should not be copied whole to be saved.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from tynx import _dtypes, _files
from tynx._devices import Device
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import MAX_RANK, download, upload

FORMAT_VERSION = 1

_CODES = {
    dtype: "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
    for dtype in _dtypes.ALL_DTYPES
} | {_dtypes.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

# Every version starts so, which gives the checksum a fixed place.
_OPENING = b'{"__metadata__":{"tynx.sha256":"'
_BLANK = b"0" * 64
_DIGEST = slice(8 + len(_OPENING), 8 + len(_OPENING) + len(_BLANK))
_MAX_HEADER_BYTES = 100_000_000  # The library's limit.
_PYTORCH_ADVICE = "of pickles, tynx reads only what torch.save wrote"
_PYTORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class CheckpointError(ValueError, RuntimeError):
    """A saved file is damaged, is of another kind, or does not fit what it is loaded into."""


class Stored(NamedTuple):
    """A tensor as the file has it. bfloat16 is widened to float32 in `array`."""

    array: NDArray[Any]
    dtype: _dtypes.DType

    def tensor(self, device: Device) -> Tensor:
        return upload(self.array, device).to(self.dtype)


def _encoded(value: Tensor | NDArray[Any]) -> memoryview:
    array: NDArray[Any] = download(value) if isinstance(value, Tensor) else np.asarray(value)
    if value.dtype is _dtypes.bfloat16:
        array = (array.reshape(-1).view(np.uint32) >> 16).astype(np.uint16)
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return flat.view(np.uint8).data


def write(
    stream: IO[bytes], tensors: Mapping[str, Tensor | NDArray[Any]], metadata: Mapping[str, str]
) -> None:
    """Write a file to an empty stream that can seek."""
    own = {"tynx.sha256": _BLANK.decode(), "tynx.format": str(FORMAT_VERSION)}
    entries: dict[str, Any] = {"__metadata__": own | dict(metadata)}
    # Widest first, which aligns every tensor.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    end = 0
    for name in names:
        shape, dtype = tensors[name].shape, _dtypes.as_dtype(tensors[name].dtype)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"expected at most {_MAX_HEADER_BYTES} bytes of names and plain values, got "
            f"{len(header)}; keep long lists of numbers in tensors"
        )
    header = len(header).to_bytes(8, "little") + header
    digest = hashlib.sha256(header)
    stream.write(header)
    for name in names:
        payload = _encoded(tensors[name])
        digest.update(payload)
        stream.write(payload)
    stream.seek(_DIGEST.start)
    stream.write(digest.hexdigest().encode())


def is_from_pytorch(head: bytes) -> bool:
    """Whether a file starts as `torch.save` starts one."""
    if head.startswith(b"PK\x03\x04"):
        return b".pkl" in head or b"/data/" in head or b"/.format_version" in head
    return head.startswith(b"\x80") and _PYTORCH_MAGIC in head[:32]


def _metadata(data: bytes) -> dict[str, str]:
    if not _files.is_safetensors(data[: _files.HEAD_BYTES]):
        kind = _files.looks_like(data[: _files.HEAD_BYTES], _PYTORCH_ADVICE)
        kind = kind or ("an ONNX model" if data[0] == 8 else f"one that starts {data[:16]!r}")
        raise CheckpointError(f"expected a safetensors file, got {kind}")
    size = int.from_bytes(data[:8], "little")
    if size > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise CheckpointError(
            f"it is truncated or damaged: expected a header of {size} bytes, got a file of "
            f"{len(data)}"
        )
    try:
        metadata = json.loads(data[8 : 8 + size]).get("__metadata__") or {}
        return {key: str(value) for key, value in metadata.items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"its header is damaged: {error}") from None


def _verify(data: bytes, metadata: Mapping[str, str]) -> None:
    view = memoryview(data)
    digest = hashlib.sha256(data[: _DIGEST.start] + _BLANK)
    digest.update(view[_DIGEST.stop :])
    if digest.hexdigest().encode() != data[_DIGEST]:
        raise CheckpointError(
            "its checksum does not match: it is truncated or damaged, or another tool changed it"
        )
    if (version := metadata.get("tynx.format")) != str(FORMAT_VERSION):
        raise CheckpointError(
            f"it has format {version}, and this tynx reads up to {FORMAT_VERSION}; upgrade tynx"
        )


def _decoded(name: str, entry: Mapping[str, Any]) -> Stored:
    dtype, shape = _DTYPES.get(entry["dtype"]), entry["shape"]
    if dtype is None:
        raise CheckpointError(f"{name} has the dtype {entry['dtype']}, which tynx lacks")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) >= 2**60:
        raise CheckpointError(f"{name} has the shape {shape}, which is too large")
    return Stored(elements(entry["data"], dtype).reshape(shape), dtype)


def elements(data: Any, dtype: _dtypes.DType) -> NDArray[Any]:
    """The values in little-endian bytes, with bfloat16 widened to float32."""
    if dtype is _dtypes.bfloat16:
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype is _dtypes.bool_:
        return np.not_equal(np.frombuffer(data, np.uint8), 0)
    return np.frombuffer(data, np.dtype(str(dtype)).newbyteorder("<"))


def read(data: bytes) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of any safetensors file. One of ours must match its checksum."""
    metadata = _metadata(data)
    # Either key will do, so that damage to one does not turn the check off.
    if "tynx.sha256" in metadata or "tynx.format" in metadata:
        _verify(data, metadata)
    try:
        entries = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"it is truncated or damaged: {error}") from None
    return {name: _decoded(name, entries[name]) for name in sorted(entries)}, metadata
