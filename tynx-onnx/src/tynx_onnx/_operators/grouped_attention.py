"""ONNX Runtime's decoder attention, which rotates its heads and keeps their cache itself."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import tynx
from tynx import Tensor
from tynx.extend.arrays import slice_axis, zeros_as
from tynx.extend.primitives import concat, gather, scatter, softmax, take
from tynx.extend.sizes import same, size_max
from tynx_onnx._ir.values import Known
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.attention import (
    as_bias,
    attend,
    attend_causally,
    capped,
    merge_heads,
    rotated,
    scores_of,
    split_heads,
    weighted_values,
)
from tynx_onnx._operators.common import MICROSOFT, along, counting, expanded, expect_rank, reshaped
from tynx_onnx._operators.normalization import rms_norm
from tynx_onnx._operators.padding import pad
from tynx_onnx._operators.shapes import pieces


class _Places(NamedTuple):
    """Where each sequence's new tokens lie. Each tensor is int64, `[batch, 1, rows, 1]`."""

    lengths: Tensor
    """How many tokens it has with them, and without their padding."""
    starts: Tensor
    positions: Tensor
    total: int
    """The longest length, or more."""

    @classmethod
    def of(cls, q: Tensor, lengths: Tensor, total: int, counts: Tensor | None = None) -> _Places:
        """A first prompt starts at 0, and may be padded on the right. Later tokens end each row."""
        batch, count = q.shape[0], q.shape[2]
        lengths = expanded(
            reshaped(lengths.long(), math.prod(lengths.shape), 1, 1, 1), batch, 1, 1, 1
        )
        new = count if counts is None else reshaped(counts.long(), batch, 1, 1, 1)
        starts = (lengths - new).relu()
        return cls(lengths, starts, counting(count, q, 2, 4) + starts, total)


class _Keys(NamedTuple):
    """What the queries attend to, and the cache that is left."""

    k: Tensor
    v: Tensor
    first: Tensor | int
    """The position of each sequence's first key."""
    present: list[Tensor]

    @property
    def positions(self) -> Tensor:
        return counting(self.k.shape[2], self.k, 3, 4) + self.first


def _split(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared: int
) -> list[Tensor]:
    if key is None or value is None:
        return pieces(split_heads(query, heads + 2 * shared), [heads, shared, shared], 1)
    return [split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)]


def _turned(
    heads: list[Tensor], ids: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: int
) -> list[Tensor]:
    if cos is None or sin is None:
        raise ValueError("expected cos_cache and sin_cache, as do_rotary is set")
    cos, sin = take(cos, ids, axis=0), take(sin, ids, axis=0)
    return [rotated(x, cos, sin, interleaved) for x in heads]


