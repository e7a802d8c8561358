"""Matrix products of strided operands, whose rows, columns and depth may each span several axes.

That makes it the convolution kernel too: an image's windows are just such an operand.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .. import _values as values
from .._dtypes import FORMS
from .._planner import Adapter, Planner, Stores
from .._source import Groups, Launch, Source, loads_vectors
from .._values import Load, Value
from . import ceil_div, consecutive
from .reduce import reduce_last

_MAX_DEPTH = 2**15
"""Per workgroup. Longer sums lose digits, and software drivers cut long loops off."""


class Tile(NamedTuple):
    """The block of the result that a workgroup computes, and how many 4×4 blocks a thread has."""

    rows: int
    columns: int
    row_quads: int
    column_quads: int
    depth: int = 16
    speed: float = 1.0
    """Its arithmetic rate on a busy GPU, relative to the other tiles."""

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (16 * self.row_quads * self.column_quads)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.depth * (self.rows + self.columns + 8)


TILES = (
    Tile(128, 128, 2, 2, 16, 1.0),
    Tile(128, 64, 2, 2, 16, 0.95),
    Tile(64, 128, 2, 2, 16, 0.95),
    Tile(64, 64, 2, 1, 16, 0.8),
    Tile(128, 32, 2, 1, 16, 0.7),
    Tile(32, 32, 1, 1, 16, 0.45),
)
# A CPU spends longer compiling the large tiles than they would save.
_SOFTWARE_TILE = Tile(32, 32, 1, 1, 8)


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


def estimate(problem: Problem, tile: Tile, splits: int, units: int) -> float:
    """A product's time, in that of one multiply-add on one unit."""
    batch, rows, columns, depth = problem
    groups = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * splits
    rounds = ceil_div(groups, units)
    # A unit with few threads cannot hide the latency of memory.
    busy = min(1.0, 0.25 + rounds * tile.threads / 512)
    time = rounds * tile.rows * tile.columns * (depth / splits + 48) / (tile.speed * busy)
    return time + (splits > 1) * (6e5 + 64 * splits * batch * rows * columns / units)


def choose(problem: Problem, adapter: Adapter) -> tuple[Tile, int]:
    """A tile, and the number of parts in which to split the depth."""
    tiles = [_SOFTWARE_TILE] if adapter.kind == "software" else TILES
    fewest = ceil_div(problem.depth, _MAX_DEPTH)
    room = adapter.max_buffer_bytes // (4 * problem.batch * problem.rows * problem.columns)
    most = min(problem.depth // 64, room)
    counts = [n for n in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256) if fewest < n <= most]
    options = [
        (tile, splits)
        for tile in tiles
        if tile.shared_bytes <= adapter.shared_bytes
        for splits in (fewest, *counts)
    ]
    return min(options, key=lambda option: estimate(problem, *option, adapter.units))


class Operand(NamedTuple):
    """One factor, indexed by batch, by its own side of the result, and by depth."""

    load: Load
    groups: Groups
    along_depth: bool
    """Whether it is fetched in vectors along the depth, and not along its side."""

    @classmethod
    def of(cls, load: Load, groups: Groups) -> Operand:
        def distance(group: int) -> float:
            if loads_vectors(load, groups, group):
                return 0
            moving = [axis for axis in groups[group] if load.shape[axis] > 1]
            return (abs(load.address.strides[moving[-1]]) if moving else 0) or math.inf

        return cls(load, groups, distance(2) < distance(1))

    def define_fetch(self, source: Source, name: str, ragged: bool) -> None:
        """Define `name(batch, side, k)`: four elements, zero beyond the depth if `ragged`.

        Beyond its side it repeats the edge, since those results are never stored.
        """
        sizes = [math.prod(self.load.shape[axis] for axis in axes) for axes in self.groups]
        vector, wgsl = 1 + self.along_depth, FORMS[self.load.dtype].wgsl
        whole = sizes[vector] % 4 == 0
        read = source.reader(self.load, self.groups, vector if whole else None)
        last = [source.number(sizes[g] - (4 if whole and g == vector else 1)) for g in (1, 2)]

        def element(side: str, k: str, zero: str) -> str:
            if not ragged:
                return f"{read}(batch, min({side}, {last[0]}), {k})"
            code = f"{read}(batch, min({side}, {last[0]}), min({k}, {last[1]}))"
            return f"select({zero}, {code}, {k} <= {last[1]})"

        if whole:
            code = element("side", "k", f"vec4<{wgsl}>()")
        else:
            places = [
                ("side", f"k + {i}u") if vector == 2 else (f"side + {i}u", "k") for i in range(4)
            ]
            code = f"vec4({', '.join(element(*place, f'{wgsl}()') for place in places)})"
        source.parts.append(
            f"fn {name}(batch: u32, side: u32, k: u32) -> vec4<{wgsl}> {{ return {code}; }}"
        )


