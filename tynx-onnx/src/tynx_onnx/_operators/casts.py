"""Conversions between element types."""

from __future__ import annotations

from tynx import Tensor
from tynx_onnx._operators.common import tensor_dtype
from tynx_onnx._registry import lowers


@lowers("Cast", ignores=("saturate", "round_mode"))
def cast(x: Tensor, *, to: int) -> Tensor:
    return x.to(tensor_dtype(to))
