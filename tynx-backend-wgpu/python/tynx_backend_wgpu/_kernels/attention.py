"""What the attention kernels share. None of them stores the scores.

Each walks the keys a block at a time, and keeps for each query a reference `top` that no score is
far above, the `total` of exp(score - top), and the sum of the values with those weights.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .. import _values as values
from .._adapter import Adapter
from .._dtypes import words_of
from .._planner import Stores
from .._source import Source
from .._values import Load, Value
from . import consecutive
from .tiling import shares


class Attention(NamedTuple):
    """Queries [batch, *heads, rows, depth], keys […, keys, depth], values […, keys, width].

    The depth and the width are multiples of four. The result is [batch, rows, *heads, width].
    """

    q: Load
    k: Load
    v: Load
    mask: Value | None
    """Added to the scores, whose shape it has."""
    scale: float
    places: Value | None
    """For causal attention, the last key that each row sees, as uint32 [batch, *heads, rows]."""
    window: int
    """How many keys a row sees up to there, or 0 for all."""

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """The number of matrices, and their rows, keys, depth and width."""
        *outer, rows, depth = self.q.shape
        return math.prod(outer), rows, self.k.shape[-2], depth, self.v.shape[-1]

    @property
    def operands(self) -> list[Value]:
        return [self.q, self.k, self.v, *(x for x in (self.mask, self.places) if x is not None)]

    def define(self, source: Source, stores: Stores, adapter: Adapter, half: bool = False) -> str:
        """Define these functions, and return WGSL that declares `lowest`.

        - `query`, `key` and `value` (matrix, row, column): four elements; the last row repeats.
        - `span(matrix, row)`: the first key that a row sees, and the end of them.
        - `score(matrix, row, span, key, product)`: the product scaled, and the mask applied.
        - `scores(span, key, products, biases(matrix, row, key))`: the same for four keys.
        - `weight(x)`: exp(x).
        - `put(matrix, row, column, four)`.
        """
        _, rows, keys, _, width = self.sizes
        groups, number = consecutive(len(self.q.shape) - 2, 1, 1), source.number
        for name, load in (("query", self.q), ("key", self.k), ("value", self.v)):
            raw = half and values.is_half(load)
            read, last = source.reader(load, groups, 2, raw), number(load.shape[-2] - 1)
            wgsl = "f16" if raw else "f32"
            source.parts.append(f"""
                fn {name}(matrix_index: u32, row: u32, column: u32) -> vec4<{wgsl}> {{
                    return {read}(matrix_index, min(row, {last}), column);
                }}""")
        one = four = ""
        if self.mask is not None:
            at = f"matrix_index, min(row, {number(rows - 1)})"
            if keys % 4 == 0:
                read = source.reader(self.mask, groups, 2)
                four = f"{read}({at}, min(j, {number(keys - 4)}))"
            read, last = source.reader(self.mask, groups), number(keys - 1)
            one = f" + {read}({at}, min(j, {last}))"
            lanes = ", ".join(f"{read}({at}, min(j + {i}u, {last}))" for i in range(4))
            four = four or f"vec4({lanes})"
        span = f"return vec2(0u, {number(keys)});"
        if self.places is not None:
            read = source.reader(self.places, groups[:2])
            window = number(min(self.window, keys)) if self.window else "end"
            span = f"""
                let end = {read}(matrix_index, min(row, {number(rows - 1)})) + 1u;
                return vec2(end - min(end, {window}), end);"""
        scale, hidden = (
            source.constant(words_of(x, "float32"), "float32") for x in (self.scale, -np.inf)
        )
        # A GPU's own exp keeps a NaN, and a CPU's approximation may not.
        exp = "exp_f32" if adapter.kind == "software" else "exp"
        source.storer(stores, True, "float32")
        heads = number(math.prod(self.q.shape[1:-2]))
        source.parts.append(f"""
            fn span(matrix_index: u32, row: u32) -> vec2<u32> {{ {span} }}
            fn score(matrix_index: u32, row: u32, seen: vec2<u32>, j: u32, product: f32) -> f32 {{
                return select({hidden}, product * {scale}{one}, (seen.x <= j) & (j < seen.y));
            }}
            fn biases(matrix_index: u32, row: u32, j: u32) -> vec4<f32> {{
                return {four or "vec4<f32>()"};
            }}
            fn scores(seen: vec2<u32>, j: u32, products: vec4f, added: vec4f) -> vec4f {{
                let x = products * {scale}{" + added" * bool(four)};
                if ((seen.x <= j) & (j + 4u <= seen.y)) {{ return x; }}
                let from_first = vec4(j - seen.x) + vec4(0u, 1u, 2u, 3u);
                return select(vec4({hidden}), x, from_first < vec4(seen.y - seen.x));
            }}
            fn weight(x: f32) -> f32 {{ return {exp}(x); }}
            fn weights(x: vec4<f32>) -> vec4<f32> {{
                return vec4(weight(x.x), weight(x.y), weight(x.z), weight(x.w));
            }}
            fn peak_of(x: vec4<f32>) -> f32 {{ return max(max(x.x, x.y), max(x.z, x.w)); }}
            fn sum_of(x: vec4<f32>) -> f32 {{ return (x.x + x.y) + (x.z + x.w); }}
            fn dot_add(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {{
                return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
            }}
            fn put(matrix_index: u32, row: u32, column: u32, four: vec4<f32>) {{
                if (row < {number(rows)}) {{
                    let line = (matrix_index / {heads} * {number(rows)} + row) * {heads};
                    store((line + matrix_index % {heads}) * {number(width)} + column, four);
                }}
            }}""")
        lowest = words_of(np.finfo(np.float32).min, "float32")
        return f"let lowest = {source.constant(lowest, 'float32')};"


def locate(source: Source, blocks: int, rows: int) -> str:
    """WGSL that finds a workgroup's matrix, its first row and the keys that it walks.

    The last rows come first, since under a causal mask they take longest.
    """
    return f"""
        let matrix_index = group / {source.number(blocks)};
        let corner = ({source.number(blocks - 1)} - group % {source.number(blocks)}) * {rows}u;
        let first = span(matrix_index, corner).x / 4u * 4u;
        let end = span(matrix_index, corner + {rows - 1}u).y;"""


def staging(
    name: str, keys: int, vectors: int, threads: int, write: str
) -> tuple[list[str], list[str]]:
    """Each thread's fetches of a block of keys or values, and their writes to shared memory.

    In `write`, LINE and WITHIN stand for the key and the vector.
    """
    fetches, writes = [], []
    for line, within in shares(keys, vectors, threads):
        fetches.append(f"{name}(matrix_index, {{k}} + {line}, {within} * 4u)")
        writes.append(write.replace("LINE", line).replace("WITHIN", within))
    return fetches, writes
