"""Attention and rotary embeddings, and the pieces that ONNX Runtime's versions of them share."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import filled, keep_where, transposed
from tynx.extend.primitives import add, bitwise_and, concat, matmul, softmax, take, tanh
from tynx.extend.sizes import same
from tynx_onnx._operators import reductions
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    along,
    as_float,
    counting,
    expanded,
    expect_broadcast,
    expect_rank,
    operand,
    permuted,
    reshaped,
    tensor_dtype,
)
from tynx_onnx._operators.padding import pad


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """`[batch, length, heads × size]` as `[batch, heads, length, size]`."""
    expect_rank("an input", x, 3)
    if not heads or heads < 0 or x.shape[2] % heads:
        raise ValueError(f"expected a number of heads that divides {x.shape[2]}, got {heads}")
    return permuted(reshaped(x, *x.shape[:2], heads, x.shape[2] // heads), 0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return reshaped(permuted(x, 0, 2, 1, 3), batch, length, heads * size)


def as_bias(allowed: Tensor, like: Tensor, forbidden: float = -math.inf) -> Tensor:
    """A bool mask as what to add to the scores."""
    return keep_where(allowed, operand(0, like), forbidden)


def _group_size(q: Tensor, k: Tensor) -> int:
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"expected a multiple of {k.shape[1]} query heads, got {q.shape[1]}")
    return q.shape[1] // k.shape[1]


def _by_group(x: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """`[b, q's heads, m, n]` as `[b, k's heads, rows, n]`, so that keys need no copying."""
    group = _group_size(q, k)
    if group == 1 or same(x.shape[1:3], (1, 1)):
        return x
    heads = 1 if x.shape[1] == 1 else k.shape[1]
    x = expanded(x, heads * group, q.shape[2], x.shape[3])
    return reshaped(x, x.shape[0], heads, group * q.shape[2], x.shape[3])


def scores_of(q: Tensor, k: Tensor, scale: float) -> Tensor:
    products = matmul(_by_group(as_float(q), q, k), transposed(as_float(k)))
    return reshaped(products, *q.shape[:3], k.shape[2]) * scale


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    sums = matmul(_by_group(weights, weights, v), v.to(weights.dtype))
    return reshaped(sums, *weights.shape[:3], v.shape[3])


def capped(scores: Tensor, softcap: float) -> Tensor:
    return tanh(scores / softcap) * softcap if softcap else scores


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Attention over 4-d operands, where several heads of `q` may share one of `k` and `v`."""
    masks = []
    if bias is not None:
        masks.append(_by_group(reshaped(bias, *(1, 1, 1, 1, *bias.shape)[-4:]), q, k).to(q.dtype))
    y = primitives.attention(_by_group(q, q, k), k, v.to(q.dtype), *masks, scale=float(scale))
    return reshaped(y, *q.shape[:3], v.shape[3])


def attend_causally(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | int, scale: float, window: int = 0
) -> Tensor:
    """The first query stands at `starts`. Each sees all keys up to its own, or `window`."""
    _group_size(q, k)
    if not isinstance(starts, Tensor):
        starts = filled(q.shape[:1], starts, tynx.int64, q.device)
    starts, v = reshaped(starts, q.shape[0]), v.to(q.dtype)
    return primitives.causal_attention(q, k, v, starts, scale=float(scale), window=window)


def _given_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    bias = as_bias(mask, q) if mask.dtype == "bool" else mask.to(q.dtype)
    if bias.ndim and bias.shape[-1] < keys:
        bias = pad(bias, [0, keys - bias.shape[-1]], -math.inf, [-1])
    expect_broadcast("the mask", bias, (*q.shape[:3], keys))
    return bias


