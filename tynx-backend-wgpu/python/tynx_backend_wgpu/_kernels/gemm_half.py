"""The matrix kernel for matrix units: float16 operands, whose products are summed in float32."""

from __future__ import annotations

from .._adapter import Adapter
from .._planner import Stores
from .._source import Launch, Source
from . import matrices
from .matrices import SUBGROUP
from .tiling import Operand, Problem, Tile, locate, pipelined, shares

# Under Vulkan, all the workgroups on an NVIDIA unit share 48 KiB.
_TILES = {
    16: [
        Tile(192, 192, 32, 384, 1, 5.9),
        Tile(128, 256, 32, 256, 1, 5.4),
        Tile(128, 128, 64, 256, 1, 5.4),
        Tile(128, 128, 32, 128, 2, 5.2),
        Tile(96, 128, 64, 384, 1, 4.9),
        Tile(96, 128, 32, 128, 2, 4.8),
        Tile(64, 128, 32, 128, 2, 4.2),
        Tile(128, 64, 32, 128, 2, 4.0),
        Tile(64, 64, 32, 128, 3, 3.6),
        Tile(64, 64, 64, 128, 2, 3.7),
    ],
    8: [Tile(64, 64, 16, 128, 2, 2.9, staged=2)],
}
_PADDING = 2
"""Vectors added to each line of a tile: it stays 16-byte aligned, and its lines change banks."""
_UNPACK = """
    fn halves(words: vec2<u32>) -> vec4<f16> {
        return vec4<f16>(vec4(unpack2x16float(words.x), unpack2x16float(words.y)));
    }"""


