"""The checks, in named groups. Each is a function that raises when the backend is wrong."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from tynx import _devices, _dtypes
from tynx.backend import Backend, Buffer, Graph, Node, Spec

from ._cases import REQUIRED
from ._cases_optional import OPTIONAL
from ._compare import LAYOUTS, arrange, compare_all, download, upload
from ._data import ALL, Case, Source, Value, extremes, value
from ._graphs import GRAPHS, Builder
from ._reference import answer

Check: TypeAlias = tuple[str, Callable[[], None]]
Runner: TypeAlias = Callable[[Backend, Case, list[Buffer]], Sequence[Buffer]]

GROUPS = ("transfer", *REQUIRED, *OPTIONAL, "graphs")


def _listed(result: Any, primitive: str) -> Sequence[Buffer]:
    several = primitive in ("layer_norm_backward", "attention_backward", "recurrent", "adam_update")
    return list(result) if several else [result]


def _eagerly(backend: Backend, case: Case, buffers: list[Buffer]) -> Sequence[Buffer]:
    return _listed(backend.run(case.primitive, buffers, case.settings), case.primitive)


def _decomposed(backend: Backend, case: Case, buffers: list[Buffer]) -> Sequence[Buffer]:
    from tynx._engine.dispatch import buffer_of
    from tynx._engine.primitive import PRIMITIVES
    from tynx._engine.tensor import wrap

    importlib.import_module("tynx._primitives")
    device = _devices.wrap_backend("tested", backend)
    tensors = [
        wrap(buffer, operand.array.shape, _dtypes.as_dtype(operand.dtype), device)
        for buffer, operand in zip(buffers, case.operands, strict=True)
    ]
    decompose: Any = PRIMITIVES[case.primitive].decomposition
    results = _listed(decompose(*tensors, **case.settings), case.primitive)
    return [buffer_of(result) for result in results]


def _compiled(backend: Any, case: Case, buffers: list[Buffer]) -> Sequence[Buffer]:
    operands = case.operands
    if case.raises:
        # The shapes do not depend on the values, and these values are valid everywhere.
        stand_in = 0 if case.raises is IndexError else 1
        operands = tuple(Value(np.full_like(x.array, stand_in), x.dtype) for x in operands)
    specs = [x.spec for x in (*operands, *answer(case.primitive, operands, case.settings))]
    inputs, outputs = tuple(range(len(buffers))), tuple(range(len(buffers), len(specs)))
    node = Node(case.primitive, inputs, outputs, case.settings, "")
    return list(backend.compile(Graph(specs, inputs, [node], outputs, {}, ())).run(buffers, ()))


def _expect(error: type[Exception], backend: Backend, call: Callable[[], object]) -> None:
    try:
        call()
        backend.synchronize()
    except error:
        backend.synchronize()  # An error is reported once, and leaves the backend usable.
    else:
        raise AssertionError(f"expected {error.__name__}, and nothing was raised")


def _check_case(backend: Backend, case: Case, runner: Runner) -> None:
    arranged = [arrange(backend, operand, case.layout) for operand in case.operands]
    buffers, operands = [buffer for buffer, _ in arranged], [operand for _, operand in arranged]
    if case.raises:
        _expect(case.raises, backend, lambda: runner(backend, case, buffers))
        return
    expected = answer(case.primitive, operands, case.settings)
    compare_all(backend, case.primitive, runner(backend, case, buffers), expected)
    compare_all(backend, "copy", buffers, operands)


def _long_axes(operand: Value) -> int:
    return sum(size > 1 for size in operand.array.shape)


def _primitive_checks(backend: Backend, primitive: str, decompose: bool) -> Iterator[Check]:
    family = REQUIRED.get(primitive) or OPTIONAL[primitive]
    cases = [c for c in family(primitive, Source(primitive)) if c.dtypes <= set(backend.dtypes)]

    def whole(case: Case) -> bool:
        specs = [operand.spec for operand in case.operands]
        return primitive in REQUIRED or backend.accepts(primitive, specs, case.settings)

    def check(case: Case, runner: Runner, manner: str = "") -> Check:
        return f"{case}{manner}", functools.partial(_check_case, backend, case, runner)

    common = [case for case in cases if case.dtypes <= {"float32", "int64", "uint32", "bool"}]
    filled = [c for c in common if not c.raises and any(x.array.size > 4 for x in c.operands)]
    # The case with the most axes to confuse meets every layout, and each of the others meets one.
    filled.sort(key=lambda c: -sum(min(_long_axes(x), 3) for x in c.operands))
    views = [
        dataclasses.replace(case, layout=layout)
        for case, layout in zip(filled[:1] * 3 + filled, itertools.cycle(LAYOUTS))
    ]
    yield from (check(case, _eagerly) for case in (*cases, *views) if whole(case))
    if primitive in OPTIONAL and decompose:
        yield from (check(case, _decomposed, ", decomposed") for case in cases)
    if hasattr(backend, "compile"):
        # An error case with an empty operand has no valid twin to take its shapes from.
        fit = [c for c in common if not c.raises or all(x.array.size for x in c.operands)]
        yield from (check(c, _compiled, ", compiled") for c in (*fit, *views[:4]) if whole(c))


def _transfer_checks(backend: Backend) -> Iterator[Check]:
    def round_trip(operand: Value) -> None:
        compare_all(backend, "copy", [upload(backend, operand)], [operand])

    def contract() -> None:
        _devices.wrap_backend("tested", backend)
        if missing := {"bool", "int64", "uint32", "float32"} - set(backend.dtypes):
            raise AssertionError(f"the required dtypes {sorted(missing)} are missing")
        if backend.accepts("from_a_later_release", [Spec((2,), "float32")], {}):
            raise AssertionError("accepts() said yes to a primitive that it cannot know")

    def isolation() -> None:
        array = np.arange(6, dtype=np.float32)
        buffer = backend.from_numpy(array)
        array[0] = -1
        if (read := backend.to_numpy(buffer)).flags.writeable:
            read[1] = -1
        compare_all(backend, "copy", [buffer], [value(range(6), "float32")])

    yield "the members of the contract", contract
    yield "a buffer shares no writable memory", isolation
    draw = Source("transfer")
    for dtype in (dtype for dtype in ALL if dtype in backend.dtypes):
        for x in (extremes(dtype), *(draw(shape, dtype) for shape in ((), (2, 0), (3, 333)))):
            yield f"{dtype}{list(x.array.shape)} there and back", functools.partial(round_trip, x)


def _replay(backend: Backend, graph: Graph, inputs: Sequence[Buffer]) -> list[Buffer]:
    buffers = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    for node in graph.nodes:
        result = backend.run(node.primitive, [buffers[i] for i in node.inputs], node.settings)
        buffers.update(zip(node.outputs, _listed(result, node.primitive), strict=True))
    return [buffers[index] for index in graph.outputs]


def _check_graph(backend: Any, name: str) -> None:
    """Run one executable on two sets of inputs, the stable ones changing too."""
    builders = [Builder(f"{name} {run}") for run in range(2)]
    outputs = [GRAPHS[name](builder) for builder in builders][-1]
    graph = builders[0].finish(backend, outputs)
    given = [[builder.values[index] for index in graph.inputs] for builder in builders]
    wanted = [[builder.values[index] for index in outputs] for builder in builders]
    inputs = [[upload(backend, operand) for operand in operands] for operands in given]
    eager = _replay(backend, graph, inputs[0])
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
    b = Builder("failed run")
    x, indices = b.input(8), b.given(value([1, 2], "int64"))
    moved = b("add", x, b.constant(1))
    graph = b.finish(backend, [moved, b("gather", moved, indices, axis=0)])
    executable = backend.compile(graph)
    inputs = [upload(backend, b.values[x]), upload(backend, value([1, 8], "int64"))]
    results: list[Buffer] = []
    _expect(IndexError, backend, lambda: results.extend(executable.run(inputs, (0,))))
    compare_all(backend, "copy", inputs[:1], [b.values[x]])
    inputs[1] = upload(backend, b.values[indices])
    compare_all(backend, "graph", executable.run(inputs, ()), [b.values[i] for i in graph.outputs])


def _graph_checks(backend: Backend) -> Iterator[Check]:
    for name, build in GRAPHS.items():
        builder = Builder(name)
        build(builder)
        if builder.suits(backend):
            yield f"the graph {name!r}", functools.partial(_check_graph, backend, name)
    if hasattr(backend, "compile"):
        yield "a failed run overwrites nothing", functools.partial(_check_failed_run, backend)


def checks(backend: Backend, group: str, decompose: bool) -> Iterator[Check]:
    """The checks of one group that apply to a backend, given its dtypes and what it accepts."""
    if group not in GROUPS:
        raise ValueError(f"expected a primitive's name, 'transfer' or 'graphs', got {group!r}")
    if group == "transfer":
        return _transfer_checks(backend)
    if group == "graphs":
        return _graph_checks(backend)
    return _primitive_checks(backend, group, decompose)
