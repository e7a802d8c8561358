"""The operators of ONNX Runtime's domain that its quantisers write."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tynx
from tynx import Tensor
from tynx.extend.arrays import transposed
from tynx.extend.primitives import add, mul, where
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators import activations, pooling, recurrent, shapes
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import MICROSOFT, axis_of, expect_length, reshaped
from tynx_onnx._operators.microsoft import biased, embed_layer_norm
from tynx_onnx._operators.narrow import stored
from tynx_onnx._operators.quantization import (
    channels_first,
    dequantize,
    dynamic_quantize,
    integer_product,
    product_operand,
    product_scale,
    requantize,
)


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
    return integer_product_to_float(
        codes.values.to(tynx.uint8), b, scale, b_scale, zero, b_zero, bias
    )


@lowers("QGemm", domain=MICROSOFT, gradient=(0, 3, 6))
def quantized_gemm(
    a: Tensor | Narrow,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor | Narrow,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | Narrow | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor | Narrow:
    left, right = stored(a), stored(b)
    left = product_operand(transposed(left) if transA else left, a_scale, a_zero, True)
    y = left @ product_operand(transposed(right) if transB else right, b_scale, b_zero, False)
    if c is not None:
        y = y + stored(c).float() * product_scale(a_scale, b_scale)
    return y * alpha if y_scale is None else _quantized(y * alpha, y_scale, y_zero, a)


def _quantized(y: Tensor, scale: Any, zero: Any, like: Tensor | Narrow) -> Narrow:
    if scale is None:
        raise ValueError("expected a scale for the output")
    if zero is None:
        zero = tynx.zeros((), dtype=like.dtype, device=y.device)
    return requantize(y, stored(scale), zero)


def _between_quantisers(name: str, function: Callable[..., Tensor], arity: int = 1) -> None:
    """Register `function` of dequantised inputs. Each comes with its scale and its zero point."""

    @lowers(name, domain=MICROSOFT, gradient=tuple(range(0, 3 * arity, 3)))
    def lowering(*inputs: Tensor | Narrow, **attributes: Any) -> Narrow:
        *given, scale, zero = (*inputs, None)[: 3 * arity + 2]
        floats = [dequantize(*given[3 * index : 3 * index + 3]) for index in range(arity)]  # type: ignore[arg-type]
        return _quantized(function(*floats, **attributes), scale, zero, inputs[0])


def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return channels_first(pooling.global_average_pool, x, channels_last)


def _average_pool(x: Tensor, *, channels_last: int = 0, **window: Any) -> Tensor:
    return channels_first(partial(pooling.average_pool, **window), x, channels_last)


@lowers("NhwcMaxPool", domain=MICROSOFT, moves=True)
def channels_last_max_pool(ctx: Context, x: Tensor, **window: Any) -> Tensor:
    return channels_first(lambda image: pooling.max_pool(ctx, image, **window)[0], x, 1)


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


@lowers("QLinearWhere", domain=MICROSOFT, gradient=(1, 4))
def quantized_where(condition: Tensor, *inputs: Tensor | Narrow) -> Narrow:
    expect_length("the quantised inputs, scales and zero points", inputs, 8)
    chosen = where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6]))
    return _quantized(chosen, inputs[6], inputs[7], inputs[0])


@lowers("QLinearConcat", domain=MICROSOFT)
def quantized_concat(
    y_scale: Tensor, y_zero: Tensor, *inputs: Tensor | Narrow, axis: int
) -> Narrow:
    parts = [dequantize(*inputs[index : index + 3]) for index in range(0, len(inputs), 3)]
    return _quantized(shapes.concat(*parts, axis=axis), y_scale.detach(), y_zero, y_zero)


@lowers("QEmbedLayerNormalization", domain=MICROSOFT, gradient=(2, 3, 4, 5, 6))
def quantized_embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    *inputs: Tensor | Narrow | None,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    """Three tables, a gain and an offset, the mask, and then five scales and five zero points."""
    expect_length("the inputs after segment_ids", inputs, 16)
    word, position, segment, gamma, beta = (
        None if codes is None or scale is None else dequantize(codes, scale, zero)
        for codes, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    )
    given = (
        ids,
        segment_ids,
        word,
        position,
        segment,
        gamma,
        beta,
        None if inputs[5] is None else stored(inputs[5]),
    )
    return embed_layer_norm(*given, epsilon=epsilon)[:2]
