"""Telling whether two captures of one function compute the same thing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from tynx._capture.builder import settings_key
from tynx._capture.capture import Capture
from tynx._capture.program import Value, schedule


def _steps(capture: Capture) -> Iterator[tuple[str, Any]]:
    backward, program = capture.backward, capture.program
    inputs = [*program.inputs, *(backward.seeds.values() if backward else ())]
    outputs = [*program.outputs, *(backward.outputs if backward else ())]
    numbers: dict[Value, int] = {value: index for index, value in enumerate(inputs)}

    def operand(value: Value) -> Any:
        array = value.array
        return numbers[value] if array is None else (array.dtype, array.shape, array.tobytes())

    yield "the tensors that it reads", [s.root for s in capture.slots if s.grad_of is None]
    for op in schedule(outputs):
        shown = [
            str(v.array) if v.array is not None and v.array.size < 8 else "…" for v in op.inputs
        ]
        operands = list(map(operand, op.inputs))
        yield f"{op.primitive.name}({', '.join(shown)})", (operands, settings_key(op.settings))
        numbers.update(zip(op.outputs, itertools.count(len(numbers))))
    yield "its results", (list(map(operand, outputs)), capture.tree)


def first_difference(cached: Capture, fresh: Capture) -> str | None:
    """Where the two first differ, in words, or None."""
    for old, new in zip(_steps(cached), _steps(fresh), strict=False):
        if old != new:
            return f"{old[0]} changed" if old[0] == new[0] else f"{old[0]} became {new[0]}"
    return None
