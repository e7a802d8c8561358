"""The cases for the primitives that take one step after another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ._cases import Family
from ._data import INF, NAN, Case, Source, case, value

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "gru_reset_first": 3, "lstm": 4}
GATES |= {"gru+relu": 3, "gru+hard": 3, "gru_reset_first+hard": 3, "lstm+relu": 4, "lstm+hard": 4}


def _recurrent(name: str, draw: Source) -> Iterator[Case]:
    for (cell, gates), (reverse, size) in itertools.product(
        GATES.items(), ((False, 5), (True, 19))
    ):
        rows, state, y = gates * size, (3, size), (4, 3, size)
        shapes = [(4, 3, 6), (rows, 6), (rows, size), (rows,), (rows,), state, state]
        if name == "recurrent_backward":
            shapes = [y, state, state, (4, 3, rows), y, y, (rows, size)]
        operands = [draw(shape, "float32", 0.4) for shape in shapes]
        yield case(name, *operands, cell=cell, reverse=reverse)
        yield case(name, *operands, value([2, 4, 0], "int64"), cell=cell, reverse=reverse)


def _top_k(name: str, draw: Source) -> Iterator[Case]:
    plans = (((7,), 7, 0), ((3, 1031), 5, 1), ((300, 2, 3), 1, 0), ((2, 500), 120, 1))
    for (shape, k, axis), descending in itertools.product(plans, (False, True)):
        for x in (draw.ties(shape), draw.spiked(shape, "float32", NAN, INF, -INF, 0.0, -0.0)):
            yield case(name, x, k=k, axis=axis, descending=descending)


def _suppress_boxes(name: str, draw: Source) -> Iterator[Case]:
    for count, limit, floor in ((1, 3, -INF), (70, 4, 0.0), (70, 40, -INF), (45, 9, 5.0)):
        # On a grid, so that some have no area; no overlap there is near the threshold.
        boxes = value(draw.random.integers(0, 7, (2, count, 4)), "float32")
        yield case(name, boxes, draw.ties((2, 3, count)), limit=limit, overlap=0.2345, floor=floor)


def _forest(name: str, draw: Source) -> Iterator[Case]:
    for rows, trees, width, targets in (
        (1, 11, 1, 1),
        (37, 3, 1, 3),
        (16, 2, 4, 4),
        (140, 3, 1, 2),
        (130, 2, 2, 3),
    ):
        # Each tree has three branches, numbered as a heap, and four leaves.
        at = np.arange(7 * trees)
        is_leaf = at % 7 >= 3
        children = np.where(is_leaf, at, at + at % 7 + 1)
        nodes = np.stack([draw.random.integers(0, 10, len(at)), children, at], 1)
        thresholds = np.where(is_leaf, NAN, draw.random.integers(-1, 2, len(at)))
        roots = np.stack([at[::7], draw.random.integers(0, targets - width + 1, trees)], 1)
        x = draw.spiked((rows, 5), "float32", NAN, 0.0, 1.0, -INF)
        tables = value(nodes, "int32"), value(thresholds, "float32"), value(roots, "int32")
        yield case(name, x, *tables, draw((len(at), width)), depth=2, targets=targets)


def _from_front(name: str, draw: Source) -> Iterator[Case]:
    for indices in (draw.indices((3, 40), 7), value(np.arange(-9, 9), "int64"), value(-1, "int64")):
        yield case(name, indices, size=7)


def _cumprod(name: str, draw: Source) -> Iterator[Case]:
    for shape, axis in (((9,), 0), ((6, 37), 1), ((3, 5, 19), 1), ((2, 0), 1)):
        yield case(name, draw.between(-1.5, 1.5, shape), axis=axis)
    yield case(name, draw.spiked((5, 7), "float32", NAN, 0.0), axis=1)
    yield case(name, draw.ties((3, 6), "int32"), axis=1)


def _elimination(name: str, draw: Source) -> Iterator[Case]:
    for batch, size in (((), 1), ((5,), 3), ((2, 3), 4), ((2,), 9), ((), 19), ((0,), 2)):
        # Well conditioned, with the largest elements off the diagonal, so that rows must swap.
        x = draw((*batch, size, size), "float32", 0.3 / size).array + np.eye(size)
        yield case(name, value(x[..., draw.random.permutation(size), :], "float32"))
    if name == "determinant":
        yield case(name, value([[0, 1, 2], [0, 3, 4], [0, 5, 7]], "float32"))


SEQUENTIAL: dict[str, Family] = {
    **dict.fromkeys(("recurrent_forward", "recurrent_backward"), _recurrent),
    "top_k": _top_k,
    "suppress_boxes": _suppress_boxes,
    "forest": _forest,
    "cumprod": _cumprod,
    **dict.fromkeys(("inverse", "determinant"), _elimination),
    "from_front": _from_front,
}
