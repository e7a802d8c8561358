"""DequantizePacked: GGUF's block formats, other than those that need a lattice codebook.

Each decoder takes the bytes of all blocks, as int32 `[blocks, bytes]`, and gives float32 values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where
from tynx.extend.primitives import take, where
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import MICROSOFT, constant, reshaped, tensor_dtype

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """The `bits`-wide fields of each row's bytes: the lowest of `run` bytes, then their next."""
    *lead, count = data.shape
    shifts = constant(np.arange(0, 8, bits)[:, None], data)
    planes = (reshaped(data, *lead, count // run, 1, run) >> shifts) & ((1 << bits) - 1)
    return reshaped(planes, *lead, count * 8 // bits)


def _looked_up(table: object, codes: Tensor) -> Tensor:
    return take(constant(table, codes, "float32"), codes.long(), axis=0)


def _ieee(data: Tensor, start: int, size: int = 2) -> Tensor:
    """The little-endian float16 or float32 at one place of each block."""
    exponent_bits, mantissa_bits = (5, 10) if size == 2 else (8, 23)
    word = (
        data[:, start : start + size].long() << constant(np.arange(size) * 8, data, "int64")
    ).sum(1, keepdim=True)
    top = (1 << exponent_bits) - 1
    exponent, mantissa = (word >> mantissa_bits) & top, word & ((1 << mantissa_bits) - 1)
    powers = np.exp2(np.arange(top + 1).clip(1) - top // 2)
    powers[top] = math.inf
    value = (mantissa.float() / 2**mantissa_bits + (exponent > 0)) * _looked_up(powers, exponent)
    value = keep_where((exponent < top) | (mantissa == 0), value, math.nan)
    return where(word >> (8 * size - 1) == 1, -value, value)


def _signed(data: Tensor) -> Tensor:
    return (data ^ 128) - 128


def _grouped(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each block's codes in equal groups, each with a scale and an offset to subtract."""
    count, groups = scales.shape
    values = reshaped(codes, count, groups, codes.shape[1] // groups) * scales.unsqueeze(2)
    return values if offsets is None else values - offsets.unsqueeze(2)


def _five_bits(data: Tensor, start: int) -> Tensor:
    return fields(data[:, start + 4 :], 4, 16) | fields(data[:, start : start + 4], 1) << 4


def _q2_k(data: Tensor) -> Tensor:
    scales, offsets = _ieee(data, 80) * (data[:, :16] & 15), _ieee(data, 82) * (data[:, :16] >> 4)
    return _grouped(fields(data[:, 16:80], 2, 32), scales, offsets)


def _q3_k(data: Tensor) -> Tensor:
    codes = (fields(data[:, 32:96], 2, 32) | fields(data[:, :32], 1, 32) << 2) - 4
    scales = (fields(data[:, 96:104], 4, 8) | fields(data[:, 104:108], 2, 4) << 4) - 32
    return _grouped(codes, _ieee(data, 108) * scales)


def _with_six_bit_scales(data: Tensor, codes: Tensor) -> Tensor:
    first, second, shared = data[:, 4:8], data[:, 8:12], data[:, 12:16]
    scales = tynx.cat([first & 63, (shared & 15) | (first >> 6) << 4], 1)
    offsets = tynx.cat([second & 63, (shared >> 4) | (second >> 6) << 4], 1)
    return _grouped(codes, _ieee(data, 0) * scales, _ieee(data, 2) * offsets)


def _q5_k(data: Tensor) -> Tensor:
    codes = fields(data[:, 48:], 4, 32) | fields(data[:, 16:48], 1, 32) << 4
    return _with_six_bit_scales(data, codes)


def _q6_k(data: Tensor) -> Tensor:
    codes = (fields(data[:, :128], 4, 64) | fields(data[:, 128:192], 2, 32) << 4) - 32
    return _grouped(codes, _ieee(data, 208) * _signed(data[:, 192:208]))


def _iq4_xs(data: Tensor) -> Tensor:
    scales = (fields(data[:, 4:8], 4) | fields(data[:, 2:4], 2) << 4) - 32
    levels = _looked_up(_NONLINEAR_LEVELS, fields(data[:, 8:], 4, 16))
    return _grouped(levels, _ieee(data, 0) * scales)


def _tq1_0(data: Tensor) -> Tensor:
    # A byte is a fraction of 256 in base 3. Multiplying by 3 brings its next digit to the front.
    runs = [
        (data[:, start:stop] * 3**digit & 255) * 3 >> 8
        for start, stop, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for digit in range(digits)
    ]
    return _ieee(data, 52) * (tynx.cat(runs, 1) - 1)


def _mxfp4(data: Tensor) -> Tensor:
    scales = _looked_up(np.exp2(np.arange(256) - 128), data[:, :1])
    return scales * _looked_up(_DOUBLED_FLOAT4, fields(data[:, 1:], 4, 16))


def _nvfp4(data: Tensor) -> Tensor:
    exponents, mantissas = np.divmod(np.arange(256) % 128, 8)
    halves = (mantissas / 8 + (exponents > 0)) * np.exp2(exponents.clip(1) - 8)
    halves[127] = 0
    levels = _looked_up(_DOUBLED_FLOAT4, fields(data[:, 4:], 4, 8))
    return _grouped(levels, _looked_up(halves, data[:, :4]))


class _Layout(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Tensor], Tensor]


_LAYOUTS = {
    "gguf:q1_0": _Layout(128, 18, lambda d: _ieee(d, 0) * (fields(d[:, 2:], 1) * 2 - 1)),
    "gguf:q2_0": _Layout(64, 18, lambda d: _ieee(d, 0) * (fields(d[:, 2:], 2) - 1)),
    "gguf:q4_0": _Layout(32, 18, lambda d: _ieee(d, 0) * (fields(d[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": _Layout(32, 20, lambda d: _ieee(d, 0) * fields(d[:, 4:], 4, 16) + _ieee(d, 2)),
    "gguf:q5_0": _Layout(32, 22, lambda d: _ieee(d, 0) * (_five_bits(d, 2) - 16)),
    "gguf:q5_1": _Layout(32, 24, lambda d: _ieee(d, 0) * _five_bits(d, 4) + _ieee(d, 2)),
    "gguf:q8_0": _Layout(32, 34, lambda d: _ieee(d, 0) * _signed(d[:, 2:])),
    "gguf:q8_1": _Layout(32, 36, lambda d: _ieee(d, 0) * _signed(d[:, 4:])),
    "gguf:q2_k": _Layout(256, 84, _q2_k),
    "gguf:q3_k": _Layout(256, 110, _q3_k),
    "gguf:q4_k": _Layout(256, 144, lambda d: _with_six_bit_scales(d, fields(d[:, 16:], 4, 32))),
    "gguf:q5_k": _Layout(256, 176, _q5_k),
    "gguf:q6_k": _Layout(256, 210, _q6_k),
    "gguf:q8_k": _Layout(256, 292, lambda d: _ieee(d, 0, 4) * _signed(d[:, 4:260])),
    "gguf:iq4_nl": _Layout(
        32, 18, lambda d: _ieee(d, 0) * _looked_up(_NONLINEAR_LEVELS, fields(d[:, 2:], 4, 16))
    ),
    "gguf:iq4_xs": _Layout(256, 136, _iq4_xs),
    "gguf:tq1_0": _Layout(256, 54, _tq1_0),
    "gguf:tq2_0": _Layout(256, 66, lambda d: _ieee(d, 64) * (fields(d[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": _Layout(32, 17, _mxfp4),
    "gguf:nvfp4": _Layout(64, 36, _nvfp4),
}
Format = Literal[
    "gguf:q1_0", "gguf:q2_0", "gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0",
    "gguf:q8_1", "gguf:q2_k", "gguf:q3_k", "gguf:q4_k", "gguf:q5_k", "gguf:q6_k", "gguf:q8_k",
    "gguf:iq4_nl", "gguf:iq4_xs", "gguf:tq1_0", "gguf:tq2_0", "gguf:mxfp4", "gguf:nvfp4",
]  # fmt: skip


@lowers("DequantizePacked", since=29)
def dequantize_packed(
    x: Tensor, *, format: Format, shape: list[int], output_dtype: int = 1
) -> Tensor:
    layout = _LAYOUTS[format]
    if not shape or shape[-1] % layout.elements:
        raise ValueError(f"expected a last size that is a multiple of {layout.elements}: {shape}")
    blocks = math.prod(shape) // layout.elements
    if x.dtype is not tynx.uint8 or x.shape != (blocks * layout.size,):
        raise ValueError(f"expected {blocks * layout.size} bytes for {format} of shape {shape}")
    values = layout.decode(reshaped(x.int(), blocks, layout.size))
    return reshaped(values, *shape).to(tensor_dtype(output_dtype))


# ONNX Runtime numbers the formats as GGML does.
_NUMBERED: dict[int, Format] = {
    2: "gguf:q4_0", 6: "gguf:q5_0", 8: "gguf:q8_0", 13: "gguf:q5_k", 14: "gguf:q6_k",
    20: "gguf:iq4_nl", 23: "gguf:iq4_xs", 42: "gguf:q2_0",
}  # fmt: skip


@lowers("GatherPacked", domain=MICROSOFT, gradient=False)
def gather_packed(
    table: Tensor,
    indices: Tensor,
    *,
    K: int,
    packed_type: Literal[2, 6, 8, 13, 14, 20, 23, 42],
    output_dtype: int = 16,
) -> Tensor:
    """An index out of range means row 0, as its schema says."""
    indices = indices.long()
    rows = take(table, indices * ((indices >= 0) & (indices < table.shape[0])), axis=0)
    return dequantize_packed(
        reshaped(rows, math.prod(rows.shape)),
        format=_NUMBERED[packed_type],
        shape=[*indices.shape, K],
        output_dtype=output_dtype,
    )
