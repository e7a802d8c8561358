"""ONNX Runtime's operators on weights that are packed in blocks. The weights stay packed."""

from __future__ import annotations

import math
from typing import Literal

from tynx import Tensor
from tynx.extend.arrays import from_front, keep_where, slice_axis, transposed, unpacked
from tynx.extend.primitives import flip, matmul_blocks, take
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    as_float,
    axis_of,
    constant,
    reshaped,
)
from tynx_onnx._operators.microsoft import biased
from tynx_onnx._operators.narrow import stored
from tynx_onnx._operators.quantization import (
    per_element,
)

_ROUNDS_ACTIVATIONS = 4

# The values of the 4-bit codes, by MatMulBnb4's `quant_type`: FP4, and QLoRA's normal floats.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_LEVELS = (
    (*_FP4, *(-level for level in _FP4)),
    (
        *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
    ),
)


def _expect_depth(a: Tensor, depth: int) -> None:
    if a.ndim == 0 or a.shape[-1] != depth:
        raise ValueError(f"expected A with a last axis of {depth}, got shape {list(a.shape)}")


@lowers("MatMulNBits", domain=MICROSOFT)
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
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    _expect_depth(a, K)
    blocks = -(-K // block_size)
    codes = reshaped(b, N, blocks, block_size * bits // 8)
    x = as_float(a)
    scales, zeros = reshaped(scales, N, blocks).to(x.dtype), []
    if zero_points is not None and zero_points.dtype.is_floating_point:
        zeros = [reshaped(zero_points, N, blocks).to(x.dtype)]
    elif zero_points is not None:
        packed = reshaped(zero_points, N, math.prod(zero_points.shape) // N)
        zeros = [slice_axis(unpacked(packed, bits), 1, 0, blocks)]
    if g_idx is None:
        rounds = accuracy_level == _ROUNDS_ACTIVATIONS
        y = matmul_blocks(x, codes, scales, *zeros, bits=bits, rounds=rounds)
    else:
        block_of = g_idx.long()[:K]
        steps = reshaped(unpacked(codes, bits), N, blocks * block_size)[:, :K].to(x.dtype)
        steps = steps - (take(zeros[0], block_of, axis=1).to(x.dtype) if zeros else 1 << (bits - 1))
        y = x @ transposed(steps * take(scales, block_of, axis=1))
    return biased(y.to(a.dtype), bias)


def _pairs_swapped(x: Tensor) -> Tensor:
    pairs = reshaped(x, *x.shape[:-1], x.shape[-1] // 2, 2)
    return reshaped(flip(pairs, axes=(x.ndim,)), *x.shape)


@lowers("MatMulBnb4", domain=MICROSOFT, ignores=("training_mode",))
def mat_mul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: int = 1,
) -> Tensor:
    """Blocks run on from row to row, and a byte's high half comes first."""
    _expect_depth(a, K if transB else N)
    x, scales = as_float(a), as_float(absmax)
    levels = constant(_LEVELS[quant_type], x)
    if transB and K % block_size == 0:
        blocks = K // block_size
        weight = reshaped(b, N, blocks, block_size // 2), reshaped(scales, N, blocks), levels
        return matmul_blocks(_pairs_swapped(x), *weight, bits=4, rounds=False).to(a.dtype)
    fields = _pairs_swapped(unpacked(reshaped(b, math.prod(b.shape)), 4))[: N * K]
    steps = take(levels, fields.long(), axis=0)
    matrix = reshaped(steps * per_element(scales.flatten(), steps, 0, block_size), N, K)
    return (x @ (transposed(matrix) if transB else matrix)).to(a.dtype)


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
        return (unpacked(picked(values), bits) if packed else picked(values)).to(scales.dtype)

    y, factors = codes(data), picked(scales)
    block_size = block_size or y.shape[axis]
    if zero_points is not None:
        zeros = slice_axis(codes(zero_points), y.ndim - 1, 0, factors.shape[-1])
        y = y - per_element(zeros, y, axis, block_size)
    elif packed:
        y = y - (1 << (bits - 1))
    y = keep_where(along(inside, 0, y.ndim), y * per_element(factors, y, axis, block_size))
    return reshaped(y, *indices.shape, *y.shape[1:])
