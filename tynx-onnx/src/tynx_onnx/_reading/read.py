"""Opens a model: its structure as a small protobuf, and its tensors one at a time."""

from __future__ import annotations

import io
import math
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray

from tynx.extend import files
from tynx_onnx._ir import dtypes
from tynx_onnx._ir.errors import InvalidModelError, located
from tynx_onnx._ir.limits import MAX_NESTING, MAX_RANK, MAX_SPARSE_BYTES
from tynx_onnx._ir.package import ModelProto, SparseTensorProto, TensorProto, numpy_helper
from tynx_onnx._ir.protos import is_detached, set_payload
from tynx_onnx._reading import external, wire

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_MAPPED_BYTES = 1 << 20
"""Mapping this much is quicker than reading it into memory that has never been touched."""


class ModelFile:
    """An open model. `proto` lacks the large payloads, which `read` fetches until `close`."""

    def __init__(self, source: Source) -> None:
        self.path: Path | None = None
        self.label = "the model"
        self._stream: io.BufferedIOBase = io.BytesIO()
        try:
            self.proto = self._open(source)
        except BaseException:
            self.close()
            raise

    @classmethod
    def around(cls, proto: ModelProto, label: str) -> Self:
        """Share a protobuf that was opened earlier. Its large payloads can no longer be read."""
        file = cls.__new__(cls)
        file.path, file.label, file.proto, file._stream = None, label, proto, io.BytesIO()
        return file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stream.close()

    def _open(self, source: Source) -> ModelProto:
        if isinstance(source, ModelProto):
            try:
                source = source.SerializeToString()
            except (EncodeError, ValueError):  # Over 2 GB: the payloads stay where they are.
                copy = ModelProto()
                copy.CopyFrom(source)  # type: ignore[arg-type]
                return copy
        if isinstance(source, bytes | bytearray | memoryview):
            return self._parse_bytes(bytes(source))
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
            )
        self.path = Path(source).absolute()
        self.label = repr(os.fspath(source))
        if self.path.is_dir():
            models = sorted(path.name for path in self.path.glob("*.onnx"))
            hint = f"; it holds {', '.join(models[:5])}" if models else ""
            raise IsADirectoryError(f"expected an ONNX file, but {self.label} is a folder{hint}")
        if not self.path.exists():
            raise FileNotFoundError(f"expected an ONNX file, but {self.label} does not exist")
        if not self.path.is_file():
            raise InvalidModelError(f"expected an ONNX file, but {self.label} is a device or pipe")
        self._stream = self.path.open("rb")
        try:
            mapped = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # An empty file, or a file system that cannot map.
            with self._stream as stream:
                return self._parse_bytes(stream.read())
        with mapped:
            return self._parse(mapped)

    def _parse_bytes(self, data: bytes) -> ModelProto:
        self._stream = io.BytesIO(data)
        return self._parse(data)

    def _parse(self, data: wire.Bytes) -> ModelProto:
        if not len(data):
            raise InvalidModelError(f"expected an ONNX model, but {self.label} is empty")
        try:
            proto = ModelProto.FromString(wire.without_payloads(data))
        except wire.TruncatedError as error:
            problem = f"is truncated or corrupt: {error}"
        except InvalidModelError as error:
            problem = f"is corrupt, or not ONNX: {error}"
        except DecodeError as error:
            problem = f"is corrupt, or has subgraphs nested over {MAX_NESTING} deep: {error}"
        else:
            if not proto.HasField("graph"):
                problem = "has no graph: it is truncated, or some other protobuf message"
            elif not proto.opset_import and proto.ir_version >= 3:
                problem = "imports no opset: it is truncated or incomplete"
            else:
                return proto
        if kind := files.looks_like(data[: files.HEAD_BYTES], "export it with torch.onnx.export"):
            problem = f"looks like {kind}"
        raise InvalidModelError(f"expected an ONNX model, but {self.label} {problem}")

    def read(
        self, tensor: TensorProto | SparseTensorProto, name: str, briefly: bool = False
    ) -> NDArray[Any]:
        """Decode a tensor of `proto`, wherever its payload is.

        An array that is wanted `briefly`, to be copied, may be an unaligned view of the file.
        """
        try:
            if isinstance(tensor, SparseTensorProto):
                return self._read_sparse(tensor)
            return self._read_dense(tensor, briefly)
        except (OSError, MemoryError) as error:
            raise located(error, f"tensor {name!r} of {self.label}") from error
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise InvalidModelError(f"tensor {name!r} of {self.label}: {error}") from error

    def embed(self, tensor: TensorProto) -> None:
        """Put a tensor's payload back into `proto`, so that it outlives the file."""
        if is_detached(tensor):
            set_payload(tensor, self.read(tensor, tensor.name))

    def _read_dense(self, tensor: TensorProto, briefly: bool = False) -> NDArray[Any]:
        shape, dtype = checked_shape(tensor.dims), dtypes.dtype_name(tensor.data_type)
        size = -(-math.prod(shape) * dtypes.bits(dtype) // 8)
        if tensor.HasField("segment"):
            raise InvalidModelError("it is one segment of a tensor, which no runtime reads")
        entries = {entry.key: entry.value for entry in tensor.external_data}

        def check_length(length: int) -> None:
            if length != size:
                raise InvalidModelError(
                    f"its dims {list(shape)} of {dtype} need {size} bytes, "
                    f"but its data has {length}"
                )

        if tensor.data_location == TensorProto.EXTERNAL:
            path = external.locate(self.path, str(entries.get("location", "")))
            check_length(int(entries.get("length", 0)) or size)
            with path.open("rb") as stream:
                where = f"its external data file {str(path)!r}"
                payload = _read_span(stream, int(entries.get("offset", 0)), size, where, briefly)
        elif wire.SPAN_KEY in entries:
            offset, length = map(int, entries[wire.SPAN_KEY].split())
            check_length(length)
            payload = _read_span(self._stream, offset, size, "the file", briefly)
        elif tensor.HasField("raw_data"):
            payload = np.frombuffer(tensor.raw_data, np.uint8)
            check_length(payload.size)
        else:
            return _read_listed(tensor, shape, dtype)

        if dtype == "string":
            raise InvalidModelError("strings must be in string_data, not raw bytes")
        if dtype == "bool":
            return np.asarray(payload != 0).reshape(shape)
        if dtype in ("int4", "uint4"):
            return (
                _nibbles(payload, math.prod(shape)).view(dtypes.numpy_dtype(dtype)).reshape(shape)
            )
        if dtypes.bits(dtype) < 8:
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=payload.tobytes())
            return numpy_helper.to_array(packed)
        return payload.view(dtypes.numpy_dtype(dtype)).reshape(shape)

    def _read_sparse(self, tensor: SparseTensorProto) -> NDArray[Any]:
        shape = checked_shape(tensor.dims)
        values, indices = self._read_dense(tensor.values), self._read_dense(tensor.indices)
        if math.prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
            raise MemoryError(f"its dense shape {list(shape)} is over {MAX_SPARSE_BYTES} bytes")
        if (indices < 0).any():
            raise InvalidModelError("it has a negative index")
        dense = (
            np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        )
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
        dense.reshape(-1)[indices] = values
        return dense