def _visible(
    q: Tensor, keys: int, past: int, lengths: Tensor | None, left: int, right: int
) -> Tensor | None:
    """Which keys lie within each query's window, and before the padding."""
    columns, rows, conditions = counting(keys, q), counting(q.shape[2], q, 0, 2), []
    if lengths is None:
        rows = rows + past
    else:
        rows = rows + (along(lengths, 0, 4) - q.shape[2])
        conditions.append(columns < along(lengths, 0, 4))
    if left >= 0:
        conditions.append(columns >= rows - left)
    if right >= 0:
        conditions.append(columns <= rows + right)
    return reduce(bitwise_and, conditions) if conditions else None


@lowers("Attention", since=23)
def attention(
    ctx: Context,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Tensor | None, ...]:
    packed = q.ndim == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    for name, x in (("Q", q), ("K", k), ("V", v)):
        expect_rank(name, x, 4)
    past = 0
    if past_key is not None and past_value is not None and lengths is None:
        past, k, v = past_key.shape[2], concat(past_key, k, axis=2), concat(past_value, v, axis=2)
    elif past_key is not None or past_value is not None:
        raise ValueError("expected past_key and past_value together, and not with nonpad_kv_seqlen")

    keys, right = k.shape[2], 0 if is_causal else right_window_size
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    in_double = softmax_precision is not None and tensor_dtype(softmax_precision) == "float64"
    is_fused = not (softcap or ctx.wants(3) or in_double)
    is_only_causal = right == 0 and mask is None and lengths is None
    if is_fused and is_only_causal and keys >= past + q.shape[2]:
        y = attend_causally(q, k, v, past, scale, max(left_window_size + 1, 0))
        return merge_heads(y) if packed else y, k, v, None

    biases = [] if mask is None else [_given_mask(mask, q, keys)]
    if (visible := _visible(q, keys, past, lengths, left_window_size, right)) is not None:
        biases.append(as_bias(visible, q))
    bias = safe = reduce(add, biases) if biases else None
    sighted = None
    if bias is not None and (mask is not None or lengths is not None or left_window_size >= 0):
        # A query that sees no key gives zeros. Softmax must not see its row: that would be NaN.
        sighted = reductions.greatest(bias.detach(), (bias.ndim - 1,), True) != -math.inf
        safe = keep_where(sighted, bias)

    shown = None
    if not is_fused:
        scores = scores_of(q, k, scale)
        limited = capped(scores, softcap)
        logits = limited if safe is None else limited + safe
        weights = softmax(logits.double() if in_double else logits, axis=3).to(scores.dtype)
        weights = weights if sighted is None else keep_where(sighted, weights)
        y = weighted_values(weights, v).to(q.dtype)
        stages = scores, limited, limited if bias is None else limited + bias, weights
        shown = stages[qk_matmul_output_mode].to(q.dtype)
    else:
        y = attend(q, k, v, safe, scale)
        y = y if sighted is None else keep_where(sighted, y)
    return merge_heads(y) if packed else y, k, v, shown


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn pairs of the leading features of 4-d heads, by angles `[batch, length, pairs]`."""
    size, half = x.shape[3], cos.shape[2]
    if 2 * half > size:
        raise ValueError(f"expected at most {size // 2} angles for a head of {size}, got {half}")
    cos, sin = (expanded(angles.to(x.dtype), x.shape[2], half) for angles in (cos, sin))
    return primitives.rotary(x, cos, sin, interleaved=bool(interleaved))


@lowers("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    expect_rank("an input", x, 3, 4)
    if x.ndim == 3 and (num_heads < 1 or x.shape[2] % num_heads):
        raise ValueError(f"expected num_heads that divides {x.shape[2]}, got {num_heads}")
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    if position_ids is not None:
        cos, sin = (take(table, position_ids.long(), axis=0) for table in (cos, sin))
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos.ndim != 3 or cos.shape != sin.shape or cos.shape[2] != half:
        raise ValueError(
            f"expected {half} cosines and sines for each position of each sequence, got shapes "
            f"{list(cos.shape)} and {list(sin.shape)}"
        )
    y = rotated(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(y)
