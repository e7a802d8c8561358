"""How often a Loop runs, if its condition only compares counters with fixed limits.

That is how TensorFlow and PyTorch export `while i < n`. Knowing the count, a loop need not read its
condition after each iteration, and so can be captured in runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Value, as_number
from tynx_onnx._runtime.interpreter import Environment

_EXACT_CASTS = [dtype_code(name) for name in ("int32", "int64", "float32", "float64")]
_EXACT_UP_TO = 2**24


class _Bound(NamedTuple):
    """The loop goes on while the state at `place`, once `step` is added to it, is below `limit`."""

    place: int
    step: str
    limit: str


class Counters:
    def __init__(self, body: OnnxGraph) -> None:
        self._body = body
        self._makers = {name: node for node in body.nodes for name in node.outputs}
        self._bounds = self._bounds_of(body.outputs[0])

    def _source(self, name: str, casts: bool) -> str:
        while (node := self._maker(name, "Identity", "Cast")) and (
            node.op_type == "Identity" or (casts and node.attributes.get("to") in _EXACT_CASTS)
        ):
            name = node.inputs[0]
        return name

    def _maker(self, name: str, *op_types: str) -> OnnxNode | None:
        node = self._makers.get(name)
        return node if node and not node.domain and node.op_type in op_types else None

    def _bounds_of(self, condition: str) -> list[_Bound] | None:
        node = self._maker(self._source(condition, False), "And", "Less")
        if node is None or len(node.inputs) != 2:
            return None
        if node.op_type == "And":
            first, second = map(self._bounds_of, node.inputs)
            return first and second and first + second
        counter, limit = (self._source(name, True) for name in node.inputs)
        body, total = self._body, self._maker(counter, "Add")
        terms = [self._source(name, False) for name in total.inputs] if total else []
        for place, (old, new) in enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False)):
            if self._source(new, False) == counter and len(terms) == 2 and old in terms:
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
