"""Attention on any GPU. A thread holds whole queries and their sums, and all read the same key."""

from __future__ import annotations

from .._adapter import Adapter
from .._planner import Stores
from .._source import Launch, Source
from . import ceil_div
from .attention import Attention, locate, staging
from .tiling import pipelined

_KEYS = 16
"""In shared memory at a time."""
_QUADS = 2
"""Scores are taken this many fours at a time, between which the sums are scaled."""
_THREADS = 128


def fits(depth: int, width: int, adapter: Adapter) -> bool:
    """Whether a query and its sum stay in registers. Integrated GPUs give a thread about 128."""
    return depth + width <= (128 if adapter.kind == "discrete" else 64)


def kernel(source: Source, stores: Stores, work: Attention, adapter: Adapter) -> Launch:
    matrices, rows, _, depth, width = work.sizes
    # With two queries, each read of shared memory serves twice.
    each = range(2 if fits(2 * depth, 2 * width, adapter) and rows > 64 else 1)
    threads = _THREADS if rows >= 2 * _THREADS * len(each) else _THREADS // 2
    blocks, across, along = ceil_div(rows, threads * len(each)), depth // 4, width // 4
    constants = work.define(source, stores, adapter)
    fetches: list[str] = []
    writes: list[str] = []
    for name, vectors in (("key", across), ("value", along)):
        source.parts.append(f"var<workgroup> {name}_tile: array<vec4<f32>, {_KEYS * vectors}>;")
        write = f"{name}_tile[LINE * {vectors}u + WITHIN] = {{}};"
        fetched, written = staging(name, _KEYS, vectors, threads, write)
        fetches, writes = fetches + fetched, writes + written

    start, lines, finish = [], [], []
    for r in each:
        start.append(f"let row{r} = corner + thread + {r * threads}u;")
        start.append(f"let seen{r} = span(matrix_index, row{r});")
        start += [f"let q{r}_{c} = query(matrix_index, row{r}, {4 * c}u);" for c in range(across)]
        start.append(f"var top{r} = lowest; var total{r} = 0.0;")
        start += [f"var sum{r}_{c} = vec4<f32>();" for c in range(along)]
        finish += [
            f"put(matrix_index, row{r}, {4 * c}u, sum{r}_{c} / total{r});" for c in range(along)
        ]
    keys = [(j, f"{j // 4}.{'xyzw'[j % 4]}") for j in range(4 * _QUADS)]
    lines += [f"var s{r}_{n} = vec4<f32>();" for r in each for n in range(_QUADS)]
    # The mask is asked for first, so that it arrives during the products.
    lines += [
        f"let added{r}_{n} = biases(matrix_index, row{r}, k - {_KEYS}u + part + {4 * n}u);"
        for r in each
        for n in range(_QUADS)
    ]
    for c in range(across):
        for j, lane in keys:
            lines.append(f"let key{j}_{c} = key_tile[part * {across}u + {j * across + c}u];")
            lines += [f"s{r}_{lane} = dot_add(q{r}_{c}, key{j}_{c}, s{r}_{lane});" for r in each]
    for r in each:
        lines.append(f"var peak{r} = top{r};")
        for n in range(_QUADS):
            at = f"k - {_KEYS}u + part + {4 * n}u"
            lines.append(f"s{r}_{n} = scores(seen{r}, {at}, s{r}_{n}, added{r}_{n});")
            lines.append(f"peak{r} = max(peak{r}, peak_of(s{r}_{n}));")
        scaled = " ".join(f"sum{r}_{c} *= factor;" for c in range(along))
        lines.append(f"""
            if (peak{r} > top{r} + 8.0) {{
                let factor = weight(top{r} - peak{r});
                top{r} = peak{r};
                total{r} *= factor;
                {scaled}
            }}""")
        for n in range(_QUADS):
            lines.append(f"s{r}_{n} = weights(s{r}_{n} - top{r}); total{r} += sum_of(s{r}_{n});")
    for j, lane in keys:
        for c in range(along):
            lines.append(f"let value{j}_{c} = value_tile[part * {along}u + {j * along + c}u];")
            lines += [
                f"sum{r}_{c} = fma(vec4(s{r}_{lane}), value{j}_{c}, sum{r}_{c});" for r in each
            ]
    block = f"for (var part = 0u; part < {_KEYS}u; part += {4 * _QUADS}u) {{ {' '.join(lines)} }}"
    main = f"""
        {constants}
        {locate(source, blocks, threads * len(each))}
        {" ".join(start)}
        {pipelined(fetches, writes, block, _KEYS)}
        {" ".join(finish)}"""
    return source.launch(threads, matrices * blocks, main)
