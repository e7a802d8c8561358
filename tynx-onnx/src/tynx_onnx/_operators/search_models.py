"""The models inside ONNX Runtime's search operators, each as a source of next-token logits.

A subgraph's inputs and outputs have a fixed order, by the kind of model.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend.primitives import take
from tynx_onnx._ir.dtypes import numpy_dtype
from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding.signature import Context, Subgraph

Array = NDArray[Any]
_SHARED_CACHE = {"past_sequence_length", "beam_width", "cache_indirection"}


class Model:
    """`ids` has a row for each beam, and `logits` those of each row's next token."""

    ids: Array
    logits: Array
    _beam_axis = 0

    def __init__(self, ctx: Context, decoder: Subgraph) -> None:
        if shared := _SHARED_CACHE & {info.name for info in decoder.inputs}:
            raise NotImplementedError(
                f"expected a decoder whose cache grows, got one with the inputs {sorted(shared)}; "
                "export it without past_present_share_buffer"
            )
        self._ctx, self._decoder = ctx, decoder
        self._cache: list[Tensor] = []

    def _run(self, graph: Subgraph, *inputs: Value | Array) -> list[Tensor]:
        if len(inputs) != len(graph.inputs):
            names = [info.name for info in graph.inputs]
            raise ValueError(f"expected a subgraph of {len(inputs)} inputs, got {names}")
        return list(map(self._ctx.tensor, graph.run(list(map(self._ctx.tensor, inputs)))))

    def _keep(self, outputs: list[Tensor]) -> None:
        self.logits, self._cache = outputs[0][:, -1].detach().float().numpy(), outputs[1:]

    def _rows(self, x: Tensor, rows: Array, axis: int = 0) -> Tensor:
        is_same = np.array_equal(rows, np.arange(x.shape[axis]))
        return x if is_same else take(x, self._ctx.tensor(rows.astype(np.int64)), axis=axis)

    def _empty_cache(self, info: ValueInfo, rows: int) -> Array:
        *lead, _, heads, _, size = info.shape
        if type(heads) is not int or type(size) is not int:
            raise ValueError(f"expected {info.name!r} to declare its heads and their size")
        return np.zeros(
            (*[2] * len(lead), rows, heads, 0, size), numpy_dtype(info.dtype or "float32")
        )

    def extend(self, parents: Array, tokens: Array) -> None:
        """Each row becomes its parent with one more token. `predict` then gives its logits."""
        self.ids = np.column_stack([self.ids[parents], tokens]).astype(np.int32)
        self._cache = [self._rows(x, parents, self._beam_axis) for x in self._cache]

    def predict(self) -> None:
        raise NotImplementedError


class DecoderOnly(Model):
    _beam_axis = 1

    def __init__(
        self, ctx: Context, first: Subgraph, decoder: Subgraph, ids: Array, mask: Array, pad: int
    ) -> None:
        super().__init__(ctx, decoder)
        self.ids, self._mask, self._lengths = ids, mask, (ids != pad).sum(1, dtype=np.int32)
        positions = np.where(ids != pad, (ids != pad).cumsum(1) - 1, 0).astype(np.int32)
        cache = [self._empty_cache(info, len(ids)) for info in first.inputs[3:]]
        self._keep(self._run(first, ids, positions, mask, *cache))

    def predict(self) -> None:
        self._mask = np.pad(self._mask, ((0, 0), (0, 1)), constant_values=1)
        given = self.ids[:, -1:], self._lengths[:, None], self._mask
        self._keep(self._run(self._decoder, *given, *self._cache))
        self._lengths = self._lengths + 1


class EncoderDecoder(Model):
    """T5, BART or Whisper. The encoder either runs the decoder's first step too, or gives only
    the keys and values that the decoder attends to.
    """

    def __init__(
        self,
        ctx: Context,
        encoder: Subgraph,
        decoder: Subgraph,
        sources: list[Array],
        start: Array,
        beams: int,
    ) -> None:
        super().__init__(ctx, decoder)
        self.ids, rows = start.repeat(beams, 0), np.arange(len(start)).repeat(beams)
        self._context = [ctx.tensor(mask[rows]) for mask in sources[1:]]
        takes_start = len(encoder.inputs) > len(sources)
        outputs = self._run(encoder, *sources, *[start] * takes_start)
        outputs = [self._rows(x, rows) for x in outputs]
        if takes_start:
            logits, hidden, *caches = outputs
            if any(info.name == "encoder_hidden_states" for info in decoder.inputs):
                self._context.append(hidden)
            self._attended = caches[len(caches) // 2 :]
            self._keep([logits, *caches[: len(caches) // 2]])
        else:
            self._attended, declared = outputs, decoder.inputs[len(sources) : -len(outputs)]
            cache = [self._empty_cache(info, len(rows)) for info in declared]
            self._keep(self._run(decoder, self.ids, *self._context, *cache, *outputs))

    def predict(self) -> None:
        # A T5 decoder that does not declare a length of 1 is given the whole sequence.
        takes_all = bool(self._context) and self._decoder.inputs[0].shape[1:] != [1]
        ids = self.ids if takes_all else self.ids[:, -1:]
        self._keep(self._run(self._decoder, ids, *self._context, *self._cache, *self._attended))
