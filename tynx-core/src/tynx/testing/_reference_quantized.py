"""What the primitives of quantised and language models must return. Operands are float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._data import Array, Ints
from ._reference_optional import OPTIONAL


def _saturate(x: Any, low: float, high: float) -> Any:
    return np.where(np.isnan(x), low, np.clip(x, low, high))


def _quantize(x: Array, scale: Any, zero: Any, low: int, high: int, dtype: str) -> Any:
    return _saturate(np.rint(x / scale) + zero, low, high)


def _quantize_dynamic(x: Array) -> tuple[Any, ...]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 or 1.0
    zero = np.rint(-low / scale)
    return _quantize(x, scale, zero, 0, 255, "uint8"), scale, zero


def _output(t: Any, dtype: str, low: float, high: float, zero: int) -> Any:
    return np.clip(t, low, high) if dtype == "float32" else _saturate(np.rint(t), low, high) + zero


def _finish(t: Any, residual: tuple[Array, ...], how: dict[str, Any]) -> Any:
    if residual:
        own = _saturate(np.rint(t), how["own_low"], how["own_high"]) if how["rounds"] else t
        t = own * how["own_gain"] + (residual[0] - how["residual_zero"]) * how["residual_gain"]
    return _output(t, how["dtype"], how["low"], how["high"], how["zero"])


def _window_of(how: dict[str, Any]) -> dict[str, Ints]:
    return {name: how[name] for name in ("strides", "pads_before", "pads_after", "dilations")}


def _conv_integer(x: Array, weight: Array, x_zero: Array, weight_zero: Array, **how: Any) -> Any:
    centred = weight - weight_zero.reshape(-1, *[1] * (weight.ndim - 1))
    return OPTIONAL["conv"](x - x_zero, centred, groups=how["groups"], **_window_of(how))


def _conv_quantized(*operands: Array, **how: Any) -> Any:
    scale, bias = (x.reshape(-1, *[1] * (operands[0].ndim - 2)) for x in operands[4:6])
    return _finish(_conv_integer(*operands[:4], **how) * scale + bias, operands[6:], how)


def _matmul_quantized(*operands: Array, **how: Any) -> Any:
    a, b, a_zero, b_zero, scale, bias = operands[:6]
    return _finish((a - a_zero) @ (b - b_zero) * scale + bias, operands[6:], how)


def _pool_quantized(
    x: Array, kernel: Ints, mean: bool, x_zero: int, gain: float, **how: Any
) -> Any:
    if mean:
        pooled = OPTIONAL["avg_pool"](x - x_zero, kernel, **_window_of(how))
    else:
        pooled = np.maximum(OPTIONAL["max_pool"](x, kernel, **_window_of(how)), 0) - x_zero
    return _finish(pooled * gain, (), how)


def _combine_quantized(a: Array, b: Array, multiplies: bool, **how: Any) -> Any:
    a, b = (a - how["a_zero"]) * how["a_gain"], (b - how["b_zero"]) * how["b_gain"]
    return _finish(a * b if multiplies else a + b, (), how)


def _weight(codes: Array, scales: Array, *more: Array, bits: int, depth: int) -> Any:
    rows, blocks, size = codes.shape
    digits = np.unpackbits(codes.astype(np.uint8), axis=2, bitorder="little")
    fields = digits.reshape(rows, blocks, size * 8 // bits, bits) @ (1 << np.arange(bits))
    if more and more[0].ndim == 1:
        steps = more[0][fields]
    else:
        steps = fields - (more[0][..., None] if more else 2 ** (bits - 1))
    return (steps * scales[..., None]).reshape(rows, blocks * size * 8 // bits)[:, :depth]


def _matmul_blocks(x: Array, *weight: Array, bits: int, rounds: bool) -> Any:
    return x @ _weight(*weight, bits=bits, depth=x.shape[-1]).T


def _root_mean_square(x: Array, eps: float) -> Any:
    return np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def _rms_norm_backward(g: Array, x: Array, weight: Array, eps: float) -> Any:
    root, h = _root_mean_square(x, eps), g * weight
    return h / root - x * (h * x).mean(-1, keepdims=True) / root**3


def _rotary(x: Array, cos: Array, sin: Array, interleaved: bool) -> Any:
    y, pairs = x.copy(), np.arange(cos.shape[2])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[:, None]
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def _ungrouped(q: Array, k: Array, v: Array, starts: Array, window: int) -> tuple[Any, ...]:
    """The operands of the same plain attention."""
    keys = np.arange(k.shape[2])
    own = np.clip(starts[:, None] + np.arange(q.shape[2]), 0, len(keys) - 1)[:, None, :, None]
    seen = (keys <= own) & (keys > own - (window or np.inf))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return q, k, v, np.where(seen, 0, -np.inf)


def _causal_attention(
    q: Array, k: Array, v: Array, starts: Array, scale: float, window: int
) -> Any:
    return OPTIONAL["attention"](*_ungrouped(q, k, v, starts, window), scale=scale)


def _causal_attention_backward(
    g: Array, q: Array, k: Array, v: Array, starts: Array, scale: float, window: int
) -> tuple[Any, ...]:
    dq, *others = OPTIONAL["attention_backward"](
        g, *_ungrouped(q, k, v, starts, window), scale=scale
    )
    sharing = q.shape[1] // k.shape[1]
    return dq, *(x.reshape(*k.shape[:2], sharing, *x.shape[2:]).sum(2) for x in others)


QUANTIZED: dict[str, Callable[..., Any]] = {
    "quantize": _quantize,
    "dequantize": lambda codes, scale, zero: (codes - zero) * scale,
    "quantize_dynamic": _quantize_dynamic,
    "lookup": lambda codes, table: table[codes.astype(np.int64) & 255],
    "conv_integer": _conv_integer,
    "conv_quantized": _conv_quantized,
    "matmul_quantized": _matmul_quantized,
    "pool_quantized": _pool_quantized,
    "combine_quantized": _combine_quantized,
    "dequantize_blocks": _weight,
    "matmul_blocks": _matmul_blocks,
    "matmul_blocks_input_grad": lambda g, *weight, **how: g @ _weight(*weight, **how),
    "rms_norm": lambda x, weight, eps: x / _root_mean_square(x, eps) * weight,
    "rms_norm_backward": _rms_norm_backward,
    "rotary": _rotary,
    "causal_attention": _causal_attention,
    "causal_attention_backward": _causal_attention_backward,
}
