"""Brings a file's stored tensors to a backend."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.errors import located
from tynx_onnx._ir.graph import Stored
from tynx_onnx._ir.limits import MAX_SHAPE_ELEMENTS
from tynx_onnx._ir.values import Known, Value, upload
from tynx_onnx._reading.read import ModelFile

_MAX_STATIC_FLOATS = 10
"""Enough for the scales and the region of a Resize."""


def read_weights(file: ModelFile, stored: Iterable[Stored], device: str) -> dict[str, Value]:
    """Strings and small constants stay on the host."""
    values: dict[str, Value] = {}
    # Largest first: each exists twice for a moment, and so does while little else is loaded.
    for entry in sorted(stored, key=lambda entry: -math.prod(entry.shape)):
        array = file.read(entry.tensor, entry.name)
        limit = _MAX_STATIC_FLOATS if entry.dtype in FLOATS else MAX_SHAPE_ELEMENTS
        if entry.dtype == "string" or array.size <= limit:
            values[entry.name] = Known(array, entry.dtype)
            continue
        try:
            values[entry.name] = upload(array, device)
        except (TypeError, MemoryError) as error:
            raise located(error, f"tensor {entry.name!r} of {file.label}") from error
        del array
    return values
