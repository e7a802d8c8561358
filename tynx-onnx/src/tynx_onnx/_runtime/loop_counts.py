"""How often a Loop runs, if its condition is fixed or only compares counters with fixed limits.

Exporters write `for` and `while i < n` so. A loop whose count is known need not read its condition
after each iteration, and can be captured in runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.values import Value, as_number
from tynx_onnx._runtime.interpreter import Environment
from tynx_onnx._runtime.loop_bodies import Makers

_EXACT_TYPES = "int32", "int64", "float32", "float64"
_EXACT_UP_TO = 2**24


class _Bound(NamedTuple):
    """The loop goes on while the state at `place`, once `step` is added to it, is below `limit`."""

    place: int
    step: str
    limit: str


class Counters:
    def __init__(self, body: OnnxGraph) -> None:
        self._body, self._makers = body, Makers(body)
        self._condition = self._makers.source(body.outputs[0], "bool")
        self._bounds = self._bounds_of(body.outputs[0])

    def keeps_going(self, environment: Environment) -> bool:
        """Whether the body gives back the condition that it was given, or one that is true."""
        if self._condition in self._body.captures:
            return bool(as_number(environment[self._condition]))
        return self._condition == self._body.inputs[1]

    def _bounds_of(self, condition: str) -> list[_Bound] | None:
        makers = self._makers
        node = makers.of(makers.source(condition), "And", "Less")
        if node is None or len(node.inputs) != 2:
            return None
        if node.op_type == "And":
            first, second = map(self._bounds_of, node.inputs)
            return first and second and first + second
        counter, limit = (makers.source(name, *_EXACT_TYPES) for name in node.inputs)
        body, total = self._body, makers.of(counter, "Add")
        terms = [makers.source(name) for name in total.inputs] if total else []
        for place, (old, new) in enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False)):
            if makers.source(new) == counter and len(terms) == 2 and old in terms:
                step = terms[1 - terms.index(old)]
                is_fixed = step in body.captures and limit in body.captures
                return [_Bound(place, step, limit)] if is_fixed else None
        return None

    def trips(self, states: Sequence[Value], environment: Environment) -> int | None:
        """The iterations of a loop that starts from these states, if they can be told."""
        counts = []
        for place, *names in self._bounds or ():
            values = [states[place], *(environment[name] for name in names)]
            if not all(map(_is_one_integer, values)):
                return None
            start, step, limit = map(as_number, values)
            if step <= 0 or abs(start) + step + abs(limit) > _EXACT_UP_TO:
                return None
            counts.append(max(-((start - limit) // step), 1))
        return min(counts, default=None)


def _is_one_integer(value: Value) -> bool:
    is_single = getattr(value, "shape", None) in ((), (1,))
    return is_single and getattr(value, "dtype", "") in ("int32", "int64")
