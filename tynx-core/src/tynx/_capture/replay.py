"""Replaying a capture: take a snapshot, compute, then commit."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tynx._capture import trees
from tynx._capture.capture import Capture, locate
from tynx._capture.derived import Derived
from tynx._capture.evaluation import evaluate
from tynx._capture.gradients import CompiledBackward, CompiledNode
from tynx._capture.lowering import compile_program, run
from tynx._capture.program import Program, Value, used_values
from tynx._capture.quantized import with_integers
from tynx._dim import substitute
from tynx._engine.aliasing import assign, copy_of
from tynx._engine.dispatch import buffer_of
from tynx._engine.state import committing, current, no_grad, state_lock
from tynx._engine.tensor import Tensor, wrap
from tynx.backend import Buffer


def _references(buffers: list[Buffer]) -> list[int]:
    return list(map(sys.getrefcount, buffers))


# Measured, because it differs between Python versions. The two more are the cell's and the table's.
_UNSHARED = _references([object()])[0] + 2


class Plan:
    """A capture laid out for replay at any sizes.

    Each buffer of a replay has a place in one table: `main`'s inputs, `main`'s outputs, and then
    `update`'s outputs. `update` holds the optimizer's last operations, which cannot fail and so
    may overwrite their operands.
    """

    def __init__(self, capture: Capture) -> None:
        capture = with_integers(capture) if capture.is_simplified else capture
        self.capture, program = capture, capture.program
        self.derived = Derived(program.ops, program.outputs, capture.fixed, capture.device)
        ops = Program([*program.inputs, *self.derived.values], program.outputs).ops
        read, wanted = used_values(ops, ()), used_values(ops, program.outputs)
        last = [op for op in ops if op.primitive.updates and read.keys().isdisjoint(op.outputs)]
        updated = [value for op in last for value in op.outputs]
        update_reads = used_values(last, ())

        slots = [shadow for shadow in capture.slots if shadow.value in wanted]
        self.cells = [shadow.root for shadow in slots if shadow.grad_of is None]
        self.grads = [capture.grad_locators[s] for s in slots if s.grad_of is not None]
        arguments = program.inputs[: -len(capture.slots) - len(capture.host_inputs) or None]
        inputs = [*arguments, *(s.value for s in slots), *capture.host_inputs, *self.derived.values]
        elsewhere = {*inputs, *updated}
        outputs = [
            v for v in dict.fromkeys([*program.outputs, *update_reads]) if v not in elsewhere
        ]
        self.main = Program(inputs, outputs)
        self.update = Program(list(update_reads), updated) if last else None
        self.stable = {*capture.fixed, *self.derived.values}
        self.place = {value: index for index, value in enumerate([*inputs, *outputs, *updated])}
        self.update_places = [self.place[value] for value in update_reads]

        plain = {s.value: s.root for s, _ in capture.writes if s.argument is None and not s.grad_of}
        replaced = {op.inputs[index] for op in last for index in op.primitive.updates}
        replaced -= set(program.outputs)
        self.donations = [
            (index, plain[value])
            for index, (value, count) in enumerate(update_reads.items())
            if count == 1 and value in replaced and value in plain
        ]
        self.cell_writes = [(s.root, self.place[v]) for s, v in capture.writes if s.value in plain]
        self.other_writes = [(s, self.place[v]) for s, v in capture.writes if s.value not in plain]


class Replay:
    """A plan compiled for one set of sizes."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int], precision: str = "float32") -> None:
        self.plan, self.capture, self._sizes = plan, plan.capture, sizes
        capture, device = plan.capture, plan.capture.device
        self._main = compile_program(plan.main, sizes, device, plan.stable, precision)
        self._update = plan.update and compile_program(plan.update, sizes, device)
        self._backward = capture.backward and CompiledBackward(
            capture.backward, sizes, device, precision
        )

        def described(value: Any) -> Any:
            if not isinstance(value, Value):
                return value
            return plan.place[value], substitute(value.shape, sizes), value.dtype

        self._results = list(map(described, capture.results))
        self._grad_writes = [(where, described(value)) for where, value in capture.grad_writes]

    def _snapshot(self, table: list[Buffer], arguments: Sequence[Tensor], first: bool) -> None:
        plan, derived = self.plan, self.plan.derived
        known, results = derived.cached
        sources = None
        with state_lock:
            table += [cell.buffer for cell in plan.cells]
            if plan.grads:
                table += [buffer_of(locate(where, arguments).grad) for where in plan.grads]
            if derived.values and (versions := [cell.version for cell in derived.cells]) != known:
                sources = [cell.buffer for cell in derived.cells]
        for source in self.capture.host_inputs.values():
            # The traced call has had its host effects, which must not reach its own step.
            table.append(source.traced if first else source.buffer())
        table += results if sources is None else derived.update(versions, sources)

    def bound(self) -> Callable[[Sequence[Any]], list[Any]] | None:
        """The backend's own function from arrays to arrays, on the slots as they are now.

        None unless it has one, and the results are just the graph's outputs. The capture must have
        no effects.
        """
        bind, first = getattr(self._main, "bind", None), len(self.plan.main.inputs)
        places = [result[0] for result in self._results]
        if bind is None or places != list(range(first, first + len(self.plan.main.outputs))):
            return None
        slots: list[Buffer] = []
        self._snapshot(slots, (), False)
        function: Callable[[Sequence[Any]], list[Any]] = bind(slots).run
        return function

    def run_buffers(self, table: list[Buffer]) -> list[Buffer]:
        """From the arguments' buffers to the results', for a capture that has no effects."""
        self._snapshot(table, (), False)
        table += run(self._main, table, ())
        return [table[result[0]] for result in self._results]

    def __call__(self, arguments: Sequence[Tensor], first: bool = False) -> Any:
        capture, device = self.capture, self.capture.device
        table = [argument._cell.buffer for argument in arguments]
        self._snapshot(table, arguments, first)
        table += run(self._main, table, ())
        parents = [locate(where, arguments) for where in capture.parents]
        if capture.has_effects or self._update:
            with committing():
                self._commit(table, arguments)
        if not first:
            _repeat_host_effects(capture)

        tensors: list[Tensor] = []
        for index, result in enumerate(self._results):
            if capture.repeats[index] != index:
                tensors.append(tensors[capture.repeats[index]])
            elif type(result) is tuple:
                tensors.append(wrap(table[result[0]], result[1], result[2], device))
            else:
                tensors.append(arguments[result] if type(result) is int else result)
        if self._backward and capture.backward:
            saved = [table[self.plan.place[value]] for value in capture.backward.saved]
            node = CompiledNode(parents, saved, self._backward)
            for index in capture.backward.seeds:
                tensors[index]._node = node.result(index)
        return _rebuilt(capture, tensors, self._sizes)

    def _commit(self, table: list[Buffer], arguments: Sequence[Tensor]) -> None:
        plan, device = self.plan, self.capture.device
        if self._update:
            operands = [table[place] for place in plan.update_places]
            counts = _references(operands)
            donated = [
                index
                for index, cell in plan.donations
                if counts[index] == _UNSHARED and cell.buffer is operands[index]
            ]
            table += run(self._update, operands, donated)
        for cell, place in plan.cell_writes:
            cell.buffer = table[place]
            cell.version += 1
        for shadow, place in plan.other_writes:
            if shadow.argument is None:
                target = locate(self.capture.grad_locators[shadow], arguments).grad
            else:
                target = arguments[shadow.argument]
            with no_grad():
                assign(target, wrap(table[place], target.shape, target.dtype, device))
        for where, grad in self._grad_writes:
            leaf: Any = arguments[where]._leaf if type(where) is int else where
            leaf.grad = grad and wrap(table[grad[0]], grad[1], grad[2], device)


