"""The ranges of the dtypes."""

from __future__ import annotations

from typing import Any

from tynx import _dtypes
from tynx._errors import DTypeError

# The bits of the fraction and the greatest exponent.
_FORMATS = {"float16": (10, 15), "bfloat16": (7, 127), "float32": (23, 127), "float64": (52, 1023)}


class finfo:
    """The limits of a floating-point dtype: `bits`, `eps`, `max`, `min` and `tiny`."""

    def __init__(self, type: Any = _dtypes.float32) -> None:
        self.dtype = _dtypes.as_dtype(type)
        if not self.dtype.is_floating_point:
            raise DTypeError(f"finfo: expected a floating-point dtype, got {self.dtype}; use iinfo")
        fraction, exponent = _FORMATS[self.dtype]
        self.bits = 8 * self.dtype.itemsize
        self.eps = 2.0**-fraction
        self.max = (2 - self.eps) * 2.0**exponent
        self.min = -self.max
        self.tiny = self.smallest_normal = 2.0 ** (1 - exponent)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype: `bits`, `max` and `min`."""

    def __init__(self, type: Any) -> None:
        self.dtype = _dtypes.as_dtype(type)
        if not self.dtype.is_integer:
            raise DTypeError(f"iinfo: expected an integer dtype, got {self.dtype}; use finfo")
        self.bits = 8 * self.dtype.itemsize
        self.min, self.max = int(_dtypes.lowest(self.dtype)), int(_dtypes.highest(self.dtype))

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"
