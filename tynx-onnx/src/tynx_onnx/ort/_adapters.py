"""ONNX Runtime's `.onnx_adapter` files: named tensors in a FlatBuffer.

The root table has three versions and a vector of parameters. Each of those is a table of a name,
dims, an ONNX element type and raw data.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx.extend import files
from tynx_onnx.ort._errors import Fail
from tynx_onnx.ort._values import OrtValue, element_dtype

_IDENTIFIER = b"TORT"
_FORMAT_VERSION = 1
# Both kinds of table have four fields of four bytes, so one field layout serves all that we write.
_LAYOUT = struct.pack("<6H", 12, 20, 4, 8, 12, 16)


class _Table:
    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = reference + self._unpack("I", reference)
        self._layout = self._start - self._unpack("i", self._start)

    def _unpack(self, code: str, position: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, position)[0])

    def _offset(self, field: int) -> int:
        entry = 4 + 2 * field
        is_listed = entry < self._unpack("H", self._layout)
        return self._unpack("H", self._layout + entry) if is_listed else 0

    def integer(self, field: int) -> int:
        offset = self._offset(field)
        return self._unpack("i", self._start + offset) if offset else 0

    def _span(self, field: int) -> tuple[int, int]:
        """The count of a vector's items, and where they start."""
        if not self._offset(field):
            return 0, 0
        reference = self._start + self._offset(field)
        vector = reference + self._unpack("I", reference)
        return self._unpack("I", vector), vector + 4

    def array(self, field: int, dtype: str) -> NDArray[Any]:
        return np.frombuffer(self._data, dtype, *self._span(field))

    def tables(self, field: int) -> list[_Table]:
        count, start = self._span(field)
        return [_Table(self._data, start + 4 * index) for index in range(count)]


class _Writer:
    def __init__(self) -> None:
        self.data = bytearray(bytes(4) + _IDENTIFIER + _LAYOUT)

    def _begin(self, reference: int) -> int:
        """Start an object so that what follows its first word is aligned, and point to it."""
        self.data += bytes(-(len(self.data) + 4) % 16)
        struct.pack_into("<I", self.data, reference, len(self.data) - reference)
        return len(self.data)

    def table(self, reference: int, *fields: int) -> int:
        """Return where its fields start."""
        start = self._begin(reference)
        self.data += struct.pack("<5i", start - 8, *fields)
        return start + 4

    def vector(self, reference: int, count: int, items: bytes) -> int:
        start = self._begin(reference)
        self.data += struct.pack("<I", count) + items + b"\0"
        return start + 4


class AdapterFormat:
    """Reads and writes adapter files."""

    def __init__(self) -> None:
        self._adapter_version = self._model_version = 0
        self._parameters: dict[str, OrtValue] = {}

    @staticmethod
    def read_adapter(file_path: str | os.PathLike[str]) -> AdapterFormat:
        data, adapter = Path(file_path).read_bytes(), AdapterFormat()
        try:
            if data[4:8] != _IDENTIFIER:
                raise ValueError("it lacks the format's identifier")
            root = _Table(data, 0)
            if root.integer(0) != _FORMAT_VERSION:
                raise ValueError(f"its format version is {root.integer(0)}")
            adapter._adapter_version, adapter._model_version = root.integer(1), root.integer(2)
            for table in root.tables(3):
                elements = table.array(3, "u1").copy().view(element_dtype(table.integer(2)))
                name = table.array(0, "u1").tobytes().decode()
                adapter._parameters[name] = OrtValue(elements.reshape(table.array(1, "<i8")))
        except (struct.error, ValueError, TypeError) as error:
            raise Fail._of(f"expected an adapter file at {str(file_path)!r}: {error}") from error
        return adapter

    def export_adapter(self, file_path: str | os.PathLike[str]) -> None:
        writer, count = _Writer(), len(self._parameters)
        root = writer.table(0, _FORMAT_VERSION, self._adapter_version, self._model_version, 0)
        references = writer.vector(root + 12, count, bytes(4 * count))
        for index, (name, value) in enumerate(self._parameters.items()):
            array = value.numpy()
            fields = writer.table(references + 4 * index, 0, 0, value.element_type(), 0)
            writer.vector(fields, len(name.encode()), name.encode())
            writer.vector(fields + 4, array.ndim, np.array(array.shape, "<i8").tobytes())
            writer.vector(fields + 12, array.nbytes, array.tobytes())
        with files.replacing(file_path) as stream:
            stream.write(writer.data)

    def get_format_version(self) -> int:
        return _FORMAT_VERSION

    def set_adapter_version(self, adapter_version: int) -> None:
        self._adapter_version = adapter_version

    def get_adapter_version(self) -> int:
        return self._adapter_version

    def set_model_version(self, model_version: int) -> None:
        self._model_version = model_version

    def get_model_version(self) -> int:
        return self._model_version

    def set_parameters(self, params: Mapping[str, OrtValue]) -> None:
        self._parameters = dict(params)

    def get_parameters(self) -> dict[str, OrtValue]:
        return dict(self._parameters)


class LoraAdapter:
    """Weights that `RunOptions.add_active_adapter` feeds to the inputs of the same names."""

    def __init__(self) -> None:
        self._parameters: dict[str, NDArray[Any]] = {}

    def Load(self, file_path: str | os.PathLike[str]) -> None:
        stored = AdapterFormat.read_adapter(file_path).get_parameters()
        self._parameters = {name: value.numpy() for name, value in stored.items()}
