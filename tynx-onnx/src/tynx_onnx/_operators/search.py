"""ONNX Runtime's GreedySearch, Sampling and BeamSearch, which generate inside the graph.

The subgraphs run on the model's backend, and tokens are chosen on the host.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context, Subgraph
from tynx_onnx._operators.common import MICROSOFT
from tynx_onnx._operators.microsoft_tokens import repeating_tokens
from tynx_onnx._operators.search_models import DecoderOnly, EncoderDecoder, Model

Array = NDArray[Any]

_LEAST = np.finfo(np.float32).min
_GPT, _T5, _WHISPER = range(3)
_SHARED = (
    *("decoder", "decoder_start_token_id", "encoder", "eos_token_id", "init_decoder"),
    *("model_type", "no_repeat_ngram_size", "pad_token_id", "vocab_size"),
)
"""The attributes of every search, which `_Search` reads from the node."""
_FOR_TIMESTAMPS = tuple(
    f"{name}_token_id"
    for name in (
        "beginning_timestamp",
        "no_speech",
        "no_timestamps",
        "start_of_lm",
        "transcribe",
        "translate",
    )
)


@dataclass
class _Search:
    ctx: Context
    max_length: int
    min_length: int
    repetition_penalty: float
    vocab_mask: Array | None
    prefix_mask: Array | None

    def __post_init__(self) -> None:
        self._attributes = attributes = self.ctx.node.attributes
        if missing := {"decoder", "eos_token_id", "pad_token_id"} - attributes.keys():
            raise ValueError(f"expected the attributes {sorted(missing)}")
        self.eos: int = attributes["eos_token_id"]
        self.pad: int = attributes["pad_token_id"]

    def start(self, x: Array, mask: Array | None, start: Array | None, beams: int = 1) -> Model:
        attributes = self._attributes
        kind = attributes.get(
            "model_type", _WHISPER if "Whisper" in self.ctx.node.op_type else _GPT
        )
        decoder: Subgraph = attributes["decoder"]
        if start is None:
            start = np.full((len(x), 1), attributes.get("decoder_start_token_id", -1), np.int32)
        self._prompt = (x if kind == _GPT else start).shape[1]
        if self.max_length <= self._prompt:
            raise ValueError(f"expected max_length over {self._prompt}, got {self.max_length}")
        if kind == _GPT:
            mask = (x != self.pad).astype(np.int32) if mask is None else mask
            first, ids = attributes.get("init_decoder", decoder), x.repeat(beams, 0)
            return DecoderOnly(self.ctx, first, decoder, ids, mask.repeat(beams, 0), self.pad)
        if kind == _T5 and mask is None:  # Only padding on the left is left out.
            mask = np.maximum.accumulate(x != self.pad, 1).astype(np.int32)
        sources = [x] if kind == _WHISPER or mask is None else [x, mask]
        return EncoderDecoder(self.ctx, attributes["encoder"], decoder, sources, start, beams)

    def logits(self, model: Model) -> Array:
        size = self._attributes.get("vocab_size", -1)
        return model.logits[:, : size if size > 0 else None].copy()

    def constrain(self, scores: Array, ids: Array) -> None:
        if self.repetition_penalty != 1:
            seen, penalty = np.take_along_axis(scores, ids, 1), self.repetition_penalty
            np.put_along_axis(scores, ids, np.where(seen < 0, seen * penalty, seen / penalty), 1)
        if size := self._attributes.get("no_repeat_ngram_size", 0):
            scores[repeating_tokens(ids, size, scores.shape[1])] = _LEAST
        if self.vocab_mask is not None:
            scores[:, self.vocab_mask == 0] = _LEAST
        if self.prefix_mask is not None and ids.shape[1] == self._prompt:
            scores[self.prefix_mask.repeat(len(ids) // len(self.prefix_mask), 0) == 0] = _LEAST
        if ids.shape[1] < self.min_length:
            scores[:, self.eos] = _LEAST

    def padded(self, ids: Array) -> Array:
        widths = [(0, 0)] * (ids.ndim - 1) + [(0, self.max_length - ids.shape[-1])]
        return np.pad(ids, widths, constant_values=self.pad)

    def token_by_token(self, model: Model, choose: Callable[[Array], Array]) -> Array:
        ended, rows = np.zeros(len(model.ids), bool), np.arange(len(model.ids))
        while True:
            scores = self.logits(model)
            self.constrain(scores, model.ids)
            tokens = choose(scores)
            ended |= tokens == self.eos
            model.extend(rows, np.where(ended, self.pad, tokens))
            if ended.all() or model.ids.shape[1] == self.max_length:
                return self.padded(model.ids)
            model.predict()


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result


@lowers("GreedySearch", domain=MICROSOFT, eager=True, ignores=_SHARED)
def greedy_search(
    ctx: Context,
    ids: Array,
    max_length: int,
    min_length: int = 0,
    repetition_penalty: float = 1.0,
    vocab_mask: Array | None = None,
    prefix_mask: Array | None = None,
    mask: Array | None = None,
) -> Array:
    search = _Search(ctx, max_length, min_length, repetition_penalty, vocab_mask, prefix_mask)
    return search.token_by_token(search.start(ids, mask, None), lambda scores: scores.argmax(1))


@lowers("Sampling", domain=MICROSOFT, eager=True, ignores=_SHARED)
def sampling(
    ctx: Context,
    ids: Array,
    max_length: int,
    min_length: int = 0,
    repetition_penalty: float = 1.0,
    vocab_mask: Array | None = None,
    prefix_mask: Array | None = None,
    mask: Array | None = None,
    presence_mask: Array | None = None,
    seed: int = 0,
    *,
    custom: int = 0,
    filter_value: float = -1e20,
    min_tokens_to_keep: int = 0,
    presence_penalty: float = 0.0,
    temperature: float = 1.0,
    top_p: float = 0.0,
) -> Array:
    """A seed repeats its own tokens, which are not ONNX Runtime's."""
    random = np.random.default_rng(seed % 2**32)

    def choose(scores: Array) -> Array:
        with np.errstate(over="ignore"):
            scores = scores / temperature if temperature > 0 else scores
        scores = scores if presence_mask is None else scores - presence_penalty * presence_mask
        order = np.argsort(-scores, 1, kind="stable")
        ranked = np.take_along_axis(scores, order, 1).astype(np.float64)
        chances = np.exp(_log_softmax(ranked))
        dropped = chances.cumsum(1) - chances >= top_p
        dropped[:, : 1 if custom else max(min_tokens_to_keep, 1)] = False
        noisy = np.where(dropped, filter_value, ranked) + random.gumbel(size=ranked.shape)
        return np.take_along_axis(order, noisy.argmax(1)[:, None], 1)[:, 0]

    search = _Search(ctx, max_length, min_length, repetition_penalty, vocab_mask, prefix_mask)
    return search.token_by_token(search.start(ids, mask, None), choose)


