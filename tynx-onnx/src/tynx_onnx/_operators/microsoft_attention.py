"""The attention operators of ONNX Runtime's domain."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend.arrays import slice_axis, zeros_as
from tynx.extend.primitives import add, concat, scatter, softmax, take
from tynx.extend.sizes import size_max
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.attention import (
    as_bias,
    attend,
    capped,
    merge_heads,
    rotary_embedding,
    rotated,
    scores_of,
    split_heads,
    weighted_values,
)
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    counting,
    expanded,
    expect_length,
    expect_rank,
    reshaped,
)
from tynx_onnx._operators.microsoft import biased
from tynx_onnx._operators.microsoft_quantization import integer_product_to_float
from tynx_onnx._operators.normalization import rms_norm
from tynx_onnx._operators.padding import pad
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


@lowers("Attention", domain=MICROSOFT)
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
    total = _bias(q, k.shape[2], k.shape[2] - q.shape[2], mask, bias, causal, fill)
    present = tynx.stack([k, v]) if k.shape[3] == v.shape[3] else None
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
    causal = unidirectional and q.shape[2] > 1
    total = _bias(q, k.shape[2], past, mask, attention_bias, causal, mask_filter_value)
    scores = None
    if ctx.wants(3):
        scores = biased(scores_of(q, k, _scale(scale, q)).to(q.dtype), total)
    return merge_heads(attend(q, k, v, total, _scale(scale, q))), k, v, scores


def _cached(past: Tensor | None, new: Tensor, positions: Tensor, total: int) -> Tensor:
    """A cache of at least `total` positions, with each sequence's new entries written in."""
    if past is None:
        past = zeros_as(new, (*new.shape[:2], 0, new.shape[3]))
    room = pad(past, [0, size_max(total - past.shape[2], 0)], axes=[2])
    return scatter(room, expanded(positions, *new.shape), new, axis=2, reduce="set")


def _softmax_with_sink(logits: Tensor, sink: Tensor | None) -> Tensor:
    """Softmax with one more logit for each head, 0 by default, whose weight goes nowhere."""
    extra = zeros_as(logits, ()) if sink is None else along(sink.to(logits.dtype), 1, 4)
    joined = concat(logits, expanded(extra, *logits.shape[:3], 1), axis=3)
    return slice_axis(softmax(joined, axis=3), 3, 0, logits.shape[3])


@lowers("GroupQueryAttention", domain=MICROSOFT, ignores=("kv_cache_bit_width",))
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total_length: int | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    if last_positions is None or total_length is None:
        raise ValueError("expected the inputs seqlens_k and total_sequence_length")
    if k_scale is not None or v_scale is not None:
        raise NotImplementedError("expected a cache of floats, got the scales of a quantised one")
    if key is None or value is None:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = pieces(heads, [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = (
            split_heads(query, num_heads),
            *(split_heads(x, kv_num_heads) for x in (key, value)),
        )
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]

    # A first prompt starts at 0, and may be padded on the right. Later tokens end each sequence.
    batch, count = q.shape[0], q.shape[2]
    last = reshaped(last_positions.long(), batch, 1, 1, 1)
    positions = counting(count, q, 2, 4) + (last + (1 - count)).relu()
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("expected cos_cache and sin_cache, as do_rotary is set")
        ids = positions[..., 0] if position_ids is None else position_ids.long().unsqueeze(1)
        cos, sin = take(cos, ids, axis=0), take(sin, ids, axis=0)
        q, k = rotated(q, cos, sin, rotary_interleaved), rotated(k, cos, sin, rotary_interleaved)
    present = [_cached(*pair, positions, total_length) for pair in ((past_key, k), (past_value, v))]
    k, v = (x if x.shape[2] == total_length else slice_axis(x, 2, 0, total_length) for x in present)

    # A padding query looks from its sequence's last position, so that it sees some key.
    columns, viewpoints = counting(total_length, q), tynx.minimum(positions, last)
    allowed = columns <= (viewpoints if causal else last)
    if local_window_size >= 0:
        allowed = allowed & (columns > viewpoints - local_window_size)
    bias = as_bias(allowed, q)
    bias = bias if attention_bias is None else bias + attention_bias[..., :total_length]
    has_sink = smooth_softmax == 1 or head_sink is not None
    if softcap or has_sink:
        logits = capped(scores_of(q, k, _scale(scale, q)), softcap) + bias
        weights = _softmax_with_sink(logits, head_sink) if has_sink else softmax(logits, axis=3)
        y = weighted_values(weights, v).to(q.dtype)
    else:
        y = attend(q, k, v, bias, _scale(scale, q))
    return merge_heads(y), present[0], present[1]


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
