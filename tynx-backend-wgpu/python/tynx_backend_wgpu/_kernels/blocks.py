"""A few rows times a weight whose codes stay packed. Its time is that of reading them once."""

from __future__ import annotations

import math

from .. import _values as values
from .._planner import Planner, Stores
from .._source import Launch, Source
from .._values import Load, Value
from . import ceil_div, consecutive
from .reduce import across_team

_THREADS = 128


def reads_words(codes: Value) -> bool:
    """Whether codes lie in memory as whole, aligned words."""
    return (
        isinstance(codes, Load)
        and codes.slot is not None
        and codes.slot.packing == "uint8"
        and values.is_row_major(codes)
        and codes.address.offset % 4 == codes.shape[2] % 4 == 0
    )


def few_rows(
    planner: Planner, x: Value, codes: Load, scales: Value, extra: Value, bits: int
) -> Load:
    """[rows, the blocks' whole depth] times the weight. `extra` is zero points or levels."""
    (rows, depth), (columns, blocks, size), fields = x.shape, codes.shape, 32 // bits
    words = blocks * size // 4
    # A team shares a column. Where there are plenty of those, less of its time goes on the sum.
    team = 8 if columns * rows >= 64 * planner.adapter.units or words < 32 else 32
    tiles = ceil_div(columns, _THREADS // team)

    def core(source: Source, stores: Stores) -> Launch:
        read_x, read_scale = (
            source.reader(x, consecutive(1, 1), 1),
            source.reader(scales, consecutive(1, 1)),
        )
        read_extra = source.reader(extra, consecutive(*[1] * len(extra.shape)))
        source.storer(stores, False, "float32")
        source.parts.append(f"var<workgroup> partials: array<f32, {_THREADS}>;")
        source.parts.append("fn add(a: f32, b: f32) -> f32 { return a + b; }")
        lines = [] if len(extra.shape) == 1 else [f"let zero = {read_extra}(column, block);"]
        for first in range(0, fields, 4):
            shifts = ", ".join(f"{(first + i) * bits}u" for i in range(4))
            lines.append(
                f"let f{first} = (vec4(word) >> vec4({shifts})) & vec4({(1 << bits) - 1}u);"
            )
            steps = f"vec4<f32>(f{first}) - zero"
            if len(extra.shape) == 1:
                steps = f"vec4({', '.join(f'{read_extra}(f{first}.{lane})' for lane in 'xyzw')})"
            lines.append(f"sum = fma({read_x}(row, w * {fields}u + {first}u), {steps}, sum);")
        count, width, height = (source.number(n) for n in (words, columns, rows))
        main = f"""
            let member = thread % {team}u;
            let row = group % {height};
            let wanted = group / {height} * {_THREADS // team}u + thread / {team}u;
            let column = min(wanted, {width} - 1u);
            let start = {source.parameter(codes.address.offset // 4)} + column * {count};
            var total = 0.0;
            for (var w = member; w < {count}; w += {team}u) {{
                let word = {source.bind(codes.slot, "u32")}[start + w];
                let block = w / {source.number(size // 4)};
                var sum = vec4<f32>();
                {" ".join(lines)}
                total = fma((sum.x + sum.y) + (sum.z + sum.w), {read_scale}(column, block), total);
            }}
            {across_team("total", "add", team, 1)}
            if ((member == 0u) & (wanted < {width})) {{ store(row * {width} + column, total); }}"""
        return source.launch(_THREADS, tiles * rows, main)

    name, flops = f"{planner.primitive} {rows}×{columns}×{depth}", 2 * math.prod(x.shape) * columns
    return planner.kernel(name, (rows, columns), "float32", core, [x, codes, scales, extra], flops)