def define_put(source: Source, stores: Stores, problem: Problem, dtype: str) -> None:
    """Define `put(matrix, row, column, four)`, which stores whatever falls inside the result."""
    whole = problem.columns % 4 == 0
    source.storer(stores, whole, dtype)
    rows, columns = source.number(problem.rows), source.number(problem.columns)
    lanes = f"for (var j = 0u; j < min(4u, {columns} - column); j++) {{ store(i + j, four[j]); }}"
    source.parts.append(f"""
        fn put(matrix_index: u32, row: u32, column: u32, four: vec4<{FORMS[dtype].wgsl}>) {{
            if ((row < {rows}) & (column < {columns})) {{
                let i = (matrix_index * {rows} + row) * {columns} + column;
                {"store(i, four);" if whole else lanes}
            }}
        }}""")


def locate(source: Source, problem: Problem, tile: Tile, chunk: int) -> str:
    """WGSL that finds a workgroup's matrix, corner and range of depth."""
    across = source.number(ceil_div(problem.columns, tile.columns))
    down, batches = source.number(ceil_div(problem.rows, tile.rows)), source.number(problem.batch)
    return f"""
        let a_corner = group / {across} % {down} * {tile.rows}u;
        let b_corner = group % {across} * {tile.columns}u;
        let matrix_index = group / {across} / {down};
        let batch = matrix_index % {batches};
        let first = matrix_index / {batches} * {source.number(chunk)};
        let end = min(first + {source.number(chunk)}, {source.number(problem.depth)});"""


