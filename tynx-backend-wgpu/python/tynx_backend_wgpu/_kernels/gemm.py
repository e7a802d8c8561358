"""Matrix products of strided operands, whose rows, columns and depth may each span several axes.

That makes it the convolution kernel too: an image's windows are just such an operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .. import _values as values
from .._adapter import Adapter
from .._dtypes import FORMS
from .._planner import Planner, Stores
from .._source import Launch, Source
from .._values import Load, Value
from . import ceil_div, consecutive, gemm_half, gemm_plain
from .reduce import reduce_last
from .tiling import Operand, Problem, Tile

_MAX_DEPTH = 2**15
"""Per workgroup. Longer sums lose digits, and software drivers cut long loops off."""
_ALIGN_FROM = 512
_LINE = 64
"""Elements that fill whole cache lines, and whole steps of any tile."""


def estimate(problem: Problem, tile: Tile, chunk: int, units: int) -> float:
    """A product's time, in that of one multiply-add on one unit. The constants fit an H100."""
    waves, rest = divmod(tile.groups(problem, chunk), units * tile.resident)
    last, splits = ceil_div(rest, units), ceil_div(problem.depth, chunk)
    # A unit with few workgroups cannot hide the latency of memory, and a late few crowd together.
    idle = (last > 0) * (tile.resident - last) * (0.8 if waves else 0.35)
    # Starting and ending a tile takes as long at any speed.
    steps = chunk / tile.speed + 45
    time = (waves * tile.resident + last + idle) * tile.rows * tile.columns * steps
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
        for rounds in (0, 1, 2, 3, 4, 5, 6, 8):
            splits = max(min(rounds * adapter.units // whole, most), fewest)
            options.append((tile, ceil_div(problem.depth, splits * tile.depth) * tile.depth))
    return min(options, key=lambda option: estimate(problem, option[0], option[1], adapter.units))


def _by_reduction(
    planner: Planner, a: Operand, b: Operand, problem: Problem, bytewise: bool
) -> Value:
    batch, rows, depth = ([a.load.shape[axis] for axis in axes] for axes in a.groups)
    columns = [b.load.shape[axis] for axis in b.groups[1]]
    left = values.reshape(a.load, (*batch, *rows, *[1] * len(columns), *depth))
    right = values.reshape(b.load, (*batch, *[1] * len(rows), *columns, *depth))
    products = planner.apply("dot_bytes" if bytewise else "mul", left, right)
    larger = b if problem.columns > problem.rows else a
    return reduce_last(planner, "add", products, len(depth), larger.along_depth)


def _is_odd(operand: Operand, group: int, uses: int) -> bool:
    """Whether it is worth padding: lines as odd as a vocabulary cannot be fetched as vectors."""
    load, axes = operand.load, operand.groups[group]
    is_large = uses >= _ALIGN_FROM and math.prod(load.shape) >= _ALIGN_FROM**2
    return is_large and len(axes) == 1 and load.shape[axes[0]] % 4 != 0 and not load.guards


def _prepared(
    planner: Planner, operand: Operand, uses: int, half: bool, pads_depth: bool
) -> Operand:
    """The operand as it is best fetched, when each of its elements `uses` that many results."""
    load, vector = operand.load, 1 + operand.along_depth
    axes = [*operand.groups[2]] * pads_depth + [*operand.groups[vector]] * _is_odd(
        operand, vector, uses
    )
    if axes:
        after = [-size % _LINE * (axis in axes) for axis, size in enumerate(load.shape)]
        load = planner.stored(values.pad(load, [0] * len(after), after, 0), half)
    return operand._replace(load=planner.halved(load) if half else load)


def gemm(
    planner: Planner, a: Value, b: Value, batch_rank: int, depth_rank: int, bytewise: bool = False
) -> Value:
    """[*batch, *rows, *depth] times [*batch, *columns, *depth] is [*batch, *rows, *columns].

    With `bytewise`, each int32 element is four signed bytes along the depth.
    """
    dtype = a.dtype
    operands = []
    for value in (planner.widen(a), planner.widen(b)):
        load = value if isinstance(value, Load) and value.slot else planner.plain(value)
        side_rank = len(load.shape) - batch_rank - depth_rank
        operands.append(Operand.of(load, consecutive(batch_rank, side_rank, depth_rank)))
    left, right = operands
    batch, rows, depth = ([a.shape[axis] for axis in axes] for axes in left.groups)
    columns = [b.shape[axis] for axis in right.groups[1]]
    shape = (*batch, *rows, *columns)
    problem = Problem(*map(math.prod, (batch, rows, columns, depth)))
    if 0 in problem:
        return values.constant(0, dtype, shape)
    planner.check_count(*problem)
    # Tiles pay only when each element that is fetched is used many times.
    if FORMS[dtype].itemsize == 8 or min(problem.rows, problem.columns) < 4 or problem.depth < 4:
        return planner.cast(_by_reduction(planner, left, right, problem, bytewise), dtype)

    adapter = planner.adapter
    half = planner.multiplies_in_half(left.load, right.load)
    # With zeros up to a whole step in both operands, no fetch needs a test.
    pads = _is_odd(left, 2, problem.columns) and _is_odd(right, 2, problem.rows)
    left = _prepared(planner, left, problem.columns, half, pads)
    right = _prepared(planner, right, problem.rows, half, pads)
    problem = problem._replace(depth=problem.depth + -problem.depth % _LINE * pads)
    tile, chunk = choose(problem, (gemm_half if half else gemm_plain).tiles(adapter), adapter)

    def core(source: Source, stores: Stores) -> Launch:
        if half:
            return gemm_half.kernel(source, stores, left, right, problem, tile, chunk, adapter)
        return gemm_plain.kernel(
            source, stores, left, right, problem, tile, chunk, adapter, bytewise
        )

    name = f"{planner.primitive} {'×'.join(map(repr, problem))}"
    partial_shape, loads = (ceil_div(problem.depth, chunk), *shape), [left.load, right.load]
    parts = planner.kernel(
        name, partial_shape, left.load.dtype, core, loads, 2 * math.prod(problem)
    )
    parts_last = values.permute(parts, [*range(1, len(shape) + 1), 0])
    return planner.cast(reduce_last(planner, "add", parts_last, 1, False), dtype)
