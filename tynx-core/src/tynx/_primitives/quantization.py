"""Between real numbers and the integer codes that stand for them."""

from __future__ import annotations

from typing import Any

from tynx import _dtypes
from tynx._dtypes import DType
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import FLOAT, NUMBER, broadcasts_to, common_dtype, expect_dtype
from tynx._primitives.elementwise import keep_where, minimum, round_
from tynx._primitives.reduction import max_, min_
from tynx._primitives.sources import scalar, zeros_as


def _expect_parameters(x: Operand, scale: Operand, zero: Operand) -> None:
    common_dtype(NUMBER, zero)
    if not (broadcasts_to(scale.shape, x.shape) and broadcasts_to(zero.shape, x.shape)):
        raise ShapeError(
            f"expected a scale and a zero point that broadcast to {x.shape}, got {scale.shape} and "
            f"{zero.shape}"
        )


def _quantize_rule(
    x: Operand, scale: Operand, zero: Operand, low: int, high: int, dtype: DType
) -> Result:
    common_dtype(FLOAT, x, scale)
    _expect_parameters(x, scale, zero)
    return x.shape, dtype


def _dequantize_rule(codes: Operand, scale: Operand, zero: Operand) -> Result:
    common_dtype(NUMBER, codes)
    _expect_parameters(codes, scale, zero)
    return codes.shape, common_dtype(FLOAT, scale)


def saturated(x: Tensor, low: float, high: float) -> Tensor:
    """`x` within the bounds. Integers have no NaN, so that becomes `low`."""
    return minimum(keep_where(x >= low, x, low), scalar(high, x.dtype, x.device))


def _unsaturated(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return round_(x / scale) + zero.to(x.dtype)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: DType) -> Tensor:
    return saturated(_unsaturated(x, scale, zero), low, high).to(dtype)


def _straight_through(
    g: Tensor, y: Tensor, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, **_: Any
) -> Tensor:
    codes = _unsaturated(x, scale, zero)
    return keep_where((codes >= low) & (codes <= high), g.to(x.dtype) / scale)


def _centred(codes: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    return codes.to(dtype) - zero.to(dtype)


def _dynamic_rule(x: Operand) -> list[Result]:
    expect_dtype("an input", x, _dtypes.float32)
    return [(x.shape, _dtypes.uint8), ((), x.dtype), ((), _dtypes.uint8)]


def _quantize_dynamic(x: Tensor) -> list[Tensor]:
    x = x.detach()
    every, axes = x.unsqueeze(0), tuple(range(x.ndim + 1))
    low = high = zeros_as(x, ())
    if all(size != 0 for size in x.shape):
        low = min_(every, axes=axes, keepdims=False).minimum(low)
        high = max_(every, axes=axes, keepdims=False).maximum(high)
    scale = keep_where(high != low, (high - low) / 255, 1)
    zero = round_(saturated(-low / scale, 0, 255)).to(_dtypes.uint8)
    return [quantize(x, scale, zero, low=0, high=255, dtype=_dtypes.uint8), scale, zero]


quantize = Primitive(
    "quantize",
    _quantize_rule,
    each(_straight_through, None, None),
    Keeps.INPUTS,
    decomposition=_quantize,
)
dequantize = Primitive(
    "dequantize",
    _dequantize_rule,
    each(
        lambda g, y, codes, scale, zero: (g * scale).to(codes.dtype),
        lambda g, y, codes, scale, zero: g * _centred(codes, zero, g.dtype),
        None,
    ),
    Keeps.INPUTS,
    decomposition=lambda codes, scale, zero: _centred(codes, zero, scale.dtype) * scale,
)
quantize_dynamic = Primitive(
    "quantize_dynamic", _dynamic_rule, decomposition=_quantize_dynamic, results=3
)