def _staging(name: str, operand: Operand, side: int, tile: Tile) -> tuple[list[str], list[str]]:
    """The fetches of each thread's share of an operand's tile, and where each goes in `name_tile`.

    A tile is held as 4×4 blocks of four vectors, which run whichever way memory does. Vector j of
    the block at (quad, kq) is at (j * depth / 4 + kq) * pitch + quad, and an odd pitch keeps both
    the writes and the reads free of bank conflicts.
    """
    quads, kqs, pitch = side // 4, tile.depth // 4, side // 4 + 1
    fetches, places = [], []
    for turn in range(side * kqs // tile.threads):
        t = f"(thread + {turn * tile.threads}u)"
        if operand.along_depth:
            at, k = f"{t} / {kqs}u", f"thread % {kqs}u * 4u"
            place = f"{t} % {tile.depth}u * {pitch}u + {t} / {tile.depth}u"
        else:
            at, k = f"thread % {quads}u * 4u", f"{t} / {quads}u"
            place = f"({k} % 4u * {kqs}u + {k} / 4u) * {pitch}u + thread % {quads}u"
        fetches.append(f"fetch_{name}(batch, {name}_corner + {at}, {{k}} + {k})")
        places.append(f"{name}_tile[{place}]")
    return fetches, places


def _multiply(a: Operand, b: Operand, tile: Tile, wgsl: str) -> str:
    """Accumulate the product of the two tiles in shared memory."""
    kqs, lines = tile.depth // 4, []
    sides = (("a", tile.rows, tile.row_quads), ("b", tile.columns, tile.column_quads))
    for kq in range(kqs):
        lines.append("{")
        for name, side, quads in sides:
            for q in range(quads):
                for j in range(4):
                    place = (j * kqs + kq) * (side // 4 + 1) + q * side // 4 // quads
                    lines.append(f"let {name}{q}{j} = {name}_tile[{name}_quad + {place}u];")
        for k, letter in enumerate("xyzw"):
            for c in range(tile.column_quads):
                turned = f"vec4({', '.join(f'b{c}{j}.{letter}' for j in range(4))})"
                lines.append(f"let y{c}{k} = {turned if b.along_depth else f'b{c}{k}'};")
                for r in range(tile.row_quads):
                    for i, lane in enumerate("xyzw"):
                        x = f"a{r}{i}.{letter}" if a.along_depth else f"a{r}{k}.{lane}"
                        total, y = f"c{r}{i}{c}", f"y{c}{k}"
                        fused = f"fma(vec4({x}), {y}, {total})"
                        lines.append(
                            f"{total} = {fused if wgsl == 'f32' else f'{x} * {y} + {total}'};"
                        )
        lines.append("}")
    return "\n".join(lines)


def _kernel(
    source: Source, stores: Stores, a: Operand, b: Operand, problem: Problem, tile: Tile, chunk: int
) -> Launch:
    wgsl = FORMS[a.load.dtype].wgsl
    fetches: list[str] = []
    places: list[str] = []
    for name, operand, side in (("a", a, tile.rows), ("b", b, tile.columns)):
        operand.define_fetch(source, f"fetch_{name}", problem.depth % tile.depth != 0)
        size = tile.depth * (side // 4 + 1)
        source.parts.append(f"var<workgroup> {name}_tile: array<vec4<{wgsl}>, {size}>;")
        fetched, placed = _staging(name, operand, side, tile)
        fetches, places = fetches + fetched, places + placed
    define_put(source, stores, problem, a.load.dtype)

    cells = [
        (r, i, c) for r in range(tile.row_quads) for i in range(4) for c in range(tile.column_quads)
    ]
    down, across = tile.rows // tile.row_quads, tile.columns // tile.column_quads
    puts = [
        f"put(matrix_index, row + {r * down + i}u, column + {c * across}u, c{r}{i}{c});"
        for r, i, c in cells
    ]
    # 32 neighbouring threads cover 4 by 8 blocks, and so read the fewest different vectors.
    main = f"""
        {locate(source, problem, tile, chunk)}
        let a_quad = thread / 8u % 4u + thread / {across}u * 4u;
        let b_quad = thread % 8u + thread / 32u % {across // 32}u * 8u;
        {" ".join(f"var c{r}{i}{c} = vec4<{wgsl}>();" for r, i, c in cells)}
        {" ".join(f"var next{n} = {code.format(k='first')};" for n, code in enumerate(fetches))}
        for (var k = first + {tile.depth}u; k < end + {tile.depth}u; k += {tile.depth}u) {{
            {" ".join(f"{place} = next{n};" for n, place in enumerate(places))}
            workgroupBarrier();
            if (k < end) {{
                {" ".join(f"next{n} = {code.format(k='k')};" for n, code in enumerate(fetches))}
            }}
            {_multiply(a, b, tile, wgsl)}
            workgroupBarrier();
        }}
        let row = a_corner + a_quad * 4u;
        let column = b_corner + b_quad * 4u;
        {" ".join(puts)}"""
    tiles = ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns)
    return source.launch(tile.threads, tiles * problem.batch * ceil_div(problem.depth, chunk), main)


def _by_reduction(plan: Planner, a: Operand, b: Operand, problem: Problem) -> Value:
    batch, rows, depth = ([a.load.shape[axis] for axis in axes] for axes in a.groups)
    columns = [b.load.shape[axis] for axis in b.groups[1]]
    left = values.reshape(a.load, (*batch, *rows, *[1] * len(columns), *depth))
    right = values.reshape(b.load, (*batch, *[1] * len(rows), *columns, *depth))
    larger = b if problem.columns > problem.rows else a
    return reduce_last(plan, "add", plan.apply("mul", left, right), len(depth), larger.along_depth)


def gemm(plan: Planner, a: Value, b: Value, batch_rank: int, depth_rank: int) -> Value:
    """[*batch, *rows, *depth] times [*batch, *columns, *depth] is [*batch, *rows, *columns]."""
    dtype = a.dtype
    operands = []
    for value in (plan.widen(a), plan.widen(b)):
        load = value if isinstance(value, Load) and value.slot else plan.plain(value)
        side_rank = len(load.shape) - batch_rank - depth_rank
        operands.append(Operand.of(load, consecutive(batch_rank, side_rank, depth_rank)))
    left, right = operands
    batch, rows, depth = ([a.shape[axis] for axis in axes] for axes in left.groups)
    columns = [b.shape[axis] for axis in right.groups[1]]
    shape = (*batch, *rows, *columns)
    problem = Problem(*map(math.prod, (batch, rows, columns, depth)))
    if 0 in problem:
        return values.constant(0, dtype, shape)
    plan.check_count(*problem)
    # Tiles pay only when each element that is fetched is used many times.
    if FORMS[dtype].itemsize == 8 or min(problem.rows, problem.columns) < 4 or problem.depth < 4:
        return plan.cast(_by_reduction(plan, left, right, problem), dtype)

    tile, splits = choose(problem, plan.adapter)
    chunk = ceil_div(problem.depth, splits * tile.depth) * tile.depth

    def core(source: Source, stores: Stores) -> Launch:
        return _kernel(source, stores, left, right, problem, tile, chunk)

    name = f"{plan.primitive} {'×'.join(map(str, problem))}"
    partial_shape, loads = (ceil_div(problem.depth, chunk), *shape), [left.load, right.load]
    parts = plan.kernel(name, partial_shape, left.load.dtype, core, loads, 2 * math.prod(problem))
    parts_last = values.permute(parts, [*range(1, len(shape) + 1), 0])
    return plan.cast(reduce_last(plan, "add", parts_last, 1, False), dtype)
