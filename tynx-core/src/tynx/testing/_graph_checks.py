"""The checks of whole graphs: `compile`, and its executables' `run`, `bind` and `profile`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tynx._interpreter import Interpreter
from tynx.backend import Backend, Buffer, StepTiming

from ._compare import Check, compare, compare_all, download, expect_error, upload
from ._data import Value, value
from ._graphs import GRAPHS, Draft

_PRECISIONS = {"float32", "float16"}
_HALF_TOLERANCE = 5e-3
"""Relative to the largest element, for graphs whose products round their operands to float16."""


def _check_graph(backend: Any, name: str) -> None:
    """Run one executable on two sets of inputs, the stable ones changing too."""
    drafts = [Draft(f"{name} {run}") for run in range(2)]
    outputs = [GRAPHS[name](draft) for draft in drafts][-1]
    graph = drafts[0].finish(backend, outputs)
    given = [[draft.values[index] for index in graph.inputs] for draft in drafts]
    wanted = [[draft.values[index] for index in outputs] for draft in drafts]
    inputs = [[upload(backend, operand) for operand in operands] for operands in given]
    eager = Interpreter(graph, backend).run(inputs[0], ())
    compare_all(backend, "graph", eager, wanted[0])
    if not hasattr(backend, "compile"):
        return
    executable = backend.compile(graph)

    # Results must outlive later runs, and threads must not meet each other's intermediates.
    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(lambda run: executable.run(inputs[run % 2], ()), range(6)))
    for run, results in enumerate(runs):
        compare_all(backend, "graph", results, wanted[run % 2])
    read = [download(backend, b, want.dtype) for b, want in zip(eager, wanted[0], strict=True)]
    compare_all(backend, "graph", runs[0], read)
    compare_all(backend, "copy", inputs[0], given[0])

    everything = range(len(graph.inputs))
    for run in (0, 1):
        fresh = [upload(backend, operand) for operand in given[run]]
        compare_all(backend, "graph", executable.run(fresh, everything), wanted[run])
    # A donated buffer whose memory a view shares must be left alone.
    shapes = [{"shape": operand.array.shape} for operand in given[0]]
    views = [backend.run("reshape", [b], s) for b, s in zip(inputs[0], shapes, strict=True)]
    compare_all(backend, "graph", executable.run(views, everything), wanted[0])
    compare_all(backend, "copy", inputs[0], given[0])


def _check_failed_run(backend: Any) -> None:
    b = Draft("failed run")
    x, indices = b.input(8), b.given(value([1, 2], "int64"))
    moved = b("add", x, b.constant(1))
    graph = b.finish(backend, [moved, b("gather", moved, indices, axis=0)])
    executable = backend.compile(graph)
    inputs = [upload(backend, b.values[x]), upload(backend, value([1, 8], "int64"))]
    results: list[Buffer] = []
    expect_error(IndexError, backend, lambda: results.extend(executable.run(inputs, (0,))))
    compare_all(backend, "copy", inputs[:1], [b.values[x]])
    inputs[1] = upload(backend, b.values[indices])
    compare_all(backend, "graph", executable.run(inputs, ()), [b.values[i] for i in graph.outputs])


def _two_layers(b: Draft) -> list[int]:
    """The weights come last, where `bind` takes them. One result is an input, and one is a view."""
    x = b.input(5, 12)
    y = b("matmul", b("tanh", b("matmul", x, b.weight(12, 8))), b.weight(8, 4))
    return [y, x, b("permute", y, axes=(1, 0))]


def _compiled_layers(backend: Any, seed: str) -> tuple[Any, list[Value], list[Value]]:
    """An executable, its inputs and its results."""
    b = Draft(seed)
    graph = b.finish(backend, _two_layers(b))
    graph = graph._replace(nodes=[node._replace(label="layers") for node in graph.nodes])
    given, wanted = ([b.values[i] for i in indices] for indices in (graph.inputs, graph.outputs))
    return backend.compile(graph), given, wanted


def _check_bind(backend: Any) -> None:
    executable, *first = _compiled_layers(backend, "first")
    drawn = [first, _compiled_layers(backend, "second")[1:]]
    # Binding again must leave the earlier binding alone.
    bound = [executable.bind([upload(backend, x) for x in given[1:]]) for given, _ in drawn]
    for each, (given, wanted) in [*zip(bound, drawn, strict=True)] * 2:
        x = given[0].array.copy()
        results, again = each.run([x]), each.run([x])
        for array in again:
            array[...] = 0  # The results are the caller's own.
        compare("copy", Value(x, "float32"), given[0])
        for array, want in zip(results, wanted, strict=True):
            compare("graph", Value(array, "float32"), want)
    for wrong in ([], [x, x], [x[1:]], [x.astype(np.int32)]):
        if hasattr(bound[1], "attempt") and bound[1].attempt(wrong) is not None:
            raise AssertionError("attempt gave a result for arrays that do not fit")
        try:
            bound[1].run(wrong)
        except (TypeError, ValueError):
            continue
        got = [f"{array.dtype}{list(array.shape)}" for array in wrong]
        raise AssertionError(f"a graph of one float32{list(x.shape)} took {got}")
    try:
        strided = bound[1].run([np.asfortranarray(x)])
    except (TypeError, ValueError, BufferError):
        return  # Refusing a layout is as good as reading it right.
    compare("graph", Value(strided[0], "float32"), wanted[0])


def _check_profile(backend: Any) -> None:
    executable, given, wanted = _compiled_layers(backend, "profile")
    inputs = [upload(backend, operand) for operand in given]
    first, second = ([StepTiming(*step) for step in executable.profile(inputs)] for _ in range(2))
    if not first or [step.name for step in first] != [step.name for step in second]:
        raise AssertionError(f"expected the same steps in each run, got {first} and {second}")
    for step in first:
        named = isinstance(step.name, str) and isinstance(step.label, str)
        if not (named and 0 <= step.seconds < 60 and 0 <= step.flops < math.inf):
            raise AssertionError(f"expected a name, a label, seconds and operations, got {step}")
    if not any("layers" in step.label for step in first):
        raise AssertionError(f"no step has its nodes' label: {first}")
    compare_all(backend, "copy", inputs, given)
    compare_all(backend, "graph", executable.run(inputs, ()), wanted)


def _check_precisions(backend: Any) -> None:
    offered = set(backend.precisions)
    if "float32" not in offered or offered - _PRECISIONS:
        raise AssertionError(f"expected float32, and perhaps float16, got {sorted(offered)}")
    if len(offered) > 1 and not hasattr(backend, "compile"):
        raise AssertionError("only `compile` is told of a precision, and there is none")


def _check_half(backend: Any, name: str) -> None:
    """Products may round their operands. A graph without any must be as exact as ever."""
    b = Draft(name)
    graph = b.finish(backend, GRAPHS[name](b))._replace(precision="float16")
    results = backend.compile(graph).run([upload(backend, b.values[i]) for i in graph.inputs], ())
    wanted = [b.values[index] for index in graph.outputs]
    if not any(node.primitive.startswith(("matmul", "conv", "attention")) for node in graph.nodes):
        compare_all(backend, "graph", results, wanted)
        return
    for buffer, want in zip(results, wanted, strict=True):
        got = download(backend, buffer, want.dtype).array
        if (got.shape, got.dtype) != (want.array.shape, want.array.dtype):
            raise AssertionError(f"expected {want.spec}, got {got.dtype}{list(got.shape)}")
        error = np.abs(got - want.array).max() / np.abs(want.array).max()
        if not error <= _HALF_TOLERANCE:
            raise AssertionError(f"off by {error:.1e} of the largest element")


def _check_half_sums(backend: Any) -> None:
    """These operands are exact in float16, and their sums are not."""
    b = Draft("sums")
    x, y = (b.given(b.draw.between(500, 1000, s, "float16")) for s in ((32, 256), (256, 32)))
    product = b("matmul", *(b("cast", operand, dtype="float32") for operand in (x, y)))
    graph = b.finish(backend, [product])._replace(precision="float16")
    results = backend.compile(graph).run([upload(backend, b.values[i]) for i in (x, y)], ())
    compare_all(backend, "graph", results, [b.values[product]])


def graph_checks(backend: Backend) -> Iterator[Check]:
    compiles = hasattr(backend, "compile")
    half = compiles and "float16" in getattr(backend, "precisions", ())
    for name, build in GRAPHS.items():
        draft = Draft(name)
        build(draft)
        if draft.suits(backend):
            yield f"the graph {name!r}", functools.partial(_check_graph, backend, name)
            # Rounding may take a value across the step in the gradient of relu.
            if half and all(node.primitive != "relu_backward" for node in draft.nodes):
                yield f"{name!r} in float16", functools.partial(_check_half, backend, name)
    if hasattr(backend, "precisions"):
        yield "the precisions on offer", functools.partial(_check_precisions, backend)
    if half and "float16" in backend.dtypes:
        yield "float16 products sum in float32", functools.partial(_check_half_sums, backend)
    if compiles:
        yield "a failed run overwrites nothing", functools.partial(_check_failed_run, backend)
        for method, check in (("bind", _check_bind), ("profile", _check_profile)):
            if _executables_have(backend, method):
                yield method, functools.partial(check, backend)


def _executables_have(backend: Backend, method: str) -> bool:
    try:
        return hasattr(_compiled_layers(backend, method)[0], method)
    except Exception:
        return True  # The check itself then meets the error, and reports it.
