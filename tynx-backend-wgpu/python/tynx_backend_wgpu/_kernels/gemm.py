"""Matrix products of strided operands, whose rows, columns and depth may each span several axes.

That makes it the convolution kernel too: an image's windows are just such an operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from .. import _values as values
from .._dtypes import FORMS
from .._planner import Adapter, Planner, Stores
from .._source import Launch, Source
from .._values import Load, Value
from . import ceil_div, consecutive, gemm_half, gemm_plain
from .reduce import reduce_last
from .tiling import Operand, Problem, Tile

_MAX_DEPTH = 2**15
"""Per workgroup. Longer sums lose digits, and software drivers cut long loops off."""


def estimate(problem: Problem, tile: Tile, chunk: int, units: int) -> float:
    """A product's time, in that of one multiply-add on one unit. The constants fit an H100."""
    rounds, splits = ceil_div(tile.groups(problem, chunk), units), ceil_div(problem.depth, chunk)
    # A unit with few threads cannot hide the latency of memory.
    stalls = 1 + 64 / (rounds * tile.threads)
    time = rounds * tile.rows * tile.columns * (chunk + 24) * stalls / tile.speed
    partial_sums = splits * problem.batch * problem.rows * problem.columns
    return time + (splits > 1) * (5e5 + 54 * partial_sums / units)


def choose(problem: Problem, tiles: Sequence[Tile], adapter: Adapter) -> tuple[Tile, int]:
    """A tile, and how much of the depth each workgroup takes."""
    fewest = ceil_div(problem.depth, _MAX_DEPTH)
    room = adapter.max_buffer_bytes // (4 * problem.batch * problem.rows * problem.columns)
    most = min(problem.depth // 32, room)
    options = []
    for tile in tiles:
        whole = tile.groups(problem, problem.depth)
        # Split so as to just fill a whole number of rounds.
        for rounds in (0, 1, 2, 3, 4, 6, 8):
            splits = max(min(rounds * adapter.units // whole, most), fewest)
            options.append((tile, ceil_div(problem.depth, splits * tile.depth) * tile.depth))
    return min(options, key=lambda option: estimate(problem, option[0], option[1], adapter.units))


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

    adapter = plan.adapter
    half = plan.half_precision and dtype == "float32" and "matrix units" in adapter.features
    family = gemm_half if half else gemm_plain
    tiles = [tile for tile in family.TILES if family.shared_bytes(tile) <= adapter.shared_bytes]
    tile, chunk = choose(
        problem, [gemm_plain.SOFTWARE_TILE] if adapter.kind == "software" else tiles, adapter
    )

    def core(source: Source, stores: Stores) -> Launch:
        return cast(Launch, family.kernel(source, stores, left, right, problem, tile, chunk))

    name = f"{plan.primitive} {'×'.join(map(str, problem))}"
    partial_shape, loads = (ceil_div(problem.depth, chunk), *shape), [left.load, right.load]
    parts = plan.kernel(name, partial_shape, left.load.dtype, core, loads, 2 * math.prod(problem))
    parts_last = values.permute(parts, [*range(1, len(shape) + 1), 0])
    return plan.cast(reduce_last(plan, "add", parts_last, 1, False), dtype)
