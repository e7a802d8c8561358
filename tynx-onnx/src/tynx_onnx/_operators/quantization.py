"""Quantisation, and arithmetic on quantised integers."""

from __future__ import annotations

import math
from typing import Any

import tynx
from tynx import Tensor
from tynx.extend import arrays, primitives
from tynx.extend.arrays import Window, keep_where, transposed, zeros_as
from tynx.extend.primitives import matmul_integer, maximum, minimum, round_
from tynx.extend.sizes import replaced
from tynx_onnx._ir.dtypes import dtype_name
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators import reductions
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    as_float,
    axis_of,
    clamped,
    expanded,
    operand,
    reshaped,
    tensor_dtype,
)
from tynx_onnx._operators.convolution import conv_settings, kernel_of
from tynx_onnx._operators.narrow import integer_range, narrowed, stored, straight_through
from tynx_onnx._operators.windows import AutoPad, spatial_shape, window_over

# float32 adds this many products of 8-bit differences without rounding.
_EXACT_TERMS = 2**24 // 255**2


def _is_single(values: Tensor) -> bool:
    return math.prod(values.shape) == 1


def per_element(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points of the tensor, of an axis or of blocks, shaped to broadcast to `x`."""
    if _is_single(values):
        return reshaped(values)
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]
    wanted = replaced(x.shape, axis, -(-length // block_size)) if block_size > 0 else (length,)
    if values.shape != wanted:
        raise ValueError(
            f"expected one scale and zero point, or those of shape {list(wanted)}; got "
            f"{list(values.shape)}"
        )
    if block_size <= 0:
        return along(values, axis, x.ndim)
    blocks = wanted[axis]
    columns = reshaped(values, *replaced(wanted, axis, blocks, 1))
    repeated = expanded(columns, *replaced(wanted, axis, blocks, block_size))
    whole = reshaped(repeated, *replaced(wanted, axis, blocks * block_size))
    return whole if length % block_size == 0 else arrays.slice_axis(whole, axis, 0, length)


@lowers("QuantizeLinear", since=10, gradient=(0,))
@lowers("QuantizeLinear", domain=MICROSOFT, gradient=(0,))
def quantize(
    x: Tensor,
    scale: Tensor | Narrow,
    zero_point: Tensor | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Narrow:
    dtype = dtype_name(output_dtype) if output_dtype else "uint8"
    if zero_point is not None:
        if output_dtype and zero_point.dtype != dtype:
            raise TypeError(f"expected a zero point of {dtype}, got {zero_point.dtype}")
        dtype = str(zero_point.dtype)
    divisor = stored(scale).detach()
    if precision or not divisor.dtype.is_floating_point:
        divisor = divisor.to(tensor_dtype(precision)) if precision else as_float(divisor)
    steps = as_float(x.to(divisor.dtype) / per_element(divisor, x, axis, block_size))
    zero = None
    if zero_point is not None:
        zero = per_element(stored(zero_point).detach().to(steps.dtype), x, axis, block_size)
    if dtype.startswith("float"):
        return narrowed(steps if zero is None else steps + zero, dtype, bool(saturate))
    rounded = round_(steps.detach()) if zero is None else round_(steps.detach()) + zero
    limited = clamped(rounded, *integer_range(dtype))
    return Narrow(straight_through(limited, steps, limited == rounded), dtype)


@lowers("DequantizeLinear", since=10, gradient=(0, 1))
@lowers("DequantizeLinear", domain=MICROSOFT, gradient=(0, 1))
def dequantize(
    x: Tensor | Narrow,
    scale: Tensor | Narrow,
    zero_point: Tensor | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    factor = stored(scale)
    wide = as_float(factor)
    steps = stored(x).to(wide.dtype)
    if zero_point is not None:
        zero = stored(zero_point).detach().to(wide.dtype)
        steps = steps - per_element(zero, steps, axis, block_size)
    y = steps * per_element(wide, steps, axis, block_size)
    return y.to(tensor_dtype(output_dtype) if output_dtype else factor.dtype)


def requantized(steps: Tensor, zero_point: Tensor) -> Tensor:
    """Multiples of a scale, as integers of the zero point's dtype."""
    shifted = round_(steps) + reshaped(zero_point).float()
    return clamped(shifted, *integer_range(zero_point.dtype)).to(zero_point.dtype)


@lowers("DynamicQuantizeLinear", since=11, gradient=False)
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, axes = x.detach(), tuple(range(x.ndim))
    low = minimum(reductions.least(x, axes, False), operand(0, x))
    high = maximum(reductions.greatest(x, axes, False), operand(0, x))
    scale = keep_where(high != low, (high - low) / 255, 1)
    zero_point = round_(clamped(-low / scale, 0, 255)).to(tynx.uint8)
    return requantized(x / scale, zero_point), scale, zero_point


def _by_row(values: Tensor) -> Tensor:
    """Values of the left operand of a product: one, or one for each row."""
    if _is_single(values):
        return reshaped(values)
    return along(values, 0, 2) if values.ndim == 1 else values


def _by_column(values: Tensor) -> Tensor:
    return reshaped(values) if _is_single(values) else values


@lowers("MatMulInteger", since=10)
def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero = zeros_as(a, ()) if a_zero is None else _by_row(a_zero)
    b_zero = zeros_as(b, ()) if b_zero is None else _by_column(b_zero)
    if a.ndim > 1 and b.ndim > 1 and a_zero.ndim == 0 and b_zero.ndim <= 1:
        return matmul_integer(a, b, a_zero, b_zero)
    return (a.int() - a_zero.int()) @ (b.int() - b_zero.int())


def product_scale(a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return _by_row(a_scale).float() * _by_column(b_scale).float()


@lowers("QLinearMatMul", since=10, gradient=False)
def quantized_product(
    a: Tensor | Narrow,
    a_scale: Tensor,
    a_zero: Tensor | Narrow,
    b: Tensor | Narrow,
    b_scale: Tensor,
    b_zero: Tensor | Narrow,
    y_scale: Tensor,
    y_zero: Tensor | Narrow,
) -> Tensor | Narrow:
    operands = (a, b, a_zero, b_zero)
    if any(x.dtype.startswith("float") for x in operands):
        left, right, left_zero, right_zero = (stored(x).detach().float() for x in operands)
        sums = (left - _by_row(left_zero)) @ (right - _by_column(right_zero))
    else:
        sums = integer_product(*(stored(x).to(x.dtype) for x in operands)).float()
    steps = (sums * (product_scale(a_scale, b_scale) / reshaped(y_scale).float())).detach()
    if y_zero.dtype.startswith("float"):
        return narrowed(steps + reshaped(stored(y_zero).detach()), y_zero.dtype)
    return requantized(steps, stored(y_zero).to(y_zero.dtype))


def _float_conv(x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, **settings: Any) -> Tensor:
    """The sums of an integer convolution, to float32's precision."""
    weight = w.float() - per_element(w_zero.float(), w, 0)
    return round_(primitives.conv(x.float() - reshaped(x_zero).float(), weight, **settings))


def _exact_conv(
    x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, window: Window, groups: int
) -> Tensor:
    """An integer convolution as a matrix product of its windows."""
    size, rank, batch = x.shape[2:], x.ndim - 2, x.shape[0]
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ValueError(
            f"expected a weight that suits {x.shape[1]} channels in {groups} groups, got shape "
            f"{list(w.shape)}"
        )
    counts, x_zero = window.counts(size), reshaped(x_zero)
    padded = map(sum, zip(size, window.pads_before, window.pads_after, strict=True))
    canvas = expanded(x_zero, *x.shape[:2], *padded)
    x = primitives.slice_assign(canvas, x, starts=(0, 0, *window.pads_before), steps=(1,) * x.ndim)
    columns = window._replace(pads_before=(0,) * rank, pads_after=(0,) * rank).unfold(x)
    terms, filters = math.prod(w.shape[1:]), w.shape[0] // groups
    rows = transposed(reshaped(columns, batch, groups, terms, math.prod(counts)))
    lead = (groups,) if groups > 1 else ()
    if not _is_single(w_zero) and lead:
        w_zero = reshaped(w_zero, groups, 1, filters)
    sums = integer_product(rows, transposed(reshaped(w, *lead, filters, terms)), x_zero, w_zero)
    return reshaped(transposed(sums), batch, w.shape[0], *counts)


@lowers("ConvInteger", since=10)
def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    kernel = kernel_of(w, kernel_shape)
    window = window_over(spatial_shape(x), kernel, strides, pads, dilations, auto_pad)
    x_zero = zeros_as(x, ()) if x_zero is None else x_zero
    w_zero = zeros_as(w, ()) if w_zero is None else w_zero
    if group > 1 and math.prod(w.shape[1:]) <= _EXACT_TERMS:
        return _float_conv(x, w, x_zero, w_zero, **conv_settings(window, group)).int()
    return _exact_conv(x, w, x_zero, w_zero, window, group)


@lowers("QLinearConv", since=10, gradient=False)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    kernel = kernel_of(w, kernel_shape)
    window = window_over(spatial_shape(x), kernel, strides, pads, dilations, auto_pad)
    sums = _float_conv(x, w, x_zero, w_zero, **conv_settings(window, group))
    if bias is not None:
        sums = sums + along(bias.float(), 1, sums.ndim)
    factor = reshaped(x_scale) * per_element(w_scale, sums, 1) / reshaped(y_scale)
    return requantized(sums * factor, y_zero)