def _repeat_host_effects(capture: Capture) -> None:
    for owner, attribute, value in capture.assignments:
        object.__setattr__(owner, attribute, value)
    for effect in capture.host_effects:
        effect()


def _rebuilt(capture: Capture, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> Any:
    if capture.tree is None:
        return tensors[0]
    return trees.unflatten(capture.tree, iter(tensors), lambda size: substitute(size, sizes))


def inline(capture: Capture, arguments: Sequence[Tensor], sizes: Mapping[str, int]) -> Any:
    """Run a capture that deferred autograd through `apply`, so that a tape or a trace sees it."""
    trace = current.trace
    if trace is not None:
        trace.guards.include(capture.guards)
    with state_lock:
        slots = [copy_of(shadow.origin) for shadow in capture.slots]
    outputs = evaluate(capture.program, [*arguments, *slots], sizes, capture.device)
    computed = dict(zip(capture.program.outputs, outputs, strict=True))
    with no_grad(), state_lock:
        for shadow, value in capture.writes:
            assign(
                shadow.origin if shadow.argument is None else arguments[shadow.argument],
                computed[value],
            )
    tensors = [
        copy_of(computed[r]) if isinstance(r, Value) else arguments[r] if type(r) is int else r
        for r in capture.results
    ]
    return _rebuilt(capture, tensors, sizes)
