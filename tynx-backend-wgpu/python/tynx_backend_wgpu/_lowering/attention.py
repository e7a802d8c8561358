"""Attention, in memory that is linear in the length.

The forward pass is one kernel where the heads fit its registers. Otherwise, and for the gradients,
products take a strip of the queries at a time, and only that strip's scores are stored.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _values as values
from .._kernels import attention_few, attention_half, attention_plain
from .._kernels.attention import Attention
from .._kernels.gemm import gemm
from .._planner import Planner
from .._values import Load, Value
from .layers import matmul, softmax, softmax_backward

_FEW_ROWS = 8
_STRIP_ELEMENTS = 1 << 26
_SOFTWARE_KEYS = 2048
"""Software drivers cut long loops off."""


def _turned(x: Value) -> Value:
    rank = len(x.shape)
    return values.permute(x, [*range(rank - 2), rank - 1, rank - 2])


class Heads(NamedTuple):
    """Queries [batch, groups, heads, rows, depth], with keys and values [batch, groups, 1, …]."""

    q: Value
    k: Value
    v: Value
    mask: Value | None
    """Of the scores' shape."""
    scale: float
    places: Value | None = None
    """For causal attention, the last key that each row sees, as uint32 [batch, 1, 1, rows]."""
    window: int = 0

    @classmethod
    def of(
        cls,
        planner: Planner,
        q: Value,
        k: Value,
        v: Value,
        more: Value | None,
        scale: float,
        window: int | None,
    ) -> Heads:
        """From a primitive's operands. `more` is a mask or, with a window, each sample's start."""
        batch, groups, keys, _ = k.shape
        lead, rows = (batch, groups, q.shape[1] // groups), q.shape[2]
        mask, places = more, None
        if more is not None and window is not None:
            starts = values.reshape(planner.plain(more), (batch, 1, 1, 1))
            place = planner.apply("add", starts, planner.cast(values.counting((rows,)), "int64"))
            for operation, bound in (("maximum", 0), ("minimum", keys - 1)):
                place = planner.apply(operation, place, values.constant(bound, "int64"))
            mask, places = None, planner.cast(place, "uint32")
        if mask is not None:
            # A mask of positions alone, such as a causal one, is worked out where it is read.
            small = math.prod(values.unbroadcast(mask).shape) <= _STRIP_ELEMENTS // 4
            if small or values.bindings_of([mask]) > planner.max_reads - 4:
                mask = planner.shared(mask) if values.cost_of(mask) else mask
            mask = values.expand(planner.widen(mask), (*q.shape[:3], keys))
            mask = values.reshape(mask, (*lead, q.shape[2], keys))
        q, k, v = (planner.plain(planner.widen(x)) for x in (q, k, v))
        k, v = (values.reshape(x, (batch, groups, 1, *x.shape[2:])) for x in (k, v))
        return cls(values.reshape(q, (*lead, *q.shape[2:])), k, v, mask, scale, places, window or 0)

    def strips(self, planner: Planner) -> Iterator[tuple[int, Value, Value]]:
        """For each strip its first row, its queries and their weights."""
        (*lead, rows, _), keys, apply = self.q.shape, self.k.shape[3], planner.apply
        room = min(_STRIP_ELEMENTS, planner.adapter.max_buffer_bytes // 8)
        height = max(room // (math.prod(lead) * keys), 1)
        height = rows if height >= rows else height - height % 128 or height
        places = None if self.places is None else planner.plain(self.places)
        for first in range(0, rows, height):
            count = min(height, rows - first)
            q = values.narrow(self.q, 3, first, count)
            scores = matmul(planner, q, _turned(self.k))
            scores = apply("mul", scores, values.constant(self.scale, scores.dtype))
            if self.mask is not None:
                scores = apply("add", scores, values.narrow(self.mask, 3, first, count))
            if places is not None:
                own = values.reshape(
                    values.narrow(places, 3, first, count), (lead[0], 1, 1, count, 1)
                )
                # For a later key the difference wraps around, and is beyond any window.
                behind = apply("sub", own, values.counting((keys,)))
                window = values.constant(min(self.window or keys, keys), "uint32")
                hidden = values.constant(-math.inf, scores.dtype)
                scores = apply("where", apply("lt", behind, window), scores, hidden)
            yield first, q, softmax(planner, planner.plain(scores), axis=4)


def _fused(planner: Planner, heads: Heads) -> Value | None:
    """[batch, rows, groups, heads, width], if a kernel suits."""
    adapter, (*lead, rows, depth), (keys, width) = planner.adapter, heads.q.shape, heads.v.shape[3:]
    if heads.q.dtype != "float32" or (adapter.kind == "software" and keys > _SOFTWARE_KEYS):
        return None

    def padded(multiple: int) -> tuple[int, int]:
        return depth + -depth % multiple, width + -width % multiple

    half = planner.multiplies_in_half(heads.q, heads.k, heads.v)
    if rows <= _FEW_ROWS and max(depth, width) <= attention_few.MAX_SIDE:
        kernel, multiple, half = attention_few.kernel, 4, False
    elif half and attention_half.subgroups(*padded(adapter.matrix_side), adapter):
        kernel, multiple = attention_half.kernel, adapter.matrix_side
    elif not half and attention_plain.fits(*padded(4), adapter):
        kernel, multiple = attention_plain.kernel, 4
    else:
        return None

    def prepared(x: Value) -> Load:
        load = planner.halved(planner.plain(x)) if half else planner.plain(x)
        load = planner.plain(values.expand(load, (*lead, *x.shape[3:])))
        return values.pad(load, [0] * 5, [0, 0, 0, 0, -x.shape[4] % multiple], 0)

    q, k, v = map(prepared, heads[:3])
    places = None if heads.places is None else values.expand(heads.places, (*lead, rows))
    work = Attention(q, k, v, heads.mask, heads.scale, places, heads.window)
    result = planner.kernel(
        f"{planner.primitive} {'×'.join(map(repr, work.sizes[:4]))}",
        (lead[0], rows, *lead[1:], v.shape[4]),
        "float32",
        functools.partial(kernel, work=work, adapter=adapter),
        work.operands,
        2 * math.prod(lead) * rows * keys * (depth + width),
    )
    return values.narrow(result, 4, 0, width)


def _put(planner: Planner, result: Load, first: int, strip: Value) -> None:
    """Store a strip at once. Later, its product would be put off too, and keep its scores alive."""
    planner.store((values.narrow(result, 3, first, strip.shape[3]), strip))


def attention(
    planner: Planner,
    q: Value,
    k: Value,
    v: Value,
    more: Value | None = None,
    *,
    scale: float,
    window: int | None = None,
) -> Value:
    heads = Heads.of(planner, q, k, v, more, scale, window)
    if (fused := _fused(planner, heads)) is not None:
        result = values.permute(fused, (0, 2, 3, 1, 4))
    else:
        result = planner.fresh((*heads.q.shape[:4], v.shape[3]), heads.q.dtype)
        for first, _, weights in heads.strips(planner):
            _put(planner, result, first, matmul(planner, weights, heads.v))
    return planner.cast(planner.reshape(result, (*q.shape[:3], v.shape[3])), q.dtype)


def attention_backward(
    planner: Planner,
    g: Value,
    q: Value,
    k: Value,
    v: Value,
    more: Value | None = None,
    *,
    scale: float,
    window: int | None = None,
) -> list[Value]:
    heads = Heads.of(planner, q, k, v, more, scale, window)
    g = values.reshape(planner.plain(planner.widen(g)), (*heads.q.shape[:4], v.shape[3]))
    totals: dict[str, Value] = {}

    def collect(name: str, weights: Value, x: Value) -> None:
        """Add what a strip's rows, of every head in a group, give to the keys."""
        left, right = (values.permute(y, (0, 1, 4, 2, 3)) for y in (weights, x))
        part = gemm(planner, left, right, 2, 2)
        totals[name] = (
            planner.plain(planner.apply("add", totals[name], part)) if name in totals else part
        )

    dq = planner.target(heads.q, values.memory_order(heads.q))
    for first, queries, weights in heads.strips(planner):
        weights, ours = planner.plain(weights), values.narrow(g, 3, first, queries.shape[3])
        of_weights = planner.plain(matmul(planner, ours, _turned(heads.v)))
        scores = softmax_backward(planner, of_weights, weights, axis=4)
        scores = planner.plain(planner.apply("mul", scores, values.constant(scale, g.dtype)))
        _put(planner, dq, first, matmul(planner, scores, heads.k))
        collect("k", scores, queries)
        collect("v", weights, ours)
    return [
        planner.cast(x, q.dtype) for x in (planner.reshape(dq, q.shape), totals["k"], totals["v"])
    ]


LOWERINGS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "causal_attention": attention,
    "attention_backward": attention_backward,
    "causal_attention_backward": attention_backward,
}
