"""The checks of arrays that grow, and of graphs whose sizes are bound when they run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tynx.backend import Backend, Graph, Size, Spec

from ._compare import Check, compare_all, upload
from ._data import Source, Value
from ._graphs import Draft


def _check_appends(backend: Backend) -> None:
    """A backend may append in place, but only where no earlier result can tell."""
    draw = Source("appends")
    made = [(upload(backend, start := draw((2, 1, 4))), start)]
    for turn in range(22):
        buffer, old = made[min(turn, 20)]  # The last two grow from the same one.
        new = draw((2, 1, 4))
        joined = Value(np.concatenate([old.array, new.array], 1), "float32")
        made.append((backend.run("concat", [buffer, upload(backend, new)], {"axis": 1}), joined))
    compare_all(backend, "copy", [buffer for buffer, _ in made], [want for _, want in made])


def _size(number: int, position: int) -> Size:
    size = Size(number)
    size.position = position
    return size


def _sized(backend: Backend, rows: int) -> tuple[Graph, list[Value], list[Value]]:
    """A graph with the sizes (rows, 5 × rows), its inputs and its results."""
    b, n, flat = Draft(f"sizes {rows}"), _size(rows, 0), _size(5 * rows, 1)
    x, residual, weight = b.input(rows, 4), b.input(rows, 5), b.weight(4, 5)
    product = b("matmul", x, b("neg", weight))
    y = b("tanh", added := b("add", product, residual))
    line, count = b("reshape", y, shape=(flat,)), b("full", shape=(), value=n, dtype="float32")
    total = b("mul", b("sum", y, axes=(0,), keepdims=False), count)
    graph = b.finish(backend, [line, count, b("exp", b("tanh", total))])
    specs = list(graph.values)
    for index in (x, residual, product, added, y):
        specs[index] = Spec((n, specs[index].shape[1]), "float32")
    specs[line] = Spec((flat,), "float32")
    given, wanted = ([b.values[i] for i in indices] for indices in (graph.inputs, graph.outputs))
    return graph._replace(values=specs, sizes=(rows, 5 * rows)), given, wanted


def _check_resized(backend: Any, first: int) -> None:
    executable = backend.compile(_sized(backend, first)[0])
    for rows in (1, 0, 40, 2, 7, first):
        _, given, wanted = _sized(backend, rows)
        resized = executable if rows == first else executable.resized((rows, 5 * rows))
        if resized is not None:
            results = resized.run([upload(backend, operand) for operand in given], ())
            compare_all(backend, "graph", results, wanted)
    if executable.resized((4, 7)) is not None:
        raise AssertionError("it took sizes at which a reshape does not fit")
    if (resized := executable.resized((9, 45))) is not None:
        try:
            resized.run([upload(backend, operand) for operand in given], ())
        except ValueError:
            return
        raise AssertionError(f"resized to 9 rows, it ran on {first}")


def size_checks(backend: Backend) -> Iterator[Check]:
    yield "appending changes no earlier result", functools.partial(_check_appends, backend)
    for first in (3, 1) if getattr(backend, "binds_sizes", False) else ():
        yield f"resized from {first} rows", functools.partial(_check_resized, backend, first)
