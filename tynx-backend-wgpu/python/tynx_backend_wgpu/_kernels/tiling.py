"""What the tiled matrix kernels share: finding a tile, and fetching its operands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._dtypes import FORMS
from .._source import Groups, Source, loads_vectors
from .._values import Affine, Load, is_half, replaced
from . import ceil_div


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


class Tile(NamedTuple):
    """The block of the result that a workgroup computes, and the depth that it adds at a time."""

    rows: int
    columns: int
    depth: int
    threads: int
    resident: int
    """How many workgroups a unit runs at once, for its registers and shared memory."""
    speed: float = 1.0
    """Its arithmetic rate on a busy GPU, relative to the best float32 tile's."""
    double: bool = False
    """Whether it alternates between two places in shared memory, which saves a barrier."""
    staged: int = 1
    """On matrix units, the blocks that a subgroup passes through shared memory at a time."""

    def groups(self, problem: Problem, chunk: int) -> int:
        """The workgroups of a product whose depth is split into chunks."""
        tiles = ceil_div(problem.rows, self.rows) * ceil_div(problem.columns, self.columns)
        return tiles * problem.batch * ceil_div(problem.depth, chunk)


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

    def in_pairs(self) -> Operand | None:
        """Its float16 elements two to a word, if eight of them can be fetched at once."""
        load, vector = self.load, 1 + self.along_depth
        axis = self.groups[vector][-1] if self.groups[vector] else None
        if axis is None or not is_half(load):
            return None
        offset, strides = load.address
        others = [s for at, s in enumerate(strides) if at != axis and load.shape[at] > 1]
        if strides[axis] != 1 or any(n % 2 for n in (offset, load.shape[axis], *others)):
            return None
        if any(guard.strides[axis] for guard, _ in load.guards):
            return None
        halved = tuple(1 if at == axis else stride // 2 for at, stride in enumerate(strides))
        pairs = load._replace(
            shape=replaced(load.shape, axis, load.shape[axis] // 2),
            dtype="uint32",
            address=Affine(offset // 2, halved),
        )
        return self._replace(load=pairs) if loads_vectors(pairs, self.groups, vector) else None

    def define_fetch(self, source: Source, name: str, ragged: bool, half: bool = False) -> None:
        """Define `name(batch, side, k)`: four elements, zero beyond the depth if `ragged`.

        Beyond its side it repeats the edge, since those results are never stored. With `half`,
        float16 memory is not widened.
        """
        sizes = [math.prod(self.load.shape[axis] for axis in axes) for axes in self.groups]
        half = half and is_half(self.load) and self.load.dtype != "uint32"
        vector, wgsl = 1 + self.along_depth, "f16" if half else FORMS[self.load.dtype].wgsl
        whole = sizes[vector] % 4 == 0
        read = source.reader(self.load, self.groups, vector if whole else None, half)
        last = [source.number(sizes[g] - (4 if whole and g == vector else 1)) for g in (1, 2)]

        def element(target: str, side: str, k: str) -> str:
            # A `select` would wait for the element here, and not where it is first needed.
            code = f"{target} = {read}(batch, min({side}, {last[0]}), {k});"
            return f"if ({k} <= {last[1]}) {{ {code} }}" if ragged else code

        lanes = (
            element(
                f"four[{i}]", *(("side", f"k + {i}u") if vector == 2 else (f"side + {i}u", "k"))
            )
            for i in range(4)
        )
        source.parts.append(f"""
            fn {name}(batch: u32, side: u32, k: u32) -> vec4<{wgsl}> {{
                var four = vec4<{wgsl}>();
                {element("four", "side", "k") if whole else " ".join(lanes)}
                return four;
            }}""")


def declare_vectors(source: Source, name: str, scalar: str, vectors: int, as_scalars: bool) -> None:
    """A shared array, with the functions `name_get(at)` and `name_set(at, four)`."""
    vector = f"vec4<{scalar}>"
    array, get, put = f"{vector}, {vectors}", f"{name}[at]", f"{name}[at] = four;"
    if as_scalars:
        places = [f"{name}[4u * at + {i}u]" for i in range(4)]
        array, get = f"{scalar}, {4 * vectors}", f"vec4({', '.join(places)})"
        put = " ".join(f"{place} = four[{i}];" for i, place in enumerate(places))
    source.parts.append(f"""
        var<workgroup> {name}: array<{array}>;
        fn {name}_get(at: u32) -> {vector} {{ return {get}; }}
        fn {name}_set(at: u32, four: {vector}) {{ {put} }}""")


def shares(lines: int, vectors: int, threads: int) -> Iterator[tuple[str, str]]:
    """For each turn, WGSL for the line and the vector in it that a thread copies."""
    for start in range(0, lines * vectors, threads):
        if start + threads > lines * vectors:  # Threads beyond the block repeat its start.
            at = f"(thread + {start}u) % {lines * vectors}u"
        elif threads % vectors:
            at = f"(thread + {start}u)"
        else:
            yield f"(thread / {vectors}u + {start // vectors}u)", f"(thread % {vectors}u)"
            continue
        yield f"({at} / {vectors}u)", f"({at} % {vectors}u)"


def locate(source: Source, problem: Problem, tile: Tile, chunk: int) -> str:
    """WGSL that finds a workgroup's matrix, corner and range of depth."""
    across = source.number(ceil_div(problem.columns, tile.columns))
    down, batches = source.number(ceil_div(problem.rows, tile.rows)), source.number(problem.batch)
    row, column = f"group / {across} % {down}", f"group % {across}"
    # Neighbours take the shorter side, whose operand then stays in the cache.
    if problem.columns > problem.rows:
        row, column = f"group % {down}", f"group / {down} % {across}"
    return f"""
        let a_corner = {row} * {tile.rows}u;
        let b_corner = {column} * {tile.columns}u;
        let matrix_index = group / {across} / {down};
        let batch = matrix_index % {batches};
        let first = matrix_index / {batches} * {source.number(chunk)};
        let end = min(first + {source.number(chunk)}, {source.number(problem.depth)});"""


def pipelined(
    fetches: list[str], writes: list[str], multiply: str, step: int, other: int = 0
) -> str:
    """The loop from `first` to `end`. The next tile is fetched, at {k}, during `multiply`.

    `writes` go `there`, and `multiply` reads `here`: at zero, and in turn at any `other` place.
    """
    begin = " ".join(f"var next{n} = {code.format(k='first')};" for n, code in enumerate(fetches))
    fetch = " ".join(f"next{n} = {code.format(k='k')};" for n, code in enumerate(fetches))
    return f"""
        {begin}
        var there = 0u;
        for (var k = first + {step}u; k < end + {step}u; k += {step}u) {{
            {" ".join(write.format(f"next{n}") for n, write in enumerate(writes))}
            workgroupBarrier();
            let here = there;
            {f"there = {other}u - here;" if other else ""}
            if (k < end) {{ {fetch} }}
            {multiply}
            {"" if other else "workgroupBarrier();"}
        }}"""
