"""Writes burnpack, Burn's weights format: a header, CBOR metadata, then aligned tensors."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC, _VERSION, _ALIGNMENT = 0x4255524E, 1, 256
_UNSIGNED, _TEXT, _ARRAY, _MAP = 0, 3, 4, 5


def dtype_variant(dtype: str) -> str:
    """A number type's name in Burn's `DType`."""
    return "BF16" if dtype == "bfloat16" else f"{dtype[0].upper()}{8 * np.dtype(dtype).itemsize}"


def write_burnpack(path: Path, tensors: Mapping[str, tuple[NDArray[Any], str]]) -> None:
    """Each tensor is an array and its dtype. bfloat16 comes as float32."""
    payloads, entries, end = [], {}, 0
    for name, (array, dtype) in sorted(tensors.items()):
        if dtype == "bfloat16":
            array = (array.view(np.uint32) >> 16).astype(np.uint16)
        start = _aligned(end)
        end = start + array.nbytes
        payloads.append((start, array))
        entries[name] = {
            "dtype": dtype_variant(dtype),
            "shape": list(array.shape) or [1],
            "data_offsets": [start, end],
        }
    metadata = _cbor({"tensors": entries})
    head = struct.pack("<IHI", _MAGIC, _VERSION, len(metadata)) + metadata
    data_start = _aligned(len(head))
    with path.open("wb") as stream:
        stream.write(head.ljust(data_start, b"\0"))
        for start, array in payloads:
            stream.write(bytes(data_start + start - stream.tell()))
            stream.write(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _cbor(item: Any) -> bytes:
    """The four kinds of item that the metadata has (RFC 8949)."""
    if isinstance(item, int):
        return _head(_UNSIGNED, item)
    if isinstance(item, str):
        return _head(_TEXT, len(item.encode())) + item.encode()
    if isinstance(item, list):
        return _head(_ARRAY, len(item)) + b"".join(map(_cbor, item))
    return _head(_MAP, len(item)) + b"".join(_cbor(k) + _cbor(v) for k, v in item.items())


def _head(major: int, number: int) -> bytes:
    if number < 24:
        return bytes([major << 5 | number])
    power = next(power for power in range(4) if number < 1 << (8 << power))
    return bytes([major << 5 | 24 + power]) + number.to_bytes(1 << power, "big")
