"""Attention on matrix units. A subgroup multiplies for 32 queries, and each thread weighs one."""

from __future__ import annotations

from .._adapter import Adapter
from .._planner import Stores
from .._source import Launch, Source
from . import ceil_div, matrices
from .attention import Attention, locate, staging
from .matrices import SUBGROUP
from .tiling import pipelined

_KEYS = 16
_WIDE_PITCH, _HALF_PITCH = _KEYS // 4 + 1, _KEYS // 4 + 2
"""Of a subgroup's float32 scores and float16 weights, whose lines must stay 16-byte aligned."""
_SUBGROUPS = (4, 2, 1)


def subgroups(depth: int, width: int, adapter: Adapter) -> int:
    """How many a workgroup has, or 0 if the heads do not fit."""
    blocks = 8 * _KEYS * ((depth + width) // 4 + 4)
    own = SUBGROUP * (16 * _WIDE_PITCH + 8 * _HALF_PITCH)
    fitting = (n for n in _SUBGROUPS if blocks + n * own <= adapter.shared_bytes)
    return next(fitting, 0) if max(depth, width) <= 8 * adapter.matrix_side else 0


def kernel(source: Source, stores: Stores, work: Attention, adapter: Adapter) -> Launch:
    """The depth and the width are multiples of the matrices' side."""
    count, rows, _, depth, width = work.sizes
    units = matrices.Matrices(source, adapter)
    side, quads, barrier = units.side, units.side // 4, units.barrier
    threads = SUBGROUP * subgroups(depth, width, adapter)
    blocks, constants = ceil_div(rows, threads), work.define(source, stores, adapter, half=True)
    down, keys = range(SUBGROUP // side), range(_KEYS // side)
    units.declare("wide", "f32", threads * _WIDE_PITCH)
    units.declare("narrow", "f16", threads * _HALF_PITCH)
    fetches: list[str] = []
    writes: list[str] = []
    pitches = {"key": depth // 4 + 2, "value": width // 4 + 2}
    for name, pitch in pitches.items():
        units.declare(f"{name}_tile", "f16", _KEYS * pitch)
        write = f"{name}_tile_set(LINE * {pitch}u + WITHIN, vec4<f16>({{}}));"
        fetched, written = staging(name, _KEYS, pitch - 2, threads, write)
        fetches, writes = fetches + fetched, writes + written

    for j in range(_KEYS // 4):
        fetches.append(f"biases(matrix_index, row, {{k}} + {4 * j}u)")
        writes.append(f"let added{j} = {{}};")

    def block_of(pitch: int, r: int, c: int) -> tuple[str, int]:
        return f"(subgroup * {SUBGROUP}u + {r * side}u) * {pitch}u + {c * quads}u", pitch

    def left(r: int, c: int) -> str:
        return units.load("A", "narrow", *block_of(_HALF_PITCH, r, c), True)

    def over_sums(statement: str, reload: bool) -> str:
        """Take the sums through shared memory, where a thread meets its `four` at `column`."""
        lines = []
        for first in range(0, width // side, len(keys)):
            columns = range(first, min(first + len(keys), width // side))
            cells = [
                (f"sum{r}_{c}", block_of(_WIDE_PITCH, r, c - first)) for r in down for c in columns
            ]
            lines += [units.store(name, "wide", *place) for name, place in cells]
            lines.append(f"""{barrier}
                for (var j = 0u; j < {len(columns) * quads}u; j++) {{
                    let at = mine * {_WIDE_PITCH}u + j;
                    let four = wide_get(at);
                    let column = {first * side}u + 4u * j;
                    {statement}
                }}
                {barrier}""")
            if reload:
                lines += [f"{n} = {units.load('C', 'wide', *place, True)};" for n, place in cells]
                lines.append(barrier)
        return "\n".join(lines)

    start = [f"var sum{r}_{c} = {units.zero()};" for r in down for c in range(width // side)]
    lines = [f"var s{r}_{c} = {units.zero()};" for r in down for c in keys]
    for d in range(depth // side):
        for j in range(quads):
            four = f"vec4<f16>(query(matrix_index, row, {d * side + 4 * j}u))"
            start.append(f"narrow_set(mine * {_HALF_PITCH}u + {j}u, {four});")
        start += [barrier, *(f"let q{r}_{d} = {left(r, 0)};" for r in down), barrier]
        for c in keys:
            at = f"{c * side * pitches['key'] + d * quads}u"
            lines.append(
                f"let key{c}_{d} = {units.load('B', 'key_tile', at, pitches['key'], False)};"
            )
            lines += [units.accumulate(f"s{r}_{c}", f"q{r}_{d}", f"key{c}_{d}") for r in down]
    lines += [
        units.store(f"s{r}_{c}", "wide", *block_of(_WIDE_PITCH, r, c)) for r in down for c in keys
    ]
    lines += [barrier, "var peak = top;"]
    for j in range(_KEYS // 4):
        products = f"wide_get(mine * {_WIDE_PITCH}u + {j}u)"
        lines.append(f"let x{j} = scores(seen, k - {_KEYS - 4 * j}u, {products}, added{j});")
        lines.append(f"peak = max(peak, peak_of(x{j}));")
    # Scaling the sums is dear, so `top` may lag. Weights of up to exp(8) still fit float16.
    scaling = over_sums("wide_set(at, four * factor);", True)
    lines.append(f"""
        if ({units.anywhere("peak > top + 8.0")}) {{
            let factor = weight(top - peak);
            top = peak;
            total *= factor;
            if (k > first + {_KEYS}u) {{ {barrier} {scaling} }}
        }}""")
    for j in range(_KEYS // 4):
        lines.append(f"let w{j} = weights(x{j} - top); total += sum_of(w{j});")
        lines.append(f"narrow_set(mine * {_HALF_PITCH}u + {j}u, vec4<f16>(w{j}));")
    lines.append(barrier)
    for j in keys:
        lines += [f"let p{r}_{j} = {left(r, j)};" for r in down]
        for c in range(width // side):
            at = f"{j * side * pitches['value'] + c * quads}u"
            loaded = units.load("B", "value_tile", at, pitches["value"], True)
            lines.append(f"let value{j}_{c} = {loaded};")
            lines += [units.accumulate(f"sum{r}_{c}", f"p{r}_{j}", f"value{j}_{c}") for r in down]
    main = f"""
        {units.start}
        {constants}
        {locate(source, blocks, threads)}
        let mine = subgroup * {SUBGROUP}u + lane;
        let row = corner + mine;
        let seen = span(matrix_index, row);
        var top = lowest;
        var total = 0.0;
        {" ".join(start)}
        {pipelined(fetches, writes, " ".join(lines), _KEYS)}
        {over_sums("put(matrix_index, row, column, four / total);", False)}"""
    return source.launch(threads, count * blocks, main, units.builtins)
