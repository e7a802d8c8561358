"""From a program to a backend's graph: sizes given values, and refused primitives decomposed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tynx._capture.builder import constant_buffer, settings_key
from tynx._capture.evaluation import specialised
from tynx._capture.program import Op, Program, Value
from tynx._capture.trace import Trace
from tynx._devices import Device
from tynx._dim import Sizes, SizeScope, evaluate, is_dynamic, structure, substitute
from tynx._dtypes import as_dtype
from tynx._engine.primitive import Primitive
from tynx._engine.state import using
from tynx._engine.tensor import wrap
from tynx.backend import Backend, Buffer, Graph, Node, Settings, Size, Spec


def decomposed(
    primitive: Primitive,
    specs: Sequence[Spec],
    settings: Settings,
    device: Device,
    scope: SizeScope | None = None,
) -> Program:
    """An optional primitive's decomposition, as a program."""
    assert primitive.decomposition is not None
    trace = Trace(strict=True, device=device)
    trace.scope = scope or trace.scope
    inputs = [trace.builder.input(shape, as_dtype(dtype)) for shape, dtype in specs]
    with using(trace=trace, grad_enabled=False, autocast=None, label=""):
        operands = [wrap(value, value.shape, value.dtype, device) for value in inputs]
        results = primitive.decomposition(*operands, **settings)
    return Program(
        inputs, [x._cell.buffer for x in (results if primitive.results > 1 else [results])]
    )


class _BoundSizes(Sizes):
    """Gives each distinct expression a position among a graph's sizes."""

    def __missing__(self, expression: str) -> int:
        size = Size(evaluate(expression, self._symbols))
        size.position, self[expression] = len(self), size
        return size


class _Call(NamedTuple):
    """A primitive as a backend is asked about it. Its sizes may be dynamic."""

    name: str
    specs: Sequence[Spec]
    settings: Settings

    def at(self, sizes: Mapping[str, int]) -> _Call:
        specs = [Spec(substitute(shape, sizes), dtype) for shape, dtype in self.specs]
        return _Call(self.name, specs, specialised(self.settings, sizes))


class Lowered(NamedTuple):
    """How a graph's sizes follow from the symbols, and what its lowering assumed of them."""

    backend: Backend
    formula: str
    scope: SizeScope
    declined: Sequence[_Call]

    def sizes_at(self, symbols: Mapping[str, int]) -> Sequence[int] | None:
        """`Graph.sizes`, or None if the program would be lowered otherwise there."""
        if not self.scope.admits(symbols):
            return None
        if self.declined:
            sizes = Sizes(symbols)
            if any(self.backend.accepts(*call.at(sizes)) for call in self.declined):
                return None
        bound: Sequence[int] = evaluate(self.formula, symbols)
        return bound


class _GraphWriter:
    def __init__(self, device: Device, symbols: Mapping[str, int], binds: bool) -> None:
        self.device = device
        self.values: list[Spec] = []
        self.nodes: list[Node] = []
        self.constants: dict[int, Buffer] = {}
        self.sizes = _BoundSizes(symbols) if binds else Sizes(symbols)
        # Decompositions are traced in symbols of their own, whose hints are the present sizes.
        self.scope = SizeScope()
        self._dims = Sizes({k: self.scope.symbol(n) if binds else n for k, n in symbols.items()})
        self.declined: list[_Call] = []
        self._constant_ids: dict[Value, int] = {}
        # Equal specs, and equal settings, are one object: a backend may then read each once.
        self._specs: dict[Any, Spec] = {}
        self._settings: dict[Any, Settings] = {}
        self._decompositions: dict[Any, Program | None] = {}

    def declare(self, value: Value) -> int:
        # Most results share their shape's tuple with an operand. The program keeps it alive.
        spec = self._specs.get((id(value.shape), value.dtype))
        if spec is None:
            key = structure(value.shape), value.dtype
            if key not in self._specs:
                self._specs[key] = Spec(substitute(value.shape, self.sizes), value.dtype)
            spec = self._specs[id(value.shape), value.dtype] = self._specs[key]
        self.values.append(spec)
        return len(self.values) - 1

    def _constant(self, value: Value) -> int:
        if value not in self._constant_ids:
            self._constant_ids[value] = index = self.declare(value)
            self.constants[index] = constant_buffer(value, self.device)
        return self._constant_ids[value]

    def write(self, program: Program, inputs: Sequence[int], label: str = "") -> list[int]:
        ids = dict(zip(program.inputs, inputs, strict=True))
        for op in program.ops:
            primitive, key = op.primitive, settings_key(op.settings) if op.settings else ()
            settings = self._settings.get((primitive, key))
            if settings is None:
                settings = self._settings[primitive, key] = specialised(op.settings, self.sizes)
            operands = tuple([ids[v] if v in ids else self._constant(v) for v in op.inputs])
            parts = primitive.decomposition and self._parts(op, operands, settings)
            if parts:
                results: Sequence[int] = self.write(parts, operands, op.label or label)
            else:
                results = tuple([self.declare(value) for value in op.outputs])
                self.nodes.append(
                    Node(primitive.name, operands, results, settings, op.label or label)
                )
            ids.update(zip(op.outputs, results, strict=True))
        return [ids[value] if value in ids else self._constant(value) for value in program.outputs]

    def _parts(self, op: Op, operands: Sequence[int], settings: Settings) -> Program | None:
        specs = [self.values[index] for index in operands]
        key = (op.primitive, id(settings), *map(id, specs))
        if key not in self._decompositions:
            is_accepted = self.device._backend.accepts(op.primitive.name, specs, settings)
            self._decompositions[key] = None if is_accepted else self._decomposed(op)
        return self._decompositions[key]

    def _decomposed(self, op: Op) -> Program:
        specs = [Spec(value.shape, value.dtype) for value in op.inputs]
        call = _Call(op.primitive.name, specs, op.settings).at(self._dims)
        if is_dynamic([*(spec.shape for spec in call.specs), *call.settings.values()]):
            self.declined.append(call)
        return decomposed(op.primitive, call.specs, call.settings, self.device, self.scope)


def lower(
    program: Program, symbols: Mapping[str, int], device: Device, stable: Collection[Value] = ()
) -> tuple[Graph, Lowered | None]:
    """A program as the plain data that a backend takes, and any way to resize it."""
    backend = device._backend
    binds = bool(symbols) and getattr(backend, "binds_sizes", False)
    writer = _GraphWriter(device, symbols, binds)
    inputs = [writer.declare(value) for value in program.inputs]
    outputs = writer.write(program, inputs)
    kept = [index for index, value in zip(inputs, program.inputs, strict=True) if value in stable]
    graph = Graph(writer.values, inputs, writer.nodes, outputs, writer.constants, frozenset(kept))
    if not binds:
        return graph, None
    formula = f"({''.join(f'{expression},' for expression in writer.sizes)})"
    lowered = Lowered(backend, formula, writer.scope, writer.declined)
    return graph._replace(sizes=tuple(map(int, writer.sizes.values()))), lowered
