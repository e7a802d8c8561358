"""Quantisation, and arithmetic on quantised integers.

An operator on codes is `dequantize`, a float operation and `quantize`. Capture makes integer
kernels of such groups, and a gradient passes straight through them. Codes therefore travel as
floats, in a `Narrow`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tynx
from tynx import Tensor
from tynx.extend import arrays, primitives
from tynx.extend.arrays import transposed, zeros_as
from tynx.extend.primitives import matmul_integer
from tynx.extend.sizes import replaced
from tynx_onnx._ir.dtypes import bits, dtype_name
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    as_float,
    axis_of,
    constant,
    expanded,
    moved,
    operand,
    reshaped,
    tensor_dtype,
)
from tynx_onnx._operators.convolution import conv, conv_settings, kernel_of
from tynx_onnx._operators.narrow import integer_range, narrowed, stored
from tynx_onnx._operators.windows import AutoPad, spatial_shape, window_over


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
    step = per_element(divisor, x, axis, block_size)
    zero = _zero_points(zero_point, as_float(divisor), x, axis, block_size)
    if dtype.startswith("float"):
        steps = as_float(x.to(step.dtype) / step)
        return narrowed(steps if zero_point is None else steps + zero, dtype, bool(saturate))
    x = x.to(step.dtype)
    if step.dtype is not zero.dtype:  # 16-bit floats divide as they are, but can't hold every code.
        x, step = as_float(x / step), operand(1, zero)
    low, high = integer_range(dtype)
    return Narrow(primitives.quantize(x, step, zero, low=low, high=high, dtype=x.dtype), dtype)


def _zero_points(
    given: Tensor | Narrow | None, like: Tensor, x: Tensor, axis: int, block_size: int
) -> Tensor:
    if given is None:
        return operand(0, like)
    return per_element(stored(given).detach().to(like.dtype), x, axis, block_size)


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
    codes, factor = stored(x), stored(scale)
    wide = as_float(factor)
    step = per_element(wide, codes, axis, block_size)
    if _packs(x, wide, axis, block_size):
        y = _from_blocks(x, wide, zero_point, axis_of(axis, 2))
    else:
        zero = _zero_points(zero_point, wide, codes, axis, block_size)
        y = primitives.dequantize(codes, step, zero)
    return y.to(tensor_dtype(output_dtype) if output_dtype else factor.dtype)


def _packs(x: Tensor | Narrow, scale: Tensor, axis: int, block_size: int) -> bool:
    """Whether these are a matrix's integer codes in whole blocks, which a product reads packed."""
    if block_size <= 0 or len(x.shape) != 2 or scale.ndim != 2 or block_size % 8:
        return False
    is_stored = stored(x).dtype in (tynx.int8, tynx.uint8)
    return is_stored and x.shape[axis] % block_size == 0 and not _is_single(scale)


def _from_blocks(
    x: Tensor | Narrow, scale: Tensor, zero_point: Tensor | Narrow | None, axis: int
) -> Tensor:
    def by_row(values: Tensor) -> Tensor:
        return values if axis == 1 else transposed(values)

    width, low = bits(str(x.dtype)), integer_range(str(x.dtype))[0]
    fields, scales = by_row(stored(x)).int() - low, by_row(scale)
    (rows, depth), per_byte = fields.shape, 8 // width
    fields = reshaped(fields, rows, scales.shape[1], depth // scales.shape[1] // per_byte, per_byte)
    codes = (fields << constant(range(0, 8, width), fields)).sum(3).to(tynx.uint8)
    zeros = zeros_as(scales) if zero_point is None else by_row(stored(zero_point))
    zeros = (zeros.detach().int() - low).to(tynx.uint8)
    return by_row(primitives.dequantize_blocks(codes, scales, zeros, bits=width, depth=depth))


def requantize(y: Tensor, scale: Tensor, zero_point: Tensor | Narrow) -> Narrow:
    """The result of an operator on codes, which has one scale."""
    return quantize(y, reshaped(scale).float(), zero_point)


@lowers("DynamicQuantizeLinear", since=11, gradient=(0,))
def dynamic_quantize(x: Tensor) -> tuple[Narrow, Tensor, Tensor]:
    _, scale, zero_point = primitives.quantize_dynamic.many(x)
    codes = primitives.quantize(x, scale, zero_point.float(), low=0, high=255, dtype=x.dtype)
    return Narrow(codes, "uint8"), scale, zero_point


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


def product_operand(
    codes: Tensor | Narrow, scale: Tensor, zero_point: Tensor | Narrow | None, is_left: bool
) -> Tensor:
    """A factor in floats, whose scales may go by the left one's rows or the right one's columns."""
    spread, scale = _by_row if is_left else _by_column, scale.float()
    zero = operand(0, scale) if zero_point is None else stored(zero_point).detach().float()
    return primitives.dequantize(stored(codes), spread(scale), spread(zero))


@lowers("QLinearMatMul", since=10, gradient=(0, 3))
def quantized_product(
    a: Tensor | Narrow,
    a_scale: Tensor,
    a_zero: Tensor | Narrow,
    b: Tensor | Narrow,
    b_scale: Tensor,
    b_zero: Tensor | Narrow,
    y_scale: Tensor,
    y_zero: Tensor | Narrow,
) -> Narrow:
    y = product_operand(a, a_scale, a_zero, True) @ product_operand(b, b_scale, b_zero, False)
    return requantize(y, y_scale, y_zero)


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
    x_zero = zeros_as(x, ()) if x_zero is None else reshaped(x_zero)
    w_zero = zeros_as(w, ()) if w_zero is None else _by_column(w_zero)
    return primitives.conv_integer(x, w, x_zero, w_zero, **conv_settings(window, group))


def channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    """`function` of an image that ONNX Runtime may have stored with its channels last."""
    if not channels_last:
        return function(x)
    return moved(function(moved(x, x.ndim - 1, 1)), 1, x.ndim - 1)


@lowers("QLinearConv", since=10, gradient=(0, 3, 8))
@lowers("QLinearConv", domain=MICROSOFT, gradient=(0, 3, 8))
def quantized_conv(
    x: Tensor | Narrow,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor | Narrow,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | Narrow | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    channels_last: int = 0,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Narrow:
    weight = dequantize(w, w_scale, w_zero, axis=0)
    offsets = None if bias is None else dequantize(bias, reshaped(x_scale) * w_scale, axis=0)

    def convolved(image: Tensor) -> Tensor:
        how: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
        return conv(
            image, weight, offsets, auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, **how
        )

    y = channels_first(convolved, dequantize(x, x_scale, x_zero), channels_last)
    return requantize(y, y_scale, y_zero)
