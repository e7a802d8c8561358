"""A capture laid out for replay: what is read, what runs in which graph, and what is written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tynx import _dim
from tynx._capture.capture import Capture, locate
from tynx._capture.derived import Derived
from tynx._capture.executables import Executables
from tynx._capture.gradients import BackwardPlan
from tynx._capture.program import Program, Value, used_values
from tynx._capture.quantized import with_integers
from tynx._capture.trees import Tree
from tynx._engine.dispatch import buffer_of
from tynx._engine.state import state_lock
from tynx._engine.tensor import Tensor
from tynx.backend import Buffer

_SMALL_UPDATE = 1 << 14
"""Updating this many elements in place saves less than arranging it costs."""

_buffer = attrgetter("buffer")


class Plan:
    """A capture laid out for replay at any sizes.

    Each buffer of a replay has a place in one table: `main`'s inputs, `main`'s outputs, and then
    `update`'s outputs. `update` holds the optimizer's last operations, which cannot fail and so
    may overwrite their operands.
    """

    def __init__(self, capture: Capture, precision: str, frozen: bool = False) -> None:
        capture = with_integers(capture) if capture.is_simplified else capture
        self.capture, program = capture, capture.program
        self.derived = Derived(program.ops, program.outputs, capture.fixed, capture.device)
        ops = Program([*program.inputs, *self.derived.values], program.outputs).ops
        read, wanted = used_values(ops, ()), used_values(ops, program.outputs)
        last = [op for op in ops if op.primitive.updates and read.keys().isdisjoint(op.outputs)]
        large = [op for op in last if math.prod(map(_dim.hint, op.inputs[0].shape)) > _SMALL_UPDATE]
        if not capture.has_effects or (not large and capture.device.type == "cpu"):
            last = []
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
        self.lengths = _lengths(capture)
        """If a replay only computes a list of new tensors, and of lists of them: the length of each
        inner list, or None for a tensor. They are all `main`'s outputs."""
        self.is_plain = self.lengths is not None and all(n is None for n in self.lengths)
        """Whether that list has only tensors."""
        if self.lengths is not None:
            outputs = capture.results
        device, stable = capture.device, {*capture.fixed, *self.derived.values}
        self.main = Executables(Program(inputs, outputs), device, stable, precision)
        self.update = Executables(Program(list(update_reads), updated), device) if last else None
        self.backward = capture.backward and BackwardPlan(capture.backward, device, precision)
        self.place = {value: index for index, value in enumerate([*inputs, *outputs, *updated])}
        self.update_places = [self.place[value] for value in update_reads]

        plain = {s.value: s.root for s, _ in capture.writes if s.argument is None and not s.grad_of}
        replaced = {op.inputs[index] for op in large for index in op.primitive.updates}
        replaced -= set(program.outputs)
        self.donations = [
            (index, plain[value])
            for index, (value, count) in enumerate(update_reads.items())
            if count == 1 and value in replaced and value in plain
        ]
        self.written_cells = [s.root for s, _ in capture.writes if s.value in plain]
        self.written_places = [self.place[v] for s, v in capture.writes if s.value in plain]
        self.other_writes = [(s, self.place[v]) for s, v in capture.writes if s.value not in plain]

        grads = sorted(capture.grad_writes, key=lambda write: write[1] is None)
        self.grad_count = sum(value is not None for _, value in grads)
        self.writes_argument_grads = any(type(where) is int for where, _ in grads)
        found = dict(capture.grads_found)
        unread = [where for where, _ in grads if type(where) is not int and where not in found]
        self.spent_grads: list[Any] = unread if capture.recomputes else []
        """The leaves whose gradients go before the run: who recomputes is short of memory."""
        cells = self.written_cells
        self.owners: list[Any] = [*cells, *cells, *(where for where, _ in grads)]
        self.attributes = ["buffer"] * len(cells) + ["version"] * len(cells) + ["grad"] * len(grads)
        """With `owners`, what a commit sets."""

        made = [*capture.results, *(value for _, value in grads)]
        self.made = [value for value in made if isinstance(value, Value)]
        """The values that become tensors: results, and then gradients."""
        self.made_places = [self.place[value] for value in self.made]
        self.made_dtypes = [value.dtype for value in self.made]
        self.shapes = _dim.formula(tuple([value.shape for value in self.made]))

        self._arguments, self._is_frozen = arguments, frozen
        self._frozen: list[Buffer] | None = None

    def array_dtypes(self) -> list[Any] | None:
        """The arguments' dtypes in NumPy, if a replay can go from arrays to arrays."""
        values = (*self._arguments, *self.made)
        if self.lengths is None or any(value.dtype == "bfloat16" for value in values):
            return None
        return [np.dtype(str(value.dtype)) for value in self._arguments]

    def snapshot(self, arguments: Sequence[Tensor], first: bool = False) -> list[Buffer]:
        """The graph's inputs after the arguments, as they are at one moment."""
        if self._frozen is not None:
            return self._frozen
        derived, sources = self.derived, None
        known, results = derived.cached
        with state_lock:
            table = list(map(_buffer, self.cells))
            if self.grads:
                table += [buffer_of(locate(where, arguments).grad) for where in self.grads]
            if derived.values and (versions := [cell.version for cell in derived.cells]) != known:
                sources = list(map(_buffer, derived.cells))
        for source in self.capture.host_inputs.values():
            # The traced call has had its host effects, which must not reach its own step.
            table.append(source.traced if first else source.buffer())
        table += results if sources is None else derived.update(versions, sources)
        if self._is_frozen:
            self._frozen = table
        return table


def _is_list(tree: Tree) -> bool:
    return type(tree) is tuple and tree[0] is list


def _lengths(capture: Capture) -> list[int | None] | None:
    only_computes = (
        _is_list(capture.tree)
        and all(item is None or (_is_list(item) and not any(item[2])) for item in capture.tree[2])
        and all(isinstance(result, Value) for result in capture.results)
        and not (capture.has_effects or capture.backward or capture.host_effects)
        and not (capture.assignments or capture.host_inputs)
    )
    return [item and len(item[2]) for item in capture.tree[2]] if only_computes else None
