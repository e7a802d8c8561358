"""Writes a model so that a crash or a full disk leaves the previous one whole."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tynx.extend import files
from tynx_onnx._ir import dtypes
from tynx_onnx._ir.errors import InvalidModelError
from tynx_onnx._ir.package import ModelProto, TensorProto, numpy_helper
from tynx_onnx._ir.protos import all_tensors, clear_payload, set_payload
from tynx_onnx._reading.read import ModelFile

MAX_EMBEDDED_BYTES = 2_000_000_000
"""Protobuf cannot pass 2 GiB. The rest is room for the graph."""

_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 4096


def write_model(
    model: ModelProto,
    payloads: Sequence[tuple[TensorProto, Callable[[], NDArray[Any]]]],
    path: str | os.PathLike[str],
    external_data: bool | None = None,
) -> None:
    """Write `model`, filling each of these tensors of it with the array that its function gives.

    External data goes to a file with a new name, and renaming the model then switches to it in one
    step. Overwriting the old data in place would leave a moment at which neither model is whole.
    """
    target = files.destination(path)
    total = sum(_size(tensor) for tensor, _ in payloads)
    if external_data is False and total > MAX_EMBEDDED_BYTES:
        raise ValueError(f"{total} bytes of weights do not fit one file; allow external data")
    superseded = _own_data_files(target)
    data_path = target.with_name(f"{target.name}.{os.urandom(4).hex()}.data")
    try:
        if external_data or total > MAX_EMBEDDED_BYTES:
            with files.durably(data_path) as stream:
                for tensor, read in payloads:
                    _write_external(tensor, read(), stream, data_path.name)
        else:
            for tensor, read in payloads:
                set_payload(tensor, read())
        with files.replacing(target) as stream:
            stream.write(model.SerializeToString())
    except BaseException:
        # An interrupt may come just after the rename, when the new data is already in use.
        if data_path.exists() and data_path.name not in _data_files(target):
            data_path.unlink()
        raise
    for old in superseded:
        with contextlib.suppress(OSError):
            old.unlink()


def _size(tensor: TensorProto) -> int:
    bits = dtypes.bits(dtypes.dtype_name(tensor.data_type))
    return int(np.prod(tensor.dims, dtype=np.int64)) * bits // 8


def _write_external(tensor: TensorProto, array: NDArray[Any], stream: IO[bytes], name: str) -> None:
    if array.dtype.hasobject or array.nbytes < _MIN_EXTERNAL_BYTES:
        set_payload(tensor, array)
        return
    stream.write(bytes(-stream.tell() % _ALIGNMENT))
    offset = stream.tell()
    if dtypes.bits(dtypes.array_dtype_name(array.dtype)) < 8:
        stream.write(numpy_helper.from_array(array).raw_data)
    else:
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    clear_payload(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    entries = {"location": name, "offset": offset, "length": stream.tell() - offset}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _own_data_files(target: Path) -> list[Path]:
    """The data files that an earlier save made for the model now at `target`, and for no other."""
    pattern = re.compile(re.escape(target.name) + r"\.[0-9a-f]{8}\.data")
    ours = {path.name for path in target.parent.iterdir() if pattern.fullmatch(path.name)}
    if not ours:
        return []
    ours &= _data_files(target)
    for sibling in target.parent.iterdir():
        if sibling != target and ".onnx" in sibling.suffixes and sibling.suffix != ".data":
            ours -= _data_files(sibling)
    return [target.with_name(name) for name in ours]


def _data_files(path: Path) -> set[str]:
    try:
        with ModelFile(path) as file:
            entries = (
                entry for tensor in all_tensors(file.proto) for entry in tensor.external_data
            )
            return {entry.value for entry in entries if entry.key == "location"}
    except (OSError, InvalidModelError):
        return set()
