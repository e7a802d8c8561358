"""ONNX Runtime's operators for serving: sequences packed end to end, and beams on one cache."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where, slice_axis, transposed
from tynx.extend.primitives import concat, gather, slice_assign
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import MICROSOFT, counting, expanded, expect_rank, reshaped
from tynx_onnx._operators.microsoft_tokens import ngram_hashes
from tynx_onnx._operators.state_space import causal_conv

Array = NDArray[Any]


def _spans(edges: Array, total: int) -> list[slice]:
    if len(edges) < 2 or edges[0] != 0 or edges[-1] != total or (np.diff(edges) < 1).any():
        raise ValueError(f"expected cumulative lengths rising from 0 to {total}, got {edges}")
    return [slice(start, end) for start, end in itertools.pairwise(edges.tolist())]


@lowers("VarlenCausalConvWithState", domain=MICROSOFT, eager=True)
def packed_causal_conv(
    x: Tensor,
    weight: Tensor,
    edges: Array,
    bias: Tensor | None = None,
    states: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    delta_offset: Literal[0] = 0,
    dilation: int = 1,
    group_size: Literal[1] = 1,
    state_update_capacity: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:
    expect_rank("an input", x, 2)
    results = [
        causal_conv(
            transposed(x[span])[None],
            weight,
            bias,
            None if states is None else states[index : index + 1],
            activation=activation,
            dilation=dilation,
        )
        for index, span in enumerate(_spans(edges, x.shape[0]))
    ]
    return tynx.cat([transposed(y[0]) for y, _ in results]), tynx.cat([s for _, s in results])


@lowers("VarlenNGramHashMapping", domain=MICROSOFT, eager=True)
def packed_ngram_hashes(
    ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    edges: Array,
    past: Array | None = None,
    head_offsets: Array | None = None,
    eos: int | None = None,
    segments: Array | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
    state_update_capacity: Literal[0] = 0,
) -> tuple[Array, Array]:
    results = [
        ngram_hashes(
            ids[None, span],
            multipliers,
            vocab_sizes,
            None if past is None else past[index : index + 1],
            head_offsets,
            eos,
            None if segments is None else segments[None, span],
            max_ngram_size=max_ngram_size,
            n_head_per_ngram=n_head_per_ngram,
            pad_id=pad_id,
            reset_on_eos=reset_on_eos,
        )
        for index, span in enumerate(_spans(edges, len(ids)))
    ]
    return np.vstack([hashes[0] for hashes, _ in results]), np.vstack([r[1] for r in results])


def _of_own_beams(cache: Tensor, origins: Tensor) -> Tensor:
    """Each earlier position from the beam that wrote it. `origins` is `[batch, beams, length]`."""
    batch, beams = origins.shape[:2]
    first = reshaped(counting(batch, cache) * beams, batch, 1, 1)
    rows = first + slice_axis(origins.long(), 2, 0, cache.shape[2])
    rows = reshaped(rows, batch * beams, 1, cache.shape[2], 1)
    return gather(cache, expanded(rows, *cache.shape), axis=0)


@lowers(
    "DecoderMaskedMultiHeadAttention",
    domain=MICROSOFT,
    ignores=("output_qk", "past_present_share_buffer"),
)
def decoder_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    length: int = 0,
    beams: int = 1,
    origins: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> tuple[Tensor | None, ...]:
    """One token, over an encoder's keys or over a cache that has room for it."""
    expect_rank("the query", query, 3)
    rows, tokens, width = query.shape
    if tokens != 1:
        raise ValueError(f"expected a query of one token, got {tokens}")

    def heads(x: Tensor, part: int) -> Tensor:
        if x.ndim == 4:
            return x
        x = x if bias is None else x + slice_axis(bias, 0, part * width, x.shape[2])
        return reshaped(x, rows, x.shape[1], num_heads, x.shape[2] // num_heads).transpose(1, 2)

    q, seen = heads(query, 0), [heads(key, 1), heads(value, 2)]
    present: list[Tensor | None] = [None, None]
    for index, past in enumerate((past_key, past_value)):
        if past is not None:
            present[index] = slice_assign(
                past, seen[index], starts=(0, 0, length, 0), steps=(1,) * 4
            )
            earlier = slice_axis(past, 2, 0, length)
            if origins is not None and beams > 1:
                earlier = _of_own_beams(earlier, origins)
            seen[index] = concat(earlier, seen[index], axis=2)
    scores = q @ transposed(seen[0]) * (scale or 1 / math.sqrt(q.shape[3]))
    total = scores.shape[3]
    if attention_bias is not None:
        scores = scores + slice_axis(attention_bias, 3, 0, total)
    if mask is not None:
        hidden = reshaped(slice_axis(mask, 1, 0, total) == 0, rows, 1, 1, total)
        scores = scores + keep_where(hidden, tynx.full_like(scores, mask_filter_value))
    y = scores.softmax(3) @ seen[1]
    return reshaped(y, rows, 1, num_heads * y.shape[3]), *present, scores
