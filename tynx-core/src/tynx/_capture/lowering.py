"""From a program to a backend's executable: sizes fixed, and refused primitives decomposed."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tynx._capture.builder import constant_buffer, settings_key
from tynx._capture.evaluation import name_the_source, specialised
from tynx._capture.program import Program, Value
from tynx._capture.trace import Trace
from tynx._devices import Device, require_precision
from tynx._dim import Sizes, substitute
from tynx._dtypes import as_dtype
from tynx._engine.primitive import PRIMITIVES, Primitive
from tynx._engine.state import current, using
from tynx._engine.tensor import wrap
from tynx.backend import Buffer, Executable, Graph, Node, Settings, Spec, StepTiming


def decomposed(
    primitive: Primitive, specs: Sequence[Spec], settings: Settings, device: Device
) -> Program:
    """An optional primitive's decomposition, as a program."""
    assert primitive.decomposition is not None
    trace = Trace(strict=True, device=device)
    inputs = [trace.builder.input(shape, as_dtype(dtype)) for shape, dtype in specs]
    with using(trace=trace, grad_enabled=False, label=""):
        operands = [wrap(value, value.shape, value.dtype, device) for value in inputs]
        results = primitive.decomposition(*operands, **settings)
    return Program(
        inputs, [x._cell.buffer for x in (results if primitive.results > 1 else [results])]
    )


class _GraphWriter:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.values: list[Spec] = []
        self.nodes: list[Node] = []
        self.constants: dict[int, Buffer] = {}
        self._constant_ids: dict[Value, int] = {}
        self._specs: dict[tuple[int, str], Spec] = {}
        self._decompositions: dict[Any, Program] = {}

    def declare(self, value: Value, sizes: Mapping[str, int]) -> int:
        # Most results share their shape's tuple with an operand. The program keeps it alive.
        key = id(value.shape), value.dtype
        if key not in self._specs:
            self._specs[key] = Spec(substitute(value.shape, sizes), value.dtype)
        self.values.append(self._specs[key])
        return len(self.values) - 1

    def _constant(self, value: Value) -> int:
        if value not in self._constant_ids:
            self._constant_ids[value] = index = self.declare(value, {})
            self.constants[index] = constant_buffer(value, self.device)
        return self._constant_ids[value]

    def write(
        self, program: Program, inputs: Sequence[int], sizes: Mapping[str, int], label: str = ""
    ) -> list[int]:
        ids = dict(zip(program.inputs, inputs, strict=True))
        for op in program.ops:
            primitive, settings = op.primitive, specialised(op.settings, sizes)
            operands = tuple([ids[v] if v in ids else self._constant(v) for v in op.inputs])
            parts = primitive.decomposition and self._parts(primitive, operands, settings)
            if parts:
                results: Sequence[int] = self.write(parts, operands, {}, op.label or label)
            else:
                results = tuple([self.declare(value, sizes) for value in op.outputs])
                self.nodes.append(
                    Node(primitive.name, operands, results, settings, op.label or label)
                )
            ids.update(zip(op.outputs, results, strict=True))
        return [ids[value] if value in ids else self._constant(value) for value in program.outputs]

    def _parts(
        self, primitive: Primitive, operands: Sequence[int], settings: Settings
    ) -> Program | None:
        specs = [self.values[index] for index in operands]
        if self.device._backend.accepts(primitive.name, specs, settings):
            return None
        key = (primitive, tuple(specs), settings_key(settings))
        if key not in self._decompositions:
            self._decompositions[key] = decomposed(primitive, specs, settings, self.device)
        return self._decompositions[key]


def lower(
    program: Program, sizes: Mapping[str, int], device: Device, stable: Collection[Value] = ()
) -> Graph:
    """A program as the plain data that a backend takes."""
    writer, sizes = _GraphWriter(device), Sizes(sizes)
    inputs = [writer.declare(value, sizes) for value in program.inputs]
    outputs = writer.write(program, inputs, sizes)
    kept = [index for index, value in zip(inputs, program.inputs, strict=True) if value in stable]
    return Graph(writer.values, inputs, writer.nodes, outputs, writer.constants, frozenset(kept))


class _Interpreter:
    """The executable of a backend that has no `compile`."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph, self._run, self._synchronize = graph, device._run, device._backend.synchronize
        last_use = {index: step for step, node in enumerate(graph.nodes) for index in node.inputs}
        self._dead: list[list[int]] = [[] for _ in graph.nodes]
        for index in last_use.keys() - set(graph.outputs):
            self._dead[last_use[index]].append(index)

    def run(self, inputs: Sequence[Buffer], donated: Sequence[int], /) -> list[Buffer]:
        return self._interpret(inputs, None)

    def profile(self, inputs: Sequence[Buffer]) -> list[StepTiming]:
        times = [time.perf_counter()]

        def after_step() -> None:
            self._synchronize()
            times.append(time.perf_counter())

        self._interpret(inputs, after_step)
        spans = zip(self._graph.nodes, times, times[1:], strict=False)
        return [
            StepTiming(node.primitive, node.label, end - start, 0) for node, start, end in spans
        ]

    def _interpret(
        self, inputs: Sequence[Buffer], after_step: Callable[[], None] | None
    ) -> list[Buffer]:
        graph = self._graph
        live = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        for node, dead in zip(graph.nodes, self._dead, strict=True):
            try:
                result = self._run(node.primitive, [live[i] for i in node.inputs], node.settings)
            except Exception as error:
                name_the_source(error, node.label)
                raise
            several = PRIMITIVES[node.primitive].results > 1
            live.update(zip(node.outputs, result if several else (result,), strict=True))
            for index in dead:
                del live[index]
            if after_step is not None:
                after_step()
        return [live[index] for index in graph.outputs]


def compile_program(
    program: Program,
    sizes: Mapping[str, int],
    device: Device,
    stable: Collection[Value] = (),
    precision: str = "float32",
) -> Executable:
    """Compile a program for one set of sizes."""
    require_precision(device, precision)
    graph = lower(program, sizes, device, stable)._replace(precision=precision)
    native = getattr(device._backend, "compile", None)
    executable: Executable = native(graph) if native else _Interpreter(graph, device)
    return executable


def run(executable: Executable, inputs: list[Buffer], donated: Sequence[int]) -> Sequence[Buffer]:
    """Run an executable, in sight of the profiler."""
    if current.observer is not None:
        current.observer(executable, inputs)
    return executable.run(inputs, donated)
