"""A few rows times a weight whose codes stay packed. Its time is that of reading them once."""

from __future__ import annotations

import math

from .. import _values as values
from .._dtypes import words_of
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


def _before_norm(planner: Planner, x: Value) -> tuple[Value, Value | None, float]:
    """If these rows are all of an RMS norm's result, its input, its weight and its epsilon."""
    if isinstance(x, Load) and values.is_row_major(x) and x.slot in planner.norms:
        source, gains, eps = planner.norms[x.slot]
        is_whole = (math.prod(source.shape[:-1]), source.shape[-1]) == x.shape
        if is_whole and values.is_plain(gains):
            return (
                values.reshape(planner.row_major(source), x.shape),
                values.reshape(gains, x.shape),
                eps,
            )
    return x, None, 0.0


def few_rows(
    planner: Planner, x: Value, codes: Load, scales: Value, extra: Value, bits: int
) -> Load:
    """[rows, the blocks' whole depth] times the weight. `extra` is zero points or levels."""
    # Each team reads a whole row, so applying its norm here costs less than a launch would.
    x, gains, eps = _before_norm(planner, x)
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
        read_gains = "" if gains is None else source.reader(gains, consecutive(1, 1), 1)
        source.storer(stores, False, "float32")
        source.parts.append(f"var<workgroup> partials: array<vec2<f32>, {_THREADS}>;")
        source.parts.append("fn add(a: vec2f, b: vec2f) -> vec2f { return a + b; }")
        lines = [] if len(extra.shape) == 1 else [f"let zero = {read_extra}(column, block);"]
        for first in range(0, fields, 4):
            shifts = ", ".join(f"{(first + i) * bits}u" for i in range(4))
            lines.append(
                f"let f{first} = (vec4(word) >> vec4({shifts})) & vec4({(1 << bits) - 1}u);"
            )
            steps = f"vec4<f32>(f{first}) - zero"
            if len(extra.shape) == 1:
                steps = f"vec4({', '.join(f'{read_extra}(f{first}.{lane})' for lane in 'xyzw')})"
            at = f"(row, w * {fields}u + {first}u)"
            lines.append(f"let x{first} = {read_x}{at};")
            if read_gains:
                lines.append(f"total.y += dot(x{first}, x{first});")
            gained = f"x{first} * {read_gains}{at}" if read_gains else f"x{first}"
            lines.append(f"sum = fma({gained}, {steps}, sum);")
        result = "total.x"
        if read_gains:
            epsilon = source.constant(words_of(eps, "float32"), "float32")
            result += f" * inverseSqrt(total.y / f32({source.number(depth)}) + {epsilon})"
        count, width, height = (source.number(n) for n in (words, columns, rows))
        main = f"""
            let member = thread % {team}u;
            let row = group % {height};
            let wanted = group / {height} * {_THREADS // team}u + thread / {team}u;
            let column = min(wanted, {width} - 1u);
            let start = {source.parameter(codes.address.offset // 4)} + column * {count};
            var total = vec2<f32>(); // The product, and the squares for a norm.
            for (var w = member; w < {count}; w += {team}u) {{
                let word = {source.bind(codes.slot, "u32")}[start + w];
                let block = w / {source.number(size // 4)};
                var sum = vec4<f32>();
                {" ".join(lines)}
                let block_sum = (sum.x + sum.y) + (sum.z + sum.w);
                total.x = fma(block_sum, {read_scale}(column, block), total.x);
            }}
            {across_team("total", "add", team, 1)}
            let result = {result};
            if ((member == 0u) & (wanted < {width})) {{ store(row * {width} + column, result); }}"""
        return source.launch(_THREADS, tiles * rows, main)

    name, flops = f"{planner.primitive} {rows}×{columns}×{depth}", 2 * math.prod(x.shape) * columns
    operands = [x, codes, scales, extra, *filter(None, [gains])]
    return planner.kernel(name, (rows, columns), "float32", core, operands, flops)
