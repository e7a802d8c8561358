"""ONNX's element types, by the names that NumPy, ml_dtypes and tynx share."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import numpy as np

from tynx_onnx._ir.errors import InvalidModelError
from tynx_onnx._ir.package import TensorProto, helper

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
TENSOR_DTYPES = FLOATS | INTEGERS | {"bool"}

_SPELLINGS = {"FLOAT": "float32", "DOUBLE": "float64", "FLOAT8E8M0": "float8_e8m0fnu"}


def _spelled(name: str) -> str:
    lower = re.sub(r"^(float\d)e", r"\1_e", name.lower())
    return _SPELLINGS.get(name) or lower + "fn" * lower.startswith(("float4_", "float6_"))


_NAMES = {code: _spelled(name) for name, code in TensorProto.DataType.items() if code}
_CODES = {name: code for code, name in _NAMES.items()}
_NUMPY = {
    name: np.dtype(object if name == "string" else name)
    for name in (TENSOR_DTYPES - {"bfloat16"}) | {"string", "complex64", "complex128"}
}
"""Those that NumPy has itself."""
_NAMES_BY_NUMPY = {dtype: name for name, dtype in _NUMPY.items()}

NARROW_STORAGE = {
    name: {"i": "int8", "u": "uint8", "f": "float32"}[name[0]]
    for name in _CODES
    if name not in TENSOR_DTYPES and name != "string" and not name.startswith("complex")
}
"""For each type of 8 bits or fewer that tensors lack, a tensor dtype that holds all its values."""

_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}


def dtype_name(code: int) -> str:
    """The name of a `TensorProto.DataType`: "float32", "int4", "float8_e4m3fn", "string"."""
    if code not in _NAMES:
        raise InvalidModelError(f"expected an ONNX element type, got the code {code}")
    numpy_dtype(_NAMES[code])  # From now on NumPy knows the name too.
    return _NAMES[code]


def dtype_code(name: str) -> int:
    return _CODES[name]


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return _NUMPY[name] if name in _NUMPY else helper.tensor_dtype_to_np_dtype(_CODES[name])


def array_dtype_name(dtype: np.dtype[Any]) -> str:
    # A lookup, because NumPy takes microseconds to spell a dtype's name.
    return _NAMES_BY_NUMPY.get(dtype) or ("string" if dtype.kind in "OUST" else dtype.name)


def bits(name: str) -> int:
    """The width of one element in a file."""
    return _PACKED_BITS.get(name.partition("_")[0]) or 8 * numpy_dtype(name).itemsize


def onnx_spelling(name: str) -> str:
    """The name as ONNX's type strings have it: the "float" of "tensor(float)"."""
    return str(TensorProto.DataType.Name(_CODES[name])).lower()
