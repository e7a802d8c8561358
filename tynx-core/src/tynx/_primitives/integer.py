"""Layers that compute on 8-bit codes. `_capture/quantized.py` puts them in place of float ones."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tynx import _dtypes
from tynx._dtypes import DType
from tynx._engine.primitive import Operand, Primitive, Result
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import DTypeError
from tynx._primitives.checks import broadcast_shapes, expect_dtype, expect_rank, expect_shape
from tynx._primitives.convolution import conv, convolved_shape
from tynx._primitives.elementwise import round_
from tynx._primitives.indexing import take
from tynx._primitives.matmul import matmul, matmul_integer
from tynx._primitives.movement import reshape
from tynx._primitives.pooling import avg_pool, max_pool
from tynx._primitives.quantization import saturated
from tynx._primitives.windows import Window

# float32 adds this many products of 8-bit differences without rounding.
_EXACT_TERMS = 2**24 // 255**2


class Output(NamedTuple):
    """How real numbers leave a layer: clamped and, as uint8, also rounded and moved by `zero`."""

    dtype: DType = _dtypes.float32
    low: float = -math.inf
    high: float = math.inf
    zero: int = 0

    def of(self, x: Tensor) -> Tensor:
        if self.dtype is _dtypes.float32:
            return x.clamp(self.low, self.high)
        return (saturated(round_(x), self.low, self.high) + self.zero).to(self.dtype)


class Residual(NamedTuple):
    """How a layer's result, which may first be rounded within bounds, joins another's codes."""

    rounds: bool
    own_low: float
    own_high: float
    own_gain: float
    residual_gain: float
    residual_zero: int

    def joined(self, x: Tensor, codes: Tensor) -> Tensor:
        own = saturated(round_(x), self.own_low, self.own_high) if self.rounds else x
        return own * self.own_gain + (codes.float() - self.residual_zero) * self.residual_gain


def _taken(kind: Any, settings: dict[str, Any]) -> Any:
    return kind(*(settings.pop(name) for name in kind._fields))


def _by_channel(values: Tensor, trailing: int) -> Tensor:
    return reshape(values, shape=(*values.shape, *(1,) * trailing))


def _conv_integer_rule(
    x: Operand, weight: Operand, x_zero: Operand, weight_zero: Operand, **settings: Any
) -> Result:
    for operand, zero in ((x, x_zero), (weight, weight_zero)):
        if operand.dtype not in (_dtypes.int8, _dtypes.uint8) or zero.dtype is not operand.dtype:
            raise DTypeError(
                f"expected int8 or uint8 with a zero point of the same dtype, got {operand.dtype} "
                f"and {zero.dtype}"
            )
    shape = convolved_shape(x.shape, weight.shape, **settings)
    expect_shape("x_zero", x_zero, ())
    expect_shape("weight_zero", weight_zero, weight.shape[:1] if weight_zero.shape else ())
    return shape, _dtypes.int32


def _conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor, weight_zero: Tensor, groups: int, **window: Shape
) -> Tensor:
    terms = math.prod(weight.shape[1:])
    # Grouped, since a dense convolution may use Winograd's algorithm, which rounds.
    in_floats = groups > 1 and terms <= _EXACT_TERMS
    wide = _dtypes.float32 if in_floats else _dtypes.int32
    x = x.to(wide) - x_zero.to(wide)
    weight = weight.to(wide) - _by_channel(weight_zero.to(wide), weight.ndim - 1)
    if in_floats:
        return round_(conv(x, weight, groups=groups, **window)).int()
    columns = Window(weight.shape[2:], **window).unfold(x)
    columns = reshape(columns, shape=(x.shape[0], groups, terms, columns.shape[3]))
    sums = matmul(reshape(weight, shape=(groups, weight.shape[0] // groups, terms)), columns)
    return reshape(sums, shape=convolved_shape(x.shape, weight.shape, groups, **window))


conv_integer = Primitive("conv_integer", _conv_integer_rule, decomposition=_conv_integer)


def _layer(name: str, sums: Primitive, channel_axis: int) -> Primitive:
    """`sums`, then a scale and a bias for each channel, perhaps a residual, and an `Output`."""

    def rule(*operands: Operand, **settings: Any) -> Result:
        scale, bias, *residual = operands[4:]
        output = _taken(Output, settings)
        if residual:
            _taken(Residual, settings)
        shape, _ = sums.rule(*operands[:4], **settings)
        for role, values in (("a scale", scale), ("a bias", bias)):
            expect_dtype(role, values, _dtypes.float32)
            expect_shape(role, values, (shape[channel_axis],))
        if residual:
            expect_dtype("a residual", residual[0], _dtypes.uint8)
            expect_shape("a residual", residual[0], shape)
        return shape, output.dtype

    def decomposition(*operands: Tensor, **settings: Any) -> Tensor:
        scale, bias, *residual = operands[4:]
        output: Output = _taken(Output, settings)
        joining: Residual | None = _taken(Residual, settings) if residual else None
        y = sums(*operands[:4], **settings).float()
        trailing = y.ndim - 1 - channel_axis % y.ndim
        y = y * _by_channel(scale, trailing) + _by_channel(bias, trailing)
        return output.of(y if joining is None else joining.joined(y, residual[0]))

    return Primitive(name, rule, decomposition=decomposition)


conv_quantized = _layer("conv_quantized", conv_integer, 1)
matmul_quantized = _layer("matmul_quantized", matmul_integer, -1)


def _pool_rule(x: Operand, mean: bool, x_zero: int, gain: float, **settings: Any) -> Result:
    output = _taken(Output, settings)
    expect_dtype("codes", x, _dtypes.uint8)
    expect_rank("codes", x, 3)
    return (*x.shape[:2], *Window(**settings).counts(x.shape[2:])), output.dtype


def _pool(x: Tensor, mean: bool, x_zero: int, gain: float, **settings: Any) -> Tensor:
    output: Output = _taken(Output, settings)
    if mean:
        return output.of(avg_pool(x.float() - x_zero, **settings) * gain)
    return output.of((max_pool(x.float(), **settings).relu() - x_zero) * gain)


def _combine_rule(a: Operand, b: Operand, dtype: DType, **settings: Any) -> Result:
    for codes in (a, b):
        expect_dtype("codes", codes, _dtypes.uint8)
    return broadcast_shapes(a.shape, b.shape), dtype


def _combine(
    a: Tensor,
    b: Tensor,
    multiplies: bool,
    a_zero: int,
    a_gain: float,
    b_zero: int,
    b_gain: float,
    **output: Any,
) -> Tensor:
    a, b = (a.float() - a_zero) * a_gain, (b.float() - b_zero) * b_gain
    return Output(**output).of(a * b if multiplies else a + b)


def _lookup_rule(codes: Operand, table: Operand) -> Result:
    if codes.dtype not in (_dtypes.int8, _dtypes.uint8):
        raise DTypeError(f"expected codes of int8 or uint8, got {codes.dtype}")
    expect_shape("a table", table, (256,))
    return codes.shape, table.dtype


pool_quantized = Primitive("pool_quantized", _pool_rule, decomposition=_pool)
combine_quantized = Primitive("combine_quantized", _combine_rule, decomposition=_combine)
lookup = Primitive(
    "lookup",
    _lookup_rule,
    decomposition=lambda codes, table: take(table, codes.long() & 255, axis=0),
)
