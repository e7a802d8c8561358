"""Replaying a capture: take a snapshot, compute, then commit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from tynx import _dim
from tynx._capture import trees
from tynx._capture.arrays import ArrayFunction, array_function
from tynx._capture.capture import Capture, locate
from tynx._capture.evaluation import evaluate
from tynx._capture.executables import run
from tynx._capture.gradients import CompiledBackward, CompiledNode
from tynx._capture.lending import lending, rebind
from tynx._capture.plan import Plan
from tynx._capture.program import Value
from tynx._capture.unrolling import Source, is_due
from tynx._dim import substitute
from tynx._engine.aliasing import assign, copy_of
from tynx._engine.state import committing, current, no_grad, state_lock
from tynx._engine.tensor import Shape, Tensor, wrap
from tynx.backend import Buffer

_stamps = itertools.count(1 << 32, 1 << 32)
"""Versions that no cell has had, or will reach by counting its writes."""

_own_buffer = attrgetter("_cell.buffer")


class Replay:
    """A plan at one set of sizes. Making one costs no Python in proportion to the graph."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        self.plan, self.capture, self._sizes = plan, plan.capture, sizes
        self._main = plan.main.at(sizes)
        self._update = plan.update and plan.update.at(sizes)
        self._backward = plan.backward and CompiledBackward(plan.backward, sizes)
        self._shapes: Sequence[Shape] = _dim.evaluate(plan.shapes, sizes)
        self._on_arrays: ArrayFunction | None = None
        self._commits = 0
        self._unrolled: Callable[[list[Buffer]], list[Tensor]] | None = None

    def _made(self, table: list[Buffer]) -> list[Tensor]:
        plan, devices = self.plan, itertools.repeat(self.capture.device)
        buffers = map(table.__getitem__, plan.made_places)
        return list(map(wrap, buffers, self._shapes, plan.made_dtypes, devices))

    def on_tensors(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """A call of a plan that `is_plain`."""
        table = [*map(_own_buffer, arguments), *self.plan.snapshot(arguments)]
        table += run(self._main, table, ())
        return self._made(table)

    def ends_as(self, state: Sequence[Tensor]) -> bool:
        """Whether the last results have these tensors' shapes and dtypes."""
        first = max(len(self._shapes) - len(state), 0)
        made = zip(self._shapes[first:], self.plan.made_dtypes[first:], strict=True)
        return list(made) == [(tensor.shape, tensor.dtype) for tensor in state]

    def updating(self, arguments: Sequence[Tensor], count: int) -> list[Tensor]:
        """`on_tensors`, whose last `count` results go into the last arguments instead."""
        cells = [tensor._cell for tensor in arguments[len(arguments) - count :]]
        with committing():
            table = [*map(_own_buffer, arguments), *self.plan.snapshot(arguments)]
            operands, offers = list(table), list(enumerate(cells, len(arguments) - count))
            with lending(operands, offers) as donated:
                table += run(self._main, operands, donated)
                made = self._made(table)
                for cell in reversed(cells):
                    rebind(cell, made.pop()._cell.buffer)
                    cell.version += 1
        return made

    def on_arrays(self, shapes: Sequence[Shape], dtypes: Sequence[Any]) -> ArrayFunction:
        """A frozen plan as a function of C-ordered arrays, which gives None for others."""
        if self._on_arrays is None:
            self._on_arrays = array_function(self.plan, self._main, shapes, dtypes)
        return self._on_arrays

    def __call__(self, arguments: Sequence[Tensor], first: bool = False) -> Any:
        plan, capture = self.plan, self.capture
        table = [*map(_own_buffer, arguments), *plan.snapshot(arguments, first)]
        for leaf in plan.spent_grads:
            leaf.grad = None
        table += run(self._main, table, ())
        parents = [locate(where, arguments) for where in capture.parents] if self._backward else []
        if self._update or plan.other_writes:
            with committing():
                made = self._update_and_commit(table, arguments)
        elif self._unrolled is not None:
            made = self._unrolled(table)
        else:
            made = self._made(table)
            if capture.has_effects:
                self._commit(table, made, arguments)
                self._commits += 1
                if is_due(self._commits, len(plan.owners)) and not plan.writes_argument_grads:
                    self._unrolled = self._unroll()
        if not first and (capture.assignments or capture.host_effects):
            _repeat_host_effects(capture)
        if capture.tree is None and type(capture.results[0]) is Value and not self._backward:
            return made[0]

        tensors: list[Tensor] = []
        remaining = iter(made)
        for index, result in enumerate(capture.results):
            if type(result) is Value:
                result = next(remaining)
            if capture.repeats[index] != index:
                result = tensors[capture.repeats[index]]
            tensors.append(arguments[result] if type(result) is int else result)
        if self._backward and capture.backward:
            saved = [table[plan.place[value]] for value in capture.backward.saved]
            node = CompiledNode(parents, saved, self._backward)
            for index in capture.backward.seeds:
                tensors[index]._node = node.result(index)
        return _rebuilt(capture, tensors, self._sizes)

    def _update_and_commit(self, table: list[Buffer], arguments: Sequence[Tensor]) -> list[Tensor]:
        plan, device = self.plan, self.capture.device
        if self._update:
            operands = list(map(table.__getitem__, plan.update_places))
            with lending(operands, plan.donations) as donated:
                table += run(self._update, operands, donated)
                for cell, place in zip(plan.written_cells, plan.written_places, strict=True):
                    rebind(cell, table[place])
        for shadow, place in plan.other_writes:
            if shadow.argument is None:
                target = locate(self.capture.grad_locators[shadow], arguments).grad
            else:
                target = arguments[shadow.argument]
            with no_grad():
                assign(target, wrap(table[place], target.shape, target.dtype, device))
        made = self._made(table)
        self._commit(table, made, arguments)
        return made

    def _commit(self, table: list[Buffer], made: list[Tensor], arguments: Sequence[Tensor]) -> None:
        plan, capture = self.plan, self.capture
        owners, count = plan.owners, len(plan.written_cells)
        if plan.writes_argument_grads:
            owners = [arguments[each]._leaf if type(each) is int else each for each in owners]
        values = [*map(table.__getitem__, plan.written_places), *[next(_stamps)] * count]
        values += made[len(made) - plan.grad_count :]
        values += [None] * (len(capture.grad_writes) - plan.grad_count)
        with state_lock:
            # One call of C code, which Ctrl-C cannot cut short.
            any(map(setattr, owners, plan.attributes, values))

    def _unroll(self) -> Callable[[list[Buffer]], list[Tensor]]:
        """`_made` and `_commit` in one. Ctrl-C is heard only at calls and loops, not at writes."""
        plan, source = self.plan, Source()
        name, device = source.name, source.name(self.capture.device)
        made = [f"made{index}" for index in range(len(plan.made))]
        specs = zip(made, plan.made_places, self._shapes, plan.made_dtypes, strict=True)
        lines = [
            f"{x} = {name(wrap)}(table[{place}], {name(shape)}, {name(dtype)}, {device})"
            for x, place, shape, dtype in specs
        ]
        values = [f"table[{place}]" for place in plan.written_places]
        values += ["stamp"] * len(values) + made[len(made) - plan.grad_count :]
        values += ["None"] * (len(plan.owners) - len(values))
        lines += [f"stamp = next({name(_stamps)})", f"with {name(state_lock)}:", "    pass"]
        for owner, attribute, value in zip(plan.owners, plan.attributes, values, strict=True):
            lines.append(f"    {name(owner)}.{attribute} = {value}")
        return source.function("table", [*lines, f"return [{', '.join(made)}]"])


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
