"""The operators of ONNX Runtime's domain that its quantisers write."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import tynx
from tynx import Tensor
from tynx.extend.arrays import from_front, keep_where, slice_axis, transposed, zeros_as
from tynx.extend.primitives import add, mul, take, where
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators import activations, pooling, recurrent, shapes
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import MICROSOFT, along, axis_of, expect_length, moved, reshaped
from tynx_onnx._operators.gguf import fields
from tynx_onnx._operators.microsoft import biased
from tynx_onnx._operators.narrow import stored
from tynx_onnx._operators.quantization import (
    dequantize,
    dynamic_quantize,
    integer_product,
    per_element,
    product_scale,
    requantized,
)


@lowers("MatMulNBits", domain=MICROSOFT, ignores=("accuracy_level",))
def mat_mul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    blocks = -(-K // block_size)
    codes = fields(reshaped(b, N, blocks * block_size * bits // 8), bits).to(a.dtype)
    scales = reshaped(scales, N, blocks)
    if zero_points is None:
        zeros = tynx.full_like(scales, 1 << (bits - 1))
    elif zero_points.dtype.is_floating_point:
        zeros = reshaped(zero_points, N, blocks)
    else:
        packed = reshaped(zero_points, N, math.prod(zero_points.shape) // N)
        zeros = slice_axis(fields(packed, bits), 1, 0, blocks).to(a.dtype)
    if g_idx is None:
        weight = (reshaped(codes, N, blocks, block_size) - zeros.unsqueeze(2)) * scales.unsqueeze(2)
        weight = reshaped(weight, N, blocks * block_size)[:, :K]
    else:
        zeros, scales = (take(values, g_idx.long()[:K], axis=1) for values in (zeros, scales))
        weight = (codes[:, :K] - zeros) * scales
    return biased(a @ transposed(weight), bias)


@lowers("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor | Narrow,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | Narrow | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: Literal[0] = 0,
    quantize_axis: int = 1,
) -> Tensor:
    axis, rows, packed = axis_of(quantize_axis, scales.ndim), data.shape[0], data.dtype == "uint8"
    if axis == 0 or scales.shape[0] != rows:
        raise NotImplementedError("expected blocks within each row, and a row of scales for each")
    at = from_front(reshaped(indices, math.prod(indices.shape)), rows)
    inside = (at >= 0) & (at < rows)

    def picked(values: Tensor | Narrow) -> Tensor:
        return take(stored(values), keep_where(inside, at), axis=0)

    def codes(values: Tensor | Narrow) -> Tensor:
        return (fields(picked(values), bits) if packed else picked(values)).to(scales.dtype)

    y, factors = codes(data), picked(scales)
    block_size = block_size or y.shape[axis]
    if zero_points is not None:
        zeros = slice_axis(codes(zero_points), y.ndim - 1, 0, factors.shape[-1])
        y = y - per_element(zeros, y, axis, block_size)
    elif packed:
        y = y - (1 << (bits - 1))
    y = keep_where(along(inside, 0, y.ndim), y * per_element(factors, y, axis, block_size))
    return reshaped(y, *indices.shape, *y.shape[1:])


@lowers("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *quantisation: Tensor,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """An LSTM on the dequantised weights. The activations stay floats."""
    expect_length("the scales and zero points of W and R", quantisation, 4)
    scales_and_zeros = [reshaped(v, v.shape[0], 1, math.prod(v.shape[1:])) for v in quantisation]
    w, r = (
        transposed((codes.to(x.dtype) - zero.to(x.dtype)) * scale)
        for codes, scale, zero in ((w, *scales_and_zeros[:2]), (r, *scales_and_zeros[2:]))
    )
    return recurrent.lstm(x, w, r, b, sequence_lens, initial_h, initial_c, peepholes, **attributes)


@lowers("MatMulIntegerToFloat", domain=MICROSOFT)
def integer_product_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = integer_product(a, b, a_zero, b_zero).float() * product_scale(a_scale, b_scale)
    return biased(y.to(a_scale.dtype), bias)


@lowers("DynamicQuantizeMatMul", domain=MICROSOFT, gradient=(2, 4))
def dynamic_quantize_mat_mul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize(a)
    return integer_product_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@lowers("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = transposed(a) if transA else a, transposed(b) if transB else b
    sums = biased(integer_product(a, b, a_zero, b_zero), c).float()
    y = sums * (product_scale(a_scale, b_scale) * alpha)
    return y if y_scale is None else _quantized(y, y_scale, y_zero, a)


def _quantized(y: Tensor, scale: Tensor | None, zero: Tensor | None, like: Tensor) -> Tensor:
    if scale is None:
        raise ValueError("expected a scale for the output")
    return requantized(y / reshaped(scale), zeros_as(like, ()) if zero is None else zero)


def _between_quantisers(name: str, function: Callable[..., Tensor], arity: int = 1) -> None:
    """Register `function` of dequantised inputs. Each comes with its scale and its zero point."""

    @lowers(name, domain=MICROSOFT, gradient=False)
    def lowering(*inputs: Tensor, **attributes: Any) -> Tensor:
        *given, scale, zero = (*inputs, None)[: 3 * arity + 2]
        floats = [dequantize(*given[3 * index : 3 * index + 3]) for index in range(arity)]  # type: ignore[arg-type]
        return _quantized(function(*floats, **attributes), scale, zero, inputs[0])


def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    if not channels_last:
        return pooling.global_average_pool(x)
    return moved(pooling.global_average_pool(moved(x, x.ndim - 1, 1)), 1, x.ndim - 1)


def _average_pool(x: Tensor, *, channels_last: int = 0, **window: Any) -> Tensor:
    y = pooling.average_pool(moved(x, x.ndim - 1, 1) if channels_last else x, **window)
    return moved(y, 1, x.ndim - 1) if channels_last else y


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    axis = axis_of(axis, x.ndim)
    rows = x if opset >= 13 else reshaped(x, *x.shape[:axis], math.prod(x.shape[axis:]))
    return reshaped(rows.softmax(axis), *x.shape)


_between_quantisers("QLinearAdd", add, arity=2)
_between_quantisers("QLinearMul", mul, arity=2)
_between_quantisers("QLinearSigmoid", activations.sigmoid)
_between_quantisers("QLinearLeakyRelu", activations.leaky_relu)
_between_quantisers("QLinearSoftmax", _softmax)
_between_quantisers("QLinearAveragePool", _average_pool)
_between_quantisers("QLinearGlobalAveragePool", _global_average_pool)


@lowers("QLinearWhere", domain=MICROSOFT, gradient=False)
def quantized_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    expect_length("the quantised inputs, scales and zero points", inputs, 8)
    chosen = where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6]))
    return _quantized(chosen, inputs[6], inputs[7], inputs[0])


@lowers("QLinearConcat", domain=MICROSOFT, gradient=False)
def quantized_concat(y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*inputs[index : index + 3]) for index in range(0, len(inputs), 3)]
    return _quantized(shapes.concat(*parts, axis=axis), y_scale, y_zero, y_zero)