def tiles(adapter: Adapter) -> list[Tile]:
    def shared_bytes(tile: Tile) -> int:
        sides, side = (tile.rows, tile.columns), adapter.matrix_side
        vectors = sum(s * tile.depth // 4 + _PADDING * max(s, tile.depth) for s in sides)
        return 8 * vectors + 16 * side * _staged_pitch(tile, side) * tile.threads // SUBGROUP

    return [t for t in _TILES[adapter.matrix_side] if shared_bytes(t) <= adapter.shared_bytes]


def _staged_pitch(tile: Tile, side: int) -> int:
    return tile.staged * side // 4 + _PADDING * (tile.staged > 1)


def _staging(
    source: Source, name: str, operand: Operand, length: int, tile: Tile, ragged: bool
) -> tuple[list[str], list[str]]:
    """The fetches of each thread's share of an operand's tile, and their writes."""
    pairs = operand.in_pairs()
    width = 4 if pairs is None else 8
    (pairs or operand).define_fetch(source, f"fetch_{name}", ragged, half=True)
    lines, size = (length, tile.depth) if operand.along_depth else (tile.depth, length)
    fetches, writes, halved = [], [], " / 2u" * (width == 8)
    for line, within in shares(lines, size // width, tile.threads):
        if operand.along_depth:
            at = f"{name}_corner + {line}, {{k}}{halved} + {within} * 4u"
        else:
            at = f"{name}_corner{halved} + {within} * 4u, {{k}} + {line}"
        fetches.append(f"fetch_{name}(batch, {at})")
        place = f"{width // 4}u * ({line} * {(size + 4 * _PADDING) // width}u + {within})"
        fours = ["vec4<f16>({0})"] if pairs is None else ["halves({0}.xy)", "halves({0}.zw)"]
        writes.append(
            " ".join(f"{name}_tile_set({place} + {i}u, {x});" for i, x in enumerate(fours))
        )
    return fetches, writes


def _define_put(source: Source, stores: Stores, problem: Problem, tile: Tile, side: int) -> None:
    """Define `put(matrix, row, column, start, lane)` for the blocks that a subgroup has staged."""
    width, span, pitch = (
        (4 if problem.columns % 4 == 0 else 1),
        tile.staged * side,
        _staged_pitch(tile, side),
    )
    across, turns = span // width, side * span // width // SUBGROUP
    source.storer(stores, width == 4, "float32")
    rows, columns = source.number(problem.rows), source.number(problem.columns)
    value = f"results_get(start + down * {pitch}u + along / 4u)" + "[along % 4u]" * (width == 1)
    # Without a test between them, the stores' own loads overlap.
    whole = " ".join(f"put_one(first, start, {turn * SUBGROUP}u + lane);" for turn in range(turns))
    source.parts.append(f"""
        fn put_one(first: u32, start: u32, j: u32) {{
            let down = j / {across}u;
            let along = j % {across}u * {width}u;
            store(first + down * {columns} + along, {value});
        }}
        fn put(matrix_index: u32, row: u32, column: u32, start: u32, lane: u32) {{
            let first = (matrix_index * {rows} + row) * {columns} + column;
            let is_inside = (row + {side}u <= {rows}) & (column + {span}u <= {columns});
            {f"if (is_inside) {{ {whole} return; }}" if width == 4 else ""}
            for (var j = lane; j < {turns * SUBGROUP}u; j += {SUBGROUP}u) {{
                let own_column = column + j % {across}u * {width}u;
                if ((row + j / {across}u < {rows}) & (own_column < {columns})) {{
                    put_one(first, start, j);
                }}
            }}
        }}""")


def kernel(
    source: Source,
    stores: Stores,
    a: Operand,
    b: Operand,
    problem: Problem,
    tile: Tile,
    chunk: int,
    adapter: Adapter,
) -> Launch:
    units = matrices.Matrices(source, adapter)
    side, quads, subgroups = units.side, units.side // 4, tile.threads // SUBGROUP
    # The squarer a subgroup's share, the less it loads.
    even = (n for n in (2, 1, 4, 3) if not (subgroups % n or tile.rows * n % (subgroups * side)))
    across = min(even, key=lambda n: tile.rows * n / subgroups + tile.columns / n)
    # Each subgroup has this many blocks of the result, down and across.
    blocks = {"a": tile.rows // side // (subgroups // across), "b": tile.columns // side // across}
    fetches: list[str] = []
    writes: list[str] = []
    loads = {}
    source.parts.append(_UNPACK)
    for name, operand, length in (("a", a, tile.rows), ("b", b, tile.columns)):
        lines, size = (length, tile.depth) if operand.along_depth else (tile.depth, length)
        pitch, ragged = size // 4 + _PADDING, problem.depth % tile.depth != 0
        units.declare(f"{name}_tile", "f16", lines * pitch)
        fetched, written = _staging(source, name, operand, length, tile, ragged)
        fetches, writes = fetches + fetched, writes + written
        by_rows = operand.along_depth == (name == "a")
        per_side, per_depth = (
            (side * pitch, quads) if operand.along_depth else (quads, side * pitch)
        )
        for k in range(tile.depth // side):
            for block in range(blocks[name]):
                at = f"({name}_block + {block}u) * {per_side}u + {k * per_depth}u"
                loads[name, block, k] = units.load(name.upper(), f"{name}_tile", at, pitch, by_rows)
    pitch = _staged_pitch(tile, side)
    units.declare("results", "f32", side * pitch * subgroups)
    _define_put(source, stores, problem, tile, side)

    cells = [(r, c) for r in range(blocks["a"]) for c in range(blocks["b"])]
    multiply = []
    for k in range(tile.depth // side):
        multiply += [
            f"let {n}{i}_{k} = {code};" for (n, i, at_k), code in loads.items() if at_k == k
        ]
        multiply += [units.accumulate(f"c{r}_{c}", f"a{r}_{k}", f"b{c}_{k}") for r, c in cells]
    # A loop of unknown length keeps one copy of the stores' code, which may be long.
    cases = []
    for turn, (r, c) in enumerate(cells[:: tile.staged]):
        staged = (
            units.store(f"c{r}_{c + i}", "results", f"staged + {i * quads}u", pitch)
            for i in range(tile.staged)
        )
        cases.append(f"case {turn}u: {{ {' '.join(staged)} }}")
    main = f"""
        {units.start}
        {locate(source, problem, tile, chunk)}
        let a_block = subgroup / {across}u * {blocks["a"]}u;
        let b_block = subgroup % {across}u * {blocks["b"]}u;
        let staged = subgroup * {side * pitch}u;
        {" ".join(f"var c{r}_{c} = {units.zero()};" for r, c in cells)}
        {pipelined(fetches, writes, " ".join(multiply), tile.depth)}
        for (var turn = 0u; turn < {source.parameter(len(cases))}; turn++) {{
            switch (turn) {{ {" ".join(cases)} default: {{}} }}
            {units.barrier}
            let row = a_corner + (a_block + turn * {tile.staged}u / {blocks["b"]}u) * {side}u;
            let column = b_corner + (b_block + turn * {tile.staged}u % {blocks["b"]}u) * {side}u;
            put(matrix_index, row, column, staged, lane);
            {units.barrier}
        }}"""
    return source.launch(tile.threads, tile.groups(problem, chunk), main, units.builtins)
