"""The attention operators of ONNX Runtime's domain."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.arrays import slice_axis
from tynx.extend.primitives import add, concat, gather, take
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.attention import (
    as_bias,
    attend,
    attend_causally,
    merge_heads,
    rotary_embedding,
    scores_of,
    split_heads,
)
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    constant,
    counting,
    expect_length,
    expect_rank,
    permuted,
    reshaped,
)
from tynx_onnx._operators.microsoft import biased
from tynx_onnx._operators.microsoft_quantization import integer_product_to_float
from tynx_onnx._operators.shapes import pieces


def _scale(scale: float, q: Tensor) -> float:
    return scale or 1 / math.sqrt(q.shape[3])


def _unmasked(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """The keys to attend to, from a mask or from the ends and starts of the sequences."""
    batch, queries = q.shape[0], q.shape[2]
    if mask.ndim == 2:
        return reshaped(mask, mask.shape[0], 1, 1, mask.shape[1]) > 0
    if mask.ndim == 3:
        return mask.unsqueeze(1) > 0
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise ValueError(f"expected a mask for a batch of {batch}, got shape {list(mask.shape)}")
    columns = counting(keys, q)
    allowed = columns < along(mask[:batch], 0, 4)
    return (
        allowed & (columns >= along(mask[batch:], 0, 4)) if mask.shape == (2 * batch,) else allowed
    )


def _bias(
    q: Tensor,
    keys: int,
    past: int,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: int,
    fill: float,
) -> Tensor | None:
    terms = [] if bias is None else [bias]
    if mask is not None:
        # A finite fill must stay finite in float16, or a row with no key would be NaN.
        lowest = max(fill, -60000.0) if q.dtype is tynx.float16 else fill
        terms.append(as_bias(_unmasked(mask, q, keys), q, lowest))
    if causal:
        terms.append(as_bias(counting(keys, q) <= counting(q.shape[2], q, 0, 2) + past, q))
    return reduce(add, terms) if terms else None


@lowers("Attention", domain=MICROSOFT, ignores=("rotary_embedding_dim",))
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    projected = biased(x @ weights, bias)
    settings = num_heads, qkv_hidden_sizes, scale, unidirectional, mask_filter_value
    return _self_attention(projected, mask, past, attention_bias, *settings)


@lowers("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor | None]:
    projected = integer_product_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    settings = num_heads, None, scale, unidirectional, mask_filter_value
    return _self_attention(projected, mask, past, None, *settings)


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    heads: int,
    sizes: list[int] | None,
    scale: float,
    causal: int,
    fill: float,
) -> tuple[Tensor, Tensor | None]:
    expect_rank("an input", projected, 3)
    sizes = sizes or [projected.shape[2] // 3] * 3
    expect_length("qkv_hidden_sizes", sizes, 3)
    q, k, v = (split_heads(part, heads) for part in pieces(projected, sizes, 2))
    if past is not None:
        expect_rank("past", past, 5)
        k, v = concat(past[0], k, axis=2), concat(past[1], v, axis=2)
    present = tynx.stack([k, v]) if k.shape[3] == v.shape[3] else None
    earlier = k.shape[2] - q.shape[2]
    if causal and mask is None and bias is None:
        return merge_heads(attend_causally(q, k, v, earlier, _scale(scale, q))), present
    total = _bias(q, k.shape[2], earlier, mask, bias, causal, fill)
    return merge_heads(attend(q, k, v, total, _scale(scale, q))), present


def _heads_of(x: Tensor, bias: Tensor | None, start: int, heads: int) -> Tensor:
    if x.ndim == 4:  # Projected already, with its bias, as a cross-attention's cache is.
        return x
    part = None if bias is None else slice_axis(bias, 0, start, x.shape[2])
    return split_heads(biased(x, part), heads)


@lowers("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor | None, ...]:
    parts = [x for x in (query, key, value) if x is not None]
    if parts[-1].ndim == 5:  # Packed as (batch, length, heads, 2 or 3, size).
        packed = parts.pop()
        parts += [part.flatten(2) for part in pieces(packed, [1] * packed.shape[3], 3)]
    if len(parts) != 3:
        raise ValueError("expected a query, a key and a value, apart or packed")
    width = parts[0].shape[-1]
    q, k, v = (_heads_of(x, bias, index * width, num_heads) for index, x in enumerate(parts))
    past = 0
    if past_key is not None and past_value is not None:
        past, k, v = past_key.shape[2], concat(past_key, k, axis=2), concat(past_value, v, axis=2)
    is_plain = mask is None and attention_bias is None and not ctx.wants(3)
    if unidirectional and is_plain and k.shape[2] == past + q.shape[2]:
        return merge_heads(attend_causally(q, k, v, past, _scale(scale, q))), k, v, None
    causal = unidirectional and q.shape[2] > 1
    total = _bias(q, k.shape[2], past, mask, attention_bias, causal, mask_filter_value)
    scores = None
    if ctx.wants(3):
        scores = biased(scores_of(q, k, _scale(scale, q)).to(q.dtype), total)
    return merge_heads(attend(q, k, v, total, _scale(scale, q))), k, v, scores


@lowers("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_by_position(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    expect_rank("an input", x, 3, 4)
    expect_rank("cos_cache", cos, 2)
    if scale != 1:
        raise NotImplementedError(f"expected scale=1, got {scale}")
    if position_ids.ndim < 2:  # The first position, of all sequences.
        position_ids = counting(x.shape[-2], x, 1, 2) + reshaped(position_ids)
    half = rotary_embedding_dim // 2 or cos.shape[1]
    return rotary_embedding(
        x,
        cos[:, :half],
        sin[:, :half],
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * half),
        rotary_embedding_dim=2 * half,
    )


@lowers("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: list[int],
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Each angle follows one of a token's three positions: in time, in height or in width."""
    expect_rank("an input", x, 3, 4)
    expect_rank("cos_cache", cos, 2)
    expect_length("mrope_section", mrope_section, 3)
    half = rotary_embedding_dim // 2 or cos.shape[1]
    if min(mrope_section) < 0 or sum(mrope_section) != half:
        raise ValueError(f"expected sections that add up to {half}, got {mrope_section}")
    if position_ids.ndim != 3 or position_ids.shape[0] != 3:
        raise ValueError(f"expected positions [3, batch, length], got {list(position_ids.shape)}")
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        streams[:] = 0
        for stream in (1, 2):
            streams[stream : 3 * mrope_section[stream] : 3] = stream
    rows = take(permuted(position_ids.long(), 1, 2, 0), constant(streams, x, "int64"), axis=2)
    flat = reshaped(rows, rows.shape[0] * rows.shape[1], half)
    cos, sin = (reshaped(gather(t[:, :half], flat, axis=0), *rows.shape) for t in (cos, sin))
    return rotary_embedding(
        x,
        cos * scale,
        sin * scale,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * half),
        rotary_embedding_dim=2 * half,
    )