def _written(cache: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    return scatter(cache, expanded(rows, *new.shape), new, axis=2, reduce="set")


def _grown(past: Tensor | None, new: Tensor, places: _Places, is_unpadded: bool) -> Tensor:
    """A cache of at least `places.total` positions, with each sequence's new entries written in."""
    if past is None or same(past.shape[2], 0):
        if new.shape[2] == places.total:
            return new
        past = zeros_as(new, (*new.shape[:2], 0, new.shape[3]))
    if past.shape[2] + new.shape[2] != places.total:
        room = pad(past, [0, size_max(places.total - past.shape[2], 0)], axes=[2])
        return _written(room, places.positions, new)
    joined = concat(past, new, axis=2)
    return joined if is_unpadded else _written(joined, places.positions, new)


def _whole(present: list[Tensor], total: int) -> _Keys:
    k, v = (x if x.shape[2] == total else slice_axis(x, 2, 0, total) for x in present)
    return _Keys(k, v, 0, present)


def _slid(pasts: list[Tensor | None], news: list[Tensor], places: _Places, window: int) -> _Keys:
    """A cache of a fixed size. When it is full, it drops at once all that the window has left."""
    given = [past for past in pasts if past is not None]
    capacity, count = given[0].shape[2] if len(given) == 2 else 0, news[0].shape[2]
    if not 0 < window <= capacity:
        raise ValueError(
            f"expected past_key and past_value with room for local_window_size, {window}, as "
            f"sliding_window_cache is set; got {capacity} positions"
        )
    stride = capacity - window + 1
    before, after = (
        ((n - capacity).relu() + (stride - 1)) // stride * stride
        for n in (places.starts, places.lengths)
    )
    k, v = (
        _written(concat(past, new, axis=2), places.positions - before, new)
        for past, new in zip(given, news, strict=True)
    )
    kept = (counting(capacity, k, 2, 4) + (after - before)).clamp(max=capacity + count - 1)
    present = [
        gather(x, expanded(kept, *x.shape[:2], capacity, x.shape[3]), axis=2) for x in (k, v)
    ]
    return _Keys(k, v, before, present)


def _visible(keys: _Keys, places: _Places, causal: int, window: int) -> Tensor:
    # A padding query looks from its sequence's last position, so that it sees some key.
    last = places.lengths - 1
    viewpoints = tynx.minimum(places.positions, last)
    allowed = keys.positions <= (viewpoints if causal else last)
    return allowed & (keys.positions > viewpoints - window) if window >= 0 else allowed


def _softmax_with_sink(logits: Tensor, sink: Tensor | None) -> Tensor:
    """Softmax with one more logit for each head, 0 by default, whose weight goes nowhere."""
    extra = zeros_as(logits, ()) if sink is None else along(sink.to(logits.dtype), 1, 4)
    joined = concat(logits, expanded(extra, *logits.shape[:3], 1), axis=3)
    return slice_axis(softmax(joined, axis=3), 3, 0, logits.shape[3])


@lowers("GroupQueryAttention", domain=MICROSOFT, ignores=("kv_cache_bit_width",))
def group_query_attention(
    ctx: Context,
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
    query_lengths: Tensor | None = None,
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
    sliding_window_cache: Literal[0, 1] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, ...]:
    if last_positions is None or total_length is None:
        raise ValueError("expected the inputs seqlens_k and total_sequence_length")
    if k_scale is not None or v_scale is not None:
        raise NotImplementedError("expected a cache of floats, got the scales of a quantised one")
    q, k, v = _split(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = rms_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    places = _Places.of(q, last_positions + 1, total_length, query_lengths)
    is_borrowing = k.shape[2] != q.shape[2]
    if is_borrowing and (
        k.shape[2] or past_key is None or past_value is None or sliding_window_cache
    ):
        raise ValueError(
            f"expected {q.shape[2]} new keys, or none and another layer's whole cache; got "
            f"{k.shape[2]}"
        )
    if do_rotary:
        ids = places.positions[:, 0, :, 0]
        if position_ids is not None:
            ids = position_ids.long()
            if query_lengths is None and q.shape[2] == total_length:  # A first prompt counts up.
                ids = ids[:1, :1] + counting(q.shape[2], q)
        turned = _turned([q] if is_borrowing else [q, k], ids, cos, sin, rotary_interleaved)
        q, k = turned[0], turned[-1]

    if is_borrowing and past_key is not None and past_value is not None:
        keys = _whole([past_key, past_value], total_length)
    elif sliding_window_cache:
        keys = _slid([past_key, past_value], [k, v], places, local_window_size)
    else:
        known = ctx.inputs[5] if query_lengths is None else None
        is_unpadded = type(known) is Known and all(n == total_length - 1 for n in known.array.flat)
        pairs = (past_key, k), (past_value, v)
        keys = _whole([_grown(*pair, places, is_unpadded) for pair in pairs], total_length)

    scale, has_sink = scale or q.shape[3] ** -0.5, smooth_softmax == 1 or head_sink is not None
    if causal and local_window_size and not (softcap or has_sink) and attention_bias is None:
        starts, window = places.starts - keys.first, max(local_window_size, 0)
        return merge_heads(attend_causally(q, keys.k, keys.v, starts, scale, window)), *keys.present
    bias = as_bias(_visible(keys, places, causal, local_window_size), q)
    if attention_bias is not None:
        bias = bias + _at_keys(attention_bias, keys, sliding_window_cache)
    if softcap or has_sink:
        logits = capped(scores_of(q, keys.k, scale), softcap) + bias
        weights = _softmax_with_sink(logits, head_sink) if has_sink else softmax(logits, axis=3)
        y = weighted_values(weights, keys.v).to(q.dtype)
    else:
        y = attend(q, keys.k, keys.v, bias, scale)
    return merge_heads(y), *keys.present


def _at_keys(bias: Tensor, keys: _Keys, has_slid: int) -> Tensor:
    """The columns of a bias, which has one for every position, that belong to these keys."""
    expect_rank("attention_bias", bias, 4)
    if not has_slid:
        return bias[..., : keys.k.shape[2]]
    bias = expanded(bias, keys.k.shape[0], 1, 1, 1)
    columns = keys.positions.clamp(max=bias.shape[3] - 1)
    return gather(bias, expanded(columns, *bias.shape[:3], 1), axis=3)


@lowers("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    row_starts: Tensor | None = None,
    block_columns: Tensor | None = None,
    total_length: int | None = None,
    lengths: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> tuple[Tensor, ...]:
    """Causal attention within the blocks that each head's layout lists. It computes them all."""
    if row_starts is None or block_columns is None or total_length is None or lengths is None:
        raise ValueError("expected the blocks' rows and columns, and the sequences' lengths")
    q, k, v = _split(query, key, value, num_heads, kv_num_heads)
    places = _Places.of(q, lengths, total_length)
    if do_rotary:
        q, k = _turned([q, k], places.positions[:, 0, :, 0], cos, sin, rotary_interleaved)
    pairs = (past_key, k), (past_value, v)
    keys = _whole([_grown(*pair, places, False) for pair in pairs], total_length)

    layouts, blocks = row_starts.shape[0], row_starts.shape[1] - 1
    entries = counting(block_columns.shape[1], q, 1, 3)
    rows = (row_starts.long()[:, None, 1:] <= entries).sum(2)  # Padding falls in one row more.
    cells = rows * blocks + block_columns.long().relu()
    nothing = tynx.zeros((layouts, (blocks + 1) * blocks), dtype="bool", device=q.device)
    listed = scatter(nothing, cells, cells >= 0, axis=1, reduce="set")
    row = counting(num_heads, q, 1, 4) % layouts * (blocks + 1)
    row = row + tynx.minimum(places.positions, places.lengths - 1) // sparse_block_size
    allowed = take(listed.flatten(), row * blocks + keys.positions // sparse_block_size, axis=0)
    bias = as_bias(allowed & _visible(keys, places, 1, -1), q)
    return merge_heads(attend(q, keys.k, keys.v, bias, scale or q.shape[3] ** -0.5)), *keys.present
