"""The matrix kernel for any GPU: tiles in shared memory, and 4×4 blocks in each thread."""

from __future__ import annotations

from .._adapter import Adapter
from .._dtypes import FORMS
from .._planner import Stores
from .._source import Launch, Source
from .tiling import Operand, Problem, Tile, define_put, locate, pipelined

TILES = [
    Tile(128, 128, 16, 256, 1.0),
    Tile(128, 64, 16, 128, 0.92),
    Tile(64, 128, 16, 128, 0.92),
    Tile(64, 64, 16, 128, 0.8),
    Tile(128, 32, 16, 128, 0.78),
    Tile(32, 32, 16, 64, 0.6),
]
# A CPU spends longer compiling the large tiles than they would save.
_SOFTWARE_TILE = Tile(32, 32, 8, 64)


def tiles(adapter: Adapter) -> list[Tile]:
    if adapter.kind == "software":
        return [_SOFTWARE_TILE]
    room = adapter.shared_bytes
    return [t for t in TILES if 4 * t.depth * (t.rows + t.columns + 8) <= room]


def _quads(tile: Tile) -> tuple[int, int]:
    """How many 4×4 blocks each thread has, down and across."""
    return {1: (1, 1), 2: (2, 1), 4: (2, 2), 8: (4, 2)}[
        tile.rows * tile.columns // 16 // tile.threads
    ]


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
        places.append(f"{name}_tile[{place}] = {{}};")
    return fetches, places


def _multiply(a: Operand, b: Operand, tile: Tile, step: str) -> str:
    """Accumulate the product of the two tiles in shared memory. `step` adds {x} times {y}."""
    kqs, lines, (row_quads, column_quads) = tile.depth // 4, [], _quads(tile)
    sides = (("a", tile.rows, row_quads), ("b", tile.columns, column_quads))
    for kq in range(kqs):
        lines.append("{")
        for name, side, quads in sides:
            for q in range(quads):
                for j in range(4):
                    place = (j * kqs + kq) * (side // 4 + 1) + q * side // 4 // quads
                    lines.append(f"let {name}{q}{j} = {name}_tile[{name}_quad + {place}u];")
        for k, letter in enumerate("xyzw"):
            for c in range(column_quads):
                turned = f"vec4({', '.join(f'b{c}{j}.{letter}' for j in range(4))})"
                lines.append(f"let y{c}{k} = {turned if b.along_depth else f'b{c}{k}'};")
                for r in range(row_quads):
                    for i, lane in enumerate("xyzw"):
                        x = f"a{r}{i}.{letter}" if a.along_depth else f"a{r}{k}.{lane}"
                        total, y = f"c{r}{i}{c}", f"y{c}{k}"
                        lines.append(f"{total} = {step.format(x=x, y=y, total=total)};")
        lines.append("}")
    return "\n".join(lines)


def kernel(
    source: Source,
    stores: Stores,
    a: Operand,
    b: Operand,
    problem: Problem,
    tile: Tile,
    chunk: int,
    bytewise: bool,
) -> Launch:
    wgsl = FORMS[a.load.dtype].wgsl
    step = "fma(vec4({x}), {y}, {total})" if wgsl == "f32" else "{x} * {y} + {total}"
    step = "dot_bytes({x}, {y}) + {total}" if bytewise else step
    fetches: list[str] = []
    places: list[str] = []
    for name, operand, side in (("a", a, tile.rows), ("b", b, tile.columns)):
        operand.define_fetch(source, f"fetch_{name}", problem.depth % tile.depth != 0)
        size = tile.depth * (side // 4 + 1)
        source.parts.append(f"var<workgroup> {name}_tile: array<vec4<{wgsl}>, {size}>;")
        fetched, placed = _staging(name, operand, side, tile)
        fetches, places = fetches + fetched, places + placed
    define_put(source, stores, problem, a.load.dtype)

    row_quads, column_quads = _quads(tile)
    cells = [(r, i, c) for r in range(row_quads) for i in range(4) for c in range(column_quads)]
    down, across = tile.rows // row_quads, tile.columns // column_quads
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
        {pipelined(fetches, places, _multiply(a, b, tile, step), tile.depth)}
        let row = a_corner + a_quad * 4u;
        let column = b_corner + b_quad * 4u;
        {" ".join(puts)}"""
    return source.launch(tile.threads, tile.groups(problem, chunk), main)
