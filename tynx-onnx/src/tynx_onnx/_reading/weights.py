"""Brings a file's stored tensors to a backend."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from tynx_onnx._ir.dtypes import FLOATS, array_dtype_name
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
        array = file.read(entry.tensor, entry.name, briefly=True)
        try:
            values[entry.name] = _placed(entry, array, device)
        except (TypeError, MemoryError) as error:
            raise located(error, f"tensor {entry.name!r} of {file.label}") from error
        del array
    return values


def in_place_of(entry: Stored, array: NDArray[Any], device: str) -> Value:
    """The caller's own values for a stored tensor."""
    dtype = array_dtype_name(array.dtype)
    if (dtype, array.shape) != (entry.dtype, entry.shape):
        raise ValueError(
            f"expected {entry.dtype}{list(entry.shape)} for the initializer {entry.name!r}, got "
            f"{dtype}{list(array.shape)}"
        )
    value = _placed(entry, array, device)
    return Known(array.copy(), dtype) if isinstance(value, Known) else value


def _placed(entry: Stored, array: NDArray[Any], device: str) -> Value:
    limit = _MAX_STATIC_FLOATS if entry.dtype in FLOATS else MAX_SHAPE_ELEMENTS
    if entry.dtype == "string" or array.size <= limit:
        return Known(array, entry.dtype)
    return upload(array, device)