class _Beams:
    """The best finished sequences of one prompt."""

    def __init__(self, width: int, length_penalty: float) -> None:
        self.finished: list[tuple[float, Array]] = []
        self.is_done = False
        self._width, self._length_penalty = width, length_penalty

    def add(self, ids: Array, total: float) -> None:
        self.finished.append((total / len(ids) ** self._length_penalty, ids))
        self.finished = sorted(self.finished, key=lambda entry: -entry[0])[: self._width]

    def advance(self, ids: Array, totals: Array, eos: int, stops_early: bool) -> Array:
        """The places in the flattened `totals` of the continuations that go on."""
        flat, count = totals.reshape(-1), min(2 * self._width, totals.size)
        best = np.flatnonzero(flat >= np.partition(flat, -count)[-count])
        best = best[np.argsort(-flat[best], kind="stable")][:count]
        ends = best % totals.shape[1] == eos
        for place in best[: self._width][ends[: self._width]]:
            self.add(ids[place // totals.shape[1]], float(flat[place]))
        hope = float(flat[best[0]]) / ids.shape[1] ** self._length_penalty
        is_full = len(self.finished) == self._width
        self.is_done = is_full and (stops_early or self.finished[-1][0] >= hope)
        going: Array = best[~ends][: self._width]
        return going


@lowers("BeamSearch", domain=MICROSOFT, eager=True, ignores=_SHARED)
@lowers("WhisperBeamSearch", domain=MICROSOFT, eager=True, ignores=_SHARED + _FOR_TIMESTAMPS)
def beam_search(
    ctx: Context,
    x: Array,
    max_length: int,
    min_length: int = 0,
    num_beams: int = 1,
    num_return_sequences: int = 1,
    length_penalty: float = 1.0,
    repetition_penalty: float = 1.0,
    vocab_mask: Array | None = None,
    prefix_mask: Array | None = None,
    mask: Array | None = None,
    decoder_ids: Array | None = None,
    logits_processor: int = 0,
    cross_qk_layer_head: Array | None = None,
    extra_decoding_ids: Array | None = None,
    temperature: float = 1.0,
    *,
    decoder_output_cross_qk: Literal[0] = 0,
    early_stopping: int = 0,
) -> tuple[Array, ...]:
    if logits_processor or extra_decoding_ids is not None or ctx.wants(3) or ctx.wants(4):
        raise NotImplementedError(
            "expected a search without timestamps, extra_decoding_ids, cross_qk or non_speech_probs"
        )
    if not 1 <= num_return_sequences <= num_beams:
        raise ValueError(
            f"expected 1 to {num_beams} sequences to return, got {num_return_sequences}"
        )
    search = _Search(ctx, max_length, min_length, repetition_penalty, vocab_mask, prefix_mask)
    model = search.start(x, mask, decoder_ids, num_beams)
    prompts = [_Beams(num_beams, length_penalty) for _ in x]
    rows = np.arange(len(model.ids)).reshape(len(x), num_beams)
    # A prompt's beams start alike, so only the first may offer continuations.
    totals = np.where(rows % num_beams, -1e9, 0).astype(np.float32).reshape(-1)
    shape = max_length - model.ids.shape[1], *rows.shape, search.logits(model).shape[1]
    history = np.zeros(shape if ctx.wants(2) else 0, np.float32)
    for step in range(shape[0]):
        if step:
            model.predict()
        scores = _log_softmax(search.logits(model))
        search.constrain(scores, model.ids)
        with np.errstate(over="ignore"):
            scores = (scores / temperature if temperature > 0 else scores) + totals[:, None]
        if history.size:
            history[step] = scores.reshape(shape[1:])
        parents, tokens = rows.copy(), np.full(rows.shape, search.pad)
        for index, (beams, own) in enumerate(zip(prompts, rows, strict=True)):
            if not beams.is_done:
                going = beams.advance(model.ids[own], scores[own], search.eos, bool(early_stopping))
                parents[index], tokens[index] = own[going // shape[3]], going % shape[3]
                totals[own] = scores[own].reshape(-1)[going]
        model.extend(parents.reshape(-1), tokens.reshape(-1))
        if all(beams.is_done for beams in prompts):
            break
    for beams, own in zip(prompts, rows, strict=True):
        for row in () if beams.is_done else own:
            beams.add(model.ids[row], float(totals[row]))
    best = [beams.finished[:num_return_sequences] for beams in prompts]
    sequences = np.array([[search.padded(ids) for _, ids in each] for each in best], np.int32)
    return sequences, np.array([[score for score, _ in each] for each in best], np.float32), history
