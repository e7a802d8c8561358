"""The matrix kernel for matrix units: float16 operands, whose products are summed in float32."""

from __future__ import annotations

from .._adapter import Adapter
from .._planner import Stores
from .._source import Launch, Source
from . import matrices
from .matrices import SUBGROUP
from .tiling import Operand, Problem, Tile, define_put, locate, pipelined

_TILES = {
    16: [
        Tile(128, 256, 32, 256, 4.5),
        Tile(128, 128, 32, 128, 3.7),
        Tile(128, 128, 16, 256, 3.6),
        Tile(128, 64, 16, 128, 3.0),
        Tile(64, 64, 32, 128, 2.9),
    ],
    8: [Tile(64, 64, 16, 128, 2.9)],
}
_PADDING = 2
"""Vectors added to each line of a tile: it stays 16-byte aligned, and its lines change banks."""


def tiles(adapter: Adapter) -> list[Tile]:
    def shared_bytes(tile: Tile) -> int:
        sides = (tile.rows, tile.columns)
        vectors = sum(s * tile.depth // 4 + _PADDING * max(s, tile.depth) for s in sides)
        return 8 * vectors + 4 * adapter.matrix_side**2 * tile.threads // SUBGROUP

    return [t for t in _TILES[adapter.matrix_side] if shared_bytes(t) <= adapter.shared_bytes]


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
    across = min((2, 1, 4), key=lambda n: tile.rows * n / subgroups + tile.columns / n)
    # Each subgroup has this many blocks of the result, down and across.
    blocks = {"a": tile.rows // side // (subgroups // across), "b": tile.columns // side // across}
    fetches, writes, loads = [], [], {}
    for name, operand, length in (("a", a, tile.rows), ("b", b, tile.columns)):
        operand.define_fetch(source, f"fetch_{name}", problem.depth % tile.depth != 0, half=True)
        lines, vectors = (
            (length, tile.depth // 4) if operand.along_depth else (tile.depth, length // 4)
        )
        pitch = vectors + _PADDING
        units.declare(f"{name}_tile", "f16", lines * pitch)
        for turn in range(lines * vectors // tile.threads):
            line = f"(thread / {vectors}u + {turn * tile.threads // vectors}u)"
            within = f"thread % {vectors}u"
            at, along = (
                (line, f"{within} * 4u") if operand.along_depth else (f"{within} * 4u", line)
            )
            fetches.append(f"fetch_{name}(batch, {name}_corner + {at}, {{k}} + {along})")
            place = f"{line} * {pitch}u + {within}"
            writes.append(f"{name}_tile_set({place}, vec4<f16>({{}}));")
        by_rows = operand.along_depth == (name == "a")
        per_side, per_depth = (
            (side * pitch, quads) if operand.along_depth else (quads, side * pitch)
        )
        for k in range(tile.depth // side):
            for block in range(blocks[name]):
                at = f"({name}_block + {block}u) * {per_side}u"
                at += f" + {k * per_depth}u"
                loads[name, block, k] = units.load(name.upper(), f"{name}_tile", at, pitch, by_rows)
    define_put(source, stores, problem, "float32")
    block_vectors = side * quads
    units.declare("results", "f32", block_vectors * subgroups)

    cells = [(r, c) for r in range(blocks["a"]) for c in range(blocks["b"])]
    multiply = []
    for k in range(tile.depth // side):
        multiply += [
            f"let {n}{i}_{k} = {code};" for (n, i, at_k), code in loads.items() if at_k == k
        ]
        multiply += [units.accumulate(f"c{r}_{c}", f"a{r}_{k}", f"b{c}_{k}") for r, c in cells]
    puts = [
        f"""
        {units.store(f"c{r}_{c}", "results", f"subgroup * {block_vectors}u", quads)}
        {units.barrier}
        for (var j = lane; j < {block_vectors}u; j += {SUBGROUP}u) {{
            let row = a_corner + (a_block + {r}u) * {side}u + j / {quads}u;
            let column = b_corner + (b_block + {c}u) * {side}u + j % {quads}u * 4u;
            put(matrix_index, row, column, results_get(subgroup * {block_vectors}u + j));
        }}
        {units.barrier}"""
        for r, c in cells
    ]
    main = f"""
        {units.start}
        {locate(source, problem, tile, chunk)}
        let a_block = subgroup / {across}u * {blocks["a"]}u;
        let b_block = subgroup % {across}u * {blocks["b"]}u;
        {" ".join(f"var c{r}_{c} = {units.zero()};" for r, c in cells)}
        {pipelined(fetches, writes, " ".join(multiply), tile.depth)}
        {"".join(puts)}"""
    return source.launch(tile.threads, tile.groups(problem, chunk), main, units.builtins)
