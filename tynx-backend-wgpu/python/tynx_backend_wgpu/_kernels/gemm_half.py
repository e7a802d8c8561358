"""The matrix kernel for matrix units: float32 operands are rounded to float16 as they are fetched,
and their products are summed in float32.
"""

from __future__ import annotations

from .._planner import Stores
from .._source import Launch, Source
from .tiling import Operand, Problem, Tile, define_put, locate, pipelined

TILES = [Tile(128, 128, 32, 128, 3.7), Tile(128, 128, 16, 256, 3.6), Tile(64, 64, 32, 128, 2.9)]

_SUBGROUP = 32
_PADDING = 2
"""Vectors added to each line of a tile: it stays 16-byte aligned, and its lines change banks."""


def shared_bytes(tile: Tile) -> int:
    operands = 8 * (tile.depth // 4 + _PADDING) * (tile.rows + tile.columns)
    return operands + 4 * 16 * 16 * tile.threads // _SUBGROUP


def kernel(
    source: Source, stores: Stores, a: Operand, b: Operand, problem: Problem, tile: Tile, chunk: int
) -> Launch:
    # The loop's bounds are the same in every thread, which the compiler cannot see.
    source.directives = (
        "enable f16;\nenable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);"
    )
    subgroups = tile.threads // _SUBGROUP
    across = 2 if subgroups == 4 else 4
    # Each subgroup has this many 16×16 blocks of the result, down and across.
    blocks = {"a": tile.rows // 16 // (subgroups // across), "b": tile.columns // 16 // across}
    fetches, writes, loads = [], [], {}
    for name, operand, side in (("a", a, tile.rows), ("b", b, tile.columns)):
        operand.define_fetch(source, f"fetch_{name}", problem.depth % tile.depth != 0)
        lines, vectors = (side, tile.depth // 4) if operand.along_depth else (tile.depth, side // 4)
        pitch = vectors + _PADDING
        source.parts.append(f"var<workgroup> {name}_tile: array<vec4<f16>, {lines * pitch}>;")
        for turn in range(lines * vectors // tile.threads):
            line = f"(thread / {vectors}u + {turn * tile.threads // vectors}u)"
            within = f"thread % {vectors}u"
            at, k = (line, f"{within} * 4u") if operand.along_depth else (f"{within} * 4u", line)
            fetches.append(f"fetch_{name}(batch, {name}_corner + {at}, {{k}} + {k})")
            writes.append(f"{name}_tile[{line} * {pitch}u + {within}] = vec4<f16>({{}});")
        load = "coopLoadT" if operand.along_depth == (name == "a") else "coopLoad"
        per_side, per_depth = (16 * pitch, 4) if operand.along_depth else (4, 16 * pitch)
        loads[name] = [
            f"let {name}{block}_{k} = {load}<coop_mat16x16<f16, {name.upper()}>>(&{name}_tile["
            f"({name}_block + {block}u) * {per_side}u + {k * per_depth}u], {pitch}u);"
            for k in range(tile.depth // 16)
            for block in range(blocks[name])
        ]
    define_put(source, stores, problem, "float32")
    source.parts.append(f"var<workgroup> results: array<vec4<f32>, {64 * subgroups}>;")

    cells = [(r, c) for r in range(blocks["a"]) for c in range(blocks["b"])]
    products = [
        f"c{r}_{c} = coopMultiplyAdd(a{r}_{k}, b{c}_{k}, c{r}_{c});"
        for k in range(tile.depth // 16)
        for r, c in cells
    ]
    # No thread knows which elements of a block it holds, so each block leaves by shared memory.
    puts = [
        f"""
        coopStoreT(c{r}_{c}, &results[subgroup * 64u], 4u);
        workgroupBarrier();
        for (var j = lane; j < 64u; j += {_SUBGROUP}u) {{
            let row = a_corner + (a_block + {r}u) * 16u + j / 4u;
            let column = b_corner + (b_block + {c}u) * 16u + j % 4u * 4u;
            put(matrix_index, row, column, results[subgroup * 64u + j]);
        }}
        workgroupBarrier();"""
        for r, c in cells
    ]
    main = f"""
        {locate(source, problem, tile, chunk)}
        let a_block = subgroup / {across}u * {blocks["a"]}u;
        let b_block = subgroup % {across}u * {blocks["b"]}u;
        {" ".join(f"var c{r}_{c} = coop_mat16x16<f32, C>();" for r, c in cells)}
        {pipelined(fetches, writes, " ".join([*loads["a"], *loads["b"], *products]), tile)}
        {"".join(puts)}"""
    builtins = ", @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane: u32"
    return source.launch(tile.threads, tile.groups(problem, chunk), main, builtins)
