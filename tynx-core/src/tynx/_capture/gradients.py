"""A compiled forward as one tape node, with a compiled backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tynx._capture.builder import Builder
from tynx._capture.executables import Executables, run
from tynx._capture.program import Program, Value, now, schedule, used_values
from tynx._capture.trace import Trace
from tynx._devices import Device
from tynx._dim import Sizes, same, substitute
from tynx._engine.backward import propagate, reachable
from tynx._engine.dispatch import buffer_of
from tynx._engine.state import current
from tynx._engine.tape import JointNode, TapeNode
from tynx._engine.tensor import Tensor, wrap
from tynx._primitives import elementwise, sources
from tynx.backend import Buffer, Executable


def outside_sources(trace: Trace, node: TapeNode | None) -> list[TapeNode]:
    """The older nodes that a gradient from `node` would reach. None do if its tape is spent."""
    nodes = reachable([node], lambda other: not trace.made(other)) if node else []
    if any(other.saved is None for other in nodes if trace.made(other)):
        return []
    return [other for other in nodes if not trace.made(other)]


class Backward:
    """The program from the gradients of a call's results to those of the tensors it read."""

    def __init__(self, trace: Trace, results: Mapping[int, Tensor]) -> None:
        self._device = trace.device
        self.seeds = {i: trace.builder.input(x.shape, x.dtype) for i, x in results.items()}
        starts = [
            (x._node, wrap(self.seeds[i], x.shape, x.dtype, x.device))
            for i, x in results.items()
            if x._node is not None
        ]
        ends = {source for node, _ in starts for source in outside_sources(trace, node)}
        first = now()
        arrived = propagate(starts, ends, retain_graph=True, create_graph=False, boundary=True)
        self.parents = list(arrived)
        self.outputs: list[Value] = [buffer_of(gradient) for gradient in arrived.values()]
        self.saved: list[Value] = []
        self._repeated = {order for span in trace.repeated for order in span if order > first}

    def separate(self) -> None:
        """Choose `saved`: the forward graph gets what needs no seed and is not a recomputation."""
        seeded, ops = set(self.seeds.values()), []
        for op in schedule(self.outputs):
            if op.order in self._repeated or not seeded.isdisjoint(op.inputs):
                seeded.update(op.outputs)
                ops.append(op)
        reads = used_values(ops, self.outputs)
        self.saved = [value for value in reads if value not in seeded and value.array is None]

    def program(self, present: Sequence[int]) -> tuple[Program, list[int]]:
        """The program when only some results have a gradient, and the parents that then get one."""
        inputs = [*self.saved, *(self.seeds[index] for index in present)]
        builder, absent = Builder(), set(self.seeds.values()) - set(inputs)
        copies = {seed: seed for seed in inputs[len(self.saved) :]}

        def operand(value: Value) -> Value:
            if value not in absent:
                return copies.get(value, value)
            return builder.call(
                sources.full, self._device, shape=value.shape, value=0.0, dtype=value.dtype
            )

        for op in schedule(self.outputs, set(self.saved)):
            live = [value for value in op.inputs if value in copies]
            if not live and absent.isdisjoint(op.inputs):
                continue  # A recomputation, which runs as it is.
            if not live:
                absent.update(op.outputs)
            elif (
                op.primitive is elementwise.add
                and not absent.isdisjoint(op.inputs)
                and same(live[0].shape, op.outputs[0].shape)
            ):
                copies[op.outputs[0]] = copies[live[0]]
            else:
                results = [(value.shape, value.dtype) for value in op.outputs]
                operands = list(map(operand, op.inputs))
                made = builder.emit(op.primitive, operands, op.settings, results, self._device)
                copies.update(zip(op.outputs, made, strict=True))
        reached = [i for i, value in enumerate(self.outputs) if value not in absent]
        return Program(inputs, [operand(self.outputs[i]) for i in reached]), reached


class BackwardPlan:
    """A `Backward` laid out for any sizes, and for whichever results get a gradient."""

    def __init__(self, backward: Backward, device: Device, precision: str) -> None:
        self.backward, self.device, self._precision = backward, device, precision
        self._programs: dict[tuple[int, ...], tuple[Executables, list[int]]] = {}

    def at(
        self, present: tuple[int, ...], sizes: Mapping[str, int]
    ) -> tuple[Executable, list[int]]:
        if present not in self._programs:
            program, reached = self.backward.program(present)
            executables = Executables(program, self.device, (), self._precision)
            self._programs[present] = executables, reached
        executables, reached = self._programs[present]
        return executables.at(sizes), reached


class CompiledBackward:
    """A `Backward` at one set of sizes."""

    def __init__(self, plan: BackwardPlan, sizes: Mapping[str, int]) -> None:
        self._plan, self._backward = plan, plan.backward
        self._sizes, self._device = Sizes(sizes), plan.device
        self._symbols = sizes
        self._executables: dict[tuple[int, ...], tuple[Executable, list[int]]] = {}

    def __call__(self, saved: Sequence[Buffer], seeds: Mapping[int, Tensor]) -> list[Tensor | None]:
        present = tuple(sorted(seeds))
        if present not in self._executables:
            self._executables[present] = self._plan.at(present, self._symbols)
        executable, reached = self._executables[present]
        buffers = run(executable, [*saved, *(buffer_of(seeds[index]) for index in present)], ())
        gradients: list[Tensor | None] = [None] * len(self._backward.outputs)
        for index, buffer in zip(reached, buffers, strict=True):
            value = self._backward.outputs[index]
            shape = substitute(value.shape, self._sizes)
            gradients[index] = wrap(buffer, shape, value.dtype, self._device)
        return gradients


class CompiledNode(JointNode):
    """One call of a compiled function. What it saved belongs to it alone."""

    __slots__ = ("_compiled",)

    name = "a compiled function"

    def __init__(
        self, parents: Sequence[TapeNode | None], saved: list[Buffer], compiled: CompiledBackward
    ) -> None:
        super().__init__(parents, saved)
        self._compiled = compiled

    def backward(self, gradient: dict[int, Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
        if current.grad_enabled:
            raise RuntimeError(
                "backward: create_graph=True cannot pass through a compiled function; take the "
                "gradient inside that function, or call it uncompiled"
            )
        return self._compiled(self.saved_buffers(), gradient)
