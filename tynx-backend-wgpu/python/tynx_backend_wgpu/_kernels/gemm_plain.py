"""The matrix kernel for any GPU: tiles in shared memory, and 4×4 blocks in each thread.

Both tiles are held with a line for each step of the depth, whichever way memory runs. A step is
then one outer product, which needs few registers besides the sums.
"""

from __future__ import annotations

from .._adapter import Adapter
from .._dtypes import FORMS
from .._planner import Stores
from .._source import Launch, Source
from .tiling import Operand, Problem, Tile, declare_vectors, locate, pipelined, shares

TILES = [
    Tile(128, 128, 8, 256, 2, 1.0, double=True),
    Tile(96, 128, 16, 128, 2, 0.96),
    Tile(64, 128, 16, 128, 3, 0.93),
    Tile(128, 64, 16, 128, 3, 0.93),
    Tile(64, 64, 16, 128, 5, 0.87),
    Tile(128, 32, 16, 128, 4, 0.74),
    Tile(32, 32, 16, 64, 8, 0.56),
]
# A CPU spends longer compiling the large tiles than they would save.
_SOFTWARE_TILE = Tile(32, 32, 8, 64, 1)


def tiles(adapter: Adapter) -> list[Tile]:
    if adapter.kind == "software":
        return [_SOFTWARE_TILE]
    return [t for t in TILES if 16 * _vectors(t) * (1 + t.double) <= adapter.shared_bytes]


