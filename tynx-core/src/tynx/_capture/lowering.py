"""From a program to a backend's executable: sizes fixed, and refused primitives decomposed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tynx._capture.builder import constant_buffer, settings_key
from tynx._capture.evaluation import specialised
from tynx._capture.program import Program, Value
from tynx._capture.trace import Trace
from tynx._devices import Device, require_precision
from tynx._dim import Sizes, substitute
from tynx._dtypes import as_dtype
from tynx._engine.primitive import Primitive
from tynx._engine.state import current, using
from tynx._engine.tensor import wrap
from tynx.backend import Buffer, Executable, Graph, Interpreter, Node, Settings, Spec


def decomposed(
    primitive: Primitive, specs: Sequence[Spec], settings: Settings, device: Device
) -> Program:
    """An optional primitive's decomposition, as a program."""
    assert primitive.decomposition is not None
    trace = Trace(strict=True, device=device)
    inputs = [trace.builder.input(shape, as_dtype(dtype)) for shape, dtype in specs]
    with using(trace=trace, grad_enabled=False, autocast=None, label=""):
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
    executable: Executable = native(graph) if native else Interpreter(graph, device._backend)
    return executable


def run(executable: Executable, inputs: list[Buffer], donated: Sequence[int]) -> Sequence[Buffer]:
    """Run an executable, in sight of the profiler."""
    if current.observer is not None:
        current.observer(executable, inputs)
    return executable.run(inputs, donated)
