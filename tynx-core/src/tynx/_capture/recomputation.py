"""Computes a cheap value again for its late readers, where its operands are kept for them anyway.

A gated layer's backward reads the gate, its sigmoid and two products. Only the gate must wait.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from tynx._capture.program import Op, Value, schedule
from tynx._dim import hint
from tynx._primitives import activation, decoder, elementwise, movement

_CHEAP = {elementwise.add, elementwise.sub, elementwise.mul, activation.sigmoid, decoder.rms_norm}
_CHEAP |= {movement.reshape}
_LONG_WAIT = 128
"""In operations, between two readers of a value."""
_MAX_DEPTH = 5
_SMALLEST = 1 << 18
_WORTHWHILE = 1 << 27
"""A graph that would save fewer bytes than this is left as it is."""


class _Planner:
    def __init__(self, ops: list[Op], outputs: Sequence[Value]) -> None:
        self.ops, self._outputs = ops, set(outputs)
        self.readers: dict[Value, list[int]] = {}
        for place, op in enumerate(ops):
            for value in op.inputs:
                self.readers.setdefault(value, []).append(place)
        self.dropped: dict[Value, int] = {}
        """Each value that is computed again, with the place of its first late reader."""
        self._twins: dict[Value, Value] = {}
        for place, op in enumerate(ops):
            if op.primitive in _CHEAP:
                self._consider(op.outputs[0], place)

    def _consider(self, value: Value, place: int) -> None:
        if _bytes(value) < _SMALLEST or value in self._outputs:
            return
        waits = pairwise([place, *self.readers[value]])
        before, after = max(waits, key=lambda wait: wait[1] - wait[0])
        if after - before >= _LONG_WAIT and self._follows(value, after - _LONG_WAIT // 2, 0):
            self.dropped[value] = after

    def _is_kept(self, value: Value, until: int) -> bool:
        if value.op is None or value in self._outputs:
            return True
        return value not in self.dropped and self.readers[value][-1] >= until

    def _follows(self, value: Value, until: int, depth: int) -> bool:
        """Whether cheap operations make it from values that are kept until then."""
        op = value.op
        if op is None or op.primitive not in _CHEAP or depth == _MAX_DEPTH:
            return False
        return all(self._is_kept(x, until) or self._follows(x, until, depth + 1) for x in op.inputs)

    def twin(self, value: Value, until: int) -> Value:
        """A copy of the value's operation, which `schedule` puts just before its first reader."""
        op = value.op
        if op is None or op.primitive not in _CHEAP or self._is_kept(value, until):
            return value
        if value not in self._twins:
            inputs = [self.twin(x, until) for x in op.inputs]
            results = [(value.shape, value.dtype)]
            copy = Op(op.primitive, inputs, op.settings, results, op.label, value.owner)
            self._twins[value] = copy.outputs[0]
        return self._twins[value]


def _bytes(value: Value) -> int:
    return math.prod(map(hint, value.shape)) * value.dtype.itemsize


def recompute_cheap_values(outputs: Sequence[Value]) -> None:
    """Rewrite, in place, the operations that lead to `outputs`."""
    planner = _Planner(schedule(outputs), outputs)
    if sum(map(_bytes, planner.dropped)) < _WORTHWHILE:
        return
    twins = {v: planner.twin(v, late - _LONG_WAIT // 2) for v, late in planner.dropped.items()}
    for value, late in planner.dropped.items():
        for op in (planner.ops[place] for place in planner.readers[value] if place >= late):
            op.inputs = tuple([twins[value] if x is value else x for x in op.inputs])