def _quads(tile: Tile) -> tuple[int, int]:
    """How many 4×4 blocks each thread has, down and across."""
    count = tile.rows * tile.columns // 16 // tile.threads
    return (count // 2, 2) if count > 2 else (count, 1)


def _line(k: int, side: int) -> int:
    """Where a line starts in its tile. The gaps keep turned writes free of bank conflicts."""
    return k * (side // 4 + 1) + k // 8 * 2


def _vectors(tile: Tile) -> int:
    return _line(tile.depth, tile.rows) + _line(tile.depth, tile.columns)


def _declare(source: Source, wgsl: str, vectors: int, adapter: Adapter) -> None:
    """The shared tiles, with `tiles_get(at)`, `tiles_set(at, four)` and `tiles_set_one`."""
    # Only SPIR-V promises that writing one element of a vector leaves the others alone.
    as_scalars = adapter.api != "Vulkan"
    declare_vectors(source, "tiles", wgsl, vectors, as_scalars)
    one = "tiles[4u * at + element]" if as_scalars else "tiles[at][element]"
    source.parts.append(f"fn tiles_set_one(at: u32, element: u32, x: {wgsl}) {{ {one} = x; }}")


def _staging(
    name: str, operand: Operand, side: int, start: int, tile: Tile
) -> tuple[list[str], list[str]]:
    """The fetches of each thread's share of an operand's tile, and their writes."""
    fetches, writes, pitch = [], [], side // 4 + 1
    lines, vectors = (side, tile.depth // 4) if operand.along_depth else (tile.depth, side // 4)
    for line, within in shares(lines, vectors, tile.threads):
        at, k = (line, f"{within} * 4u") if operand.along_depth else (f"{within} * 4u", line)
        fetches.append(f"fetch_{name}(batch, {name}_corner + {at}, {{k}} + {k})")
        place = f"there + {start}u + {k} * {pitch}u + {k} / 8u * 2u + {at} / 4u"
        turned = (
            f"tiles_set_one({place} + {j * pitch}u, {at} % 4u, {{0}}[{j}]);" for j in range(4)
        )
        writes.append(" ".join(turned) if operand.along_depth else f"tiles_set({place}, {{0}});")
    return fetches, writes


def _multiply(tile: Tile, step: str) -> str:
    """Accumulate the product of the two tiles in shared memory. `step` adds {x} times {y}."""
    lines, (row_quads, column_quads) = [], _quads(tile)
    sides = (
        ("a", tile.rows, row_quads, 0),
        ("b", tile.columns, column_quads, _line(tile.depth, tile.rows)),
    )
    for k in range(tile.depth):
        for name, side, quads, start in sides:
            for q in range(quads):
                place = start + _line(k, side) + q * side // 4 // quads
                lines.append(f"let {name}{q}_{k} = tiles_get(here + {name}_quad + {place}u);")
        for r in range(row_quads):
            for i, lane in enumerate("xyzw"):
                for c in range(column_quads):
                    added = step.format(x=f"a{r}_{k}.{lane}", y=f"b{c}_{k}", total=f"c{r}{i}{c}")
                    lines.append(f"c{r}{i}{c} = {added};")
    return "\n".join(lines)


def _storing(
    source: Source,
    stores: Stores,
    problem: Problem,
    tile: Tile,
    dtype: str,
    results: dict[tuple[int, int], str],
) -> str:
    """WGSL that stores vectors, given by their distance from `row` and `column`."""
    whole, (last_row, last_column) = problem.columns % 4 == 0, max(results)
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
    tested = " ".join(
        f"put(matrix_index, row + {r}u, column + {c}u, {x});" for (r, c), x in results.items()
    )
    if not (whole and source.specialised):
        return tested
    # Without a test between them, the stores' own loads overlap.
    at_once = " ".join(
        f"store((matrix_index * {rows} + row + {r}u) * {columns} + column + {c}u, {x});"
        for (r, c), x in results.items()
    )
    if not (problem.rows % tile.rows or problem.columns % tile.columns):
        return at_once
    is_inside = f"(row + {last_row}u < {rows}) & (column + {last_column}u < {columns})"
    return f"if ({is_inside}) {{ {at_once} }} else {{ {tested} }}"


def kernel(
    source: Source,
    stores: Stores,
    a: Operand,
    b: Operand,
    problem: Problem,
    tile: Tile,
    chunk: int,
    adapter: Adapter,
    bytewise: bool,
) -> Launch:
    wgsl = FORMS[a.load.dtype].wgsl
    step = "fma(vec4({x}), {y}, {total})" if wgsl == "f32" else "{x} * {y} + {total}"
    step = "dot_bytes({x}, {y}) + {total}" if bytewise else step
    _declare(source, wgsl, _vectors(tile) * (1 + tile.double), adapter)
    fetches: list[str] = []
    writes: list[str] = []
    sides = (("a", a, tile.rows, 0), ("b", b, tile.columns, _line(tile.depth, tile.rows)))
    for name, operand, side, start in sides:
        operand.define_fetch(source, f"fetch_{name}", problem.depth % tile.depth != 0)
        fetched, written = _staging(name, operand, side, start, tile)
        fetches, writes = fetches + fetched, writes + written

    row_quads, column_quads = _quads(tile)
    cells = [(r, i, c) for r in range(row_quads) for i in range(4) for c in range(column_quads)]
    down, across = tile.rows // row_quads, tile.columns // column_quads
    results = {(r * down + i, c * across): f"c{r}{i}{c}" for r, i, c in cells}
    loop = pipelined(
        fetches, writes, _multiply(tile, step), tile.depth, _vectors(tile) * tile.double
    )
    # 32 neighbouring threads cover 4 by 8 blocks, and so read the fewest different vectors.
    main = f"""
        {locate(source, problem, tile, chunk)}
        let a_quad = thread / 8u % 4u + thread / {across}u * 4u;
        let b_quad = thread % 8u + thread / 32u % {across // 32}u * 8u;
        {" ".join(f"var c{r}{i}{c} = vec4<{wgsl}>();" for r, i, c in cells)}
        {loop}
        let row = a_corner + a_quad * 4u;
        let column = b_corner + b_quad * 4u;
        {_storing(source, stores, problem, tile, a.load.dtype, results)}"""
    return source.launch(tile.threads, tile.groups(problem, chunk), main)
