"""ONNX Runtime's operators on token ids."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend.arrays import keep_where, transposed
from tynx.extend.primitives import take
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import MICROSOFT, counting, expect_rank, reshaped

Array = NDArray[Any]


def repeating_tokens(ids: Array, size: int, vocabulary: int) -> Array:
    """For each row, whether each token would complete an n-gram of this size for a second time."""
    banned = np.zeros((len(ids), vocabulary), bool)
    if 0 < size <= ids.shape[1]:
        grams = np.lib.stride_tricks.sliding_window_view(ids, size, 1)
        rows, starts = (grams[..., :-1] == ids[:, None, ids.shape[1] - size + 1 :]).all(2).nonzero()
        banned[rows, grams[rows, starts, -1]] = True
    return banned


@lowers("NGramRepeatBlock", domain=MICROSOFT, eager=True)
def block_repeats(ctx: Context, ids: Array, scores: Tensor, *, ngram_size: int) -> Tensor:
    expect_rank("scores", scores, 2)
    allowed = ~repeating_tokens(ids, ngram_size, int(scores.shape[1]))
    return keep_where(ctx.tensor(allowed), scores, -math.inf)


@lowers("BifurcationDetector", domain=MICROSOFT, eager=True)
def bifurcation_detector(
    source: Array,
    current: Array,
    matched: int,
    predicted: Array | None = None,
    *,
    max_ngram_size: int = 3,
    min_ngram_size: int = 1,
) -> tuple[Array, Array]:
    tokens = current
    if predicted is not None:
        expected = source[matched:]
        if len(predicted) != len(expected) + 1:
            raise ValueError(f"expected {len(expected) + 1} predicted tokens, got {len(predicted)}")
        agreed = np.append(predicted[:-1] == expected, False).argmin()
        tokens = np.concatenate([current, predicted[: agreed + 1]])
    end = -1
    for size in range(min_ngram_size, min(max_ngram_size, len(tokens), len(source)) + 1):
        grams = np.lib.stride_tricks.sliding_window_view(source, size)
        starts = np.flatnonzero((grams == tokens[-size:]).all(1))
        if not len(starts):
            break
        end = int(starts[0]) + size
        if end >= len(source):
            break
        end = end if len(starts) == 1 else -1
    return tokens, np.array(end, np.int64)


@lowers(
    "WordConvEmbedding",
    domain=MICROSOFT,
    ignores=("char_embedding_size", "conv_window_size", "embedding_size"),
)
def word_conv_embedding(words: Tensor, weight: Tensor, bias: Tensor, table: Tensor) -> Tensor:
    """The greatest response of each filter along a word, whose padding is the character 0."""
    expect_rank("Sequence", words, 2)
    expect_rank("W", weight, 4)
    filters, _, window, features = weight.shape
    lengths = (words > 0).sum(1, True)
    patches = take(table, words.long().unfold(1, window, 1), axis=0)
    patches = reshaped(patches, *patches.shape[:2], window * features)
    responses = (patches @ transposed(reshaped(weight, filters, window * features)) + bias).tanh()
    counts = counting(patches.shape[1], words) <= (lengths - window).clamp(min=0)
    return keep_where(words[:, :1] > 0, keep_where(counts.unsqueeze(2), responses, -1).amax(1))


def _hashes(
    ids: Array, segments: Array | None, eos: int | None, filler: int, factors: Array, sizes: Array
) -> Array:
    """For each token after the history at the start of a row, a hash for each order and head."""
    reach = len(factors) - 1
    own, cut = slice(reach, None), np.zeros(ids[:, reach:].shape, bool)
    mixed, hashes = ids[:, own] * factors[0], []
    for back, heads in enumerate(sizes.reshape(reach, -1), 1):
        earlier = slice(reach - back, -back)
        if eos is not None:
            cut |= ids[:, earlier] == eos
        if segments is not None:
            cut |= segments[:, earlier] != segments[:, own]
        mixed = mixed ^ np.where(cut, ids.dtype.type(filler), ids[:, earlier]) * factors[back]
        hashes.append(mixed[..., None] % heads)
    return np.concatenate(hashes, 2)


def _expect_hash_tables(factors: Array, sizes: Array, order: int, heads: int) -> None:
    if (
        order < 2
        or len(factors) < order
        or sizes.shape != ((order - 1) * heads,)
        or sizes.min() < 1
    ):
        raise ValueError(
            f"expected {order} multipliers and {(order - 1) * heads} positive vocabulary sizes, "
            f"got {len(factors)} and {sizes.tolist()}"
        )


@lowers("NGramHashMapping", domain=MICROSOFT, eager=True)
def ngram_hashes(
    ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    past: Array | None = None,
    head_offsets: Array | None = None,
    eos: int | None = None,
    segments: Array | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> tuple[Array, Array]:
    _expect_hash_tables(multipliers, vocab_sizes, max_ngram_size, n_head_per_ngram)
    reach, filler = max_ngram_size - 1, pad_id if eos is None else eos
    ids = np.hstack([np.full((len(ids), reach), filler, ids.dtype) if past is None else past, ids])
    if segments is not None:
        segments = np.pad(segments, ((0, 0), (reach, 0)), "edge")
    resets = eos if reset_on_eos else None
    hashes = _hashes(ids, segments, resets, filler, multipliers[:max_ngram_size], vocab_sizes)
    return hashes if head_offsets is None else hashes + head_offsets, ids[:, -reach:]