def checked_shape(dims: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise InvalidModelError(f"its rank is {len(shape)}, over the limit of {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise InvalidModelError(f"its dims {list(shape)} have a negative size")
    return shape


def _read_span(
    stream: io.BufferedIOBase, offset: int, size: int, where: str, briefly: bool
) -> NDArray[np.uint8]:
    available = stream.seek(0, os.SEEK_END)
    if offset >= 0 and offset + size <= available:
        if briefly and size >= _MAPPED_BYTES:
            with suppress(OSError):  # Bytes in memory, or a file system that cannot map.
                return np.asarray(np.memmap(stream, np.uint8, "r", offset, (size,)))
        payload = np.empty(size, np.uint8)
        stream.seek(offset)
        if stream.readinto(payload.data) == size:
            return payload
    raise InvalidModelError(
        f"{where} is too short: expected {size} bytes at offset {offset}, but it has {available}"
    )


def _nibbles(payload: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
    """Without the three further copies that a detour through protobuf makes."""
    pairs = np.empty((len(payload), 2), np.uint8)
    np.bitwise_and(payload, 15, out=pairs[:, 0])
    np.right_shift(payload, 4, out=pairs[:, 1])
    return pairs.reshape(-1)[:count]


def _read_listed(tensor: TensorProto, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Decode a tensor whose elements are in one of the typed fields."""
    fields = ("float", "int32", "string", "int64", "double", "uint64")
    listed = sum(len(getattr(tensor, f"{field}_data")) for field in fields)
    needed = math.prod(shape) * (2 if dtype.startswith("complex") else 1)
    if dtypes.bits(dtype) in (2, 4):
        needed = -(-needed * dtypes.bits(dtype) // 8)
    if listed != needed:
        raise InvalidModelError(
            f"its dims {list(shape)} of {dtype} need {needed} values, but its data has {listed}"
        )
    if dtype == "bool":
        return np.array(tensor.int32_data, bool).reshape(shape)
    if dtype == "string":
        return np.array([text.decode() for text in tensor.string_data], object).reshape(shape)
    if dtype in ("float32", "int64", "int32", "int8", "uint8"):
        field = {"float32": tensor.float_data, "int64": tensor.int64_data}.get(dtype)
        values = np.array(tensor.int32_data if field is None else field)
        return values.astype(dtype).reshape(shape)
    return numpy_helper.to_array(tensor)
