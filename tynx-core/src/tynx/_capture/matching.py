"""Finding a pattern in a graph, and putting one operation in its place.

A matcher starts at a pattern's last operation and collects the values inside it. The rewrite
happens only if nothing outside reads those, so no work is ever done twice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tynx._capture.builder import Builder, number_in
from tynx._capture.program import Op, Value, schedule, used_values
from tynx._devices import Device
from tynx._dim import is_dynamic, same
from tynx._engine.primitive import Primitive
from tynx._engine.state import using
from tynx._errors import OperandError
from tynx._primitives import elementwise as each
from tynx._primitives.reduction import sum_

_MAX_FACTORS = 6
MAX_SCALE = 1e9
"""A factor beyond this may overflow or vanish where it stands, and not where it would move to."""


class NoMatchError(Exception):
    """The operations are not this pattern."""


class Fused(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Value]
    settings: dict[str, Any]


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def near(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=2e-6)


class Match:
    """One attempt at one pattern."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.ops: dict[Op, None] = {}

    def inside(self, value: Value, primitive: Primitive) -> Op:
        """Take the operation that made `value` into the pattern."""
        op = value.op
        if op is None or op.primitive is not primitive:
            raise NoMatchError
        self.ops[op] = None
        return op

    def emit(self, primitive: Primitive, *inputs: Value, **settings: Any) -> Value:
        return self.rewriter.builder.call(primitive, self.rewriter.device, *inputs, **settings)

    def filled(self, like: Value, shape: tuple[int, ...], element: float) -> Value:
        wide = self.rewriter.builder.constant(np.full(shape, element, _host_dtype(like)))
        return self.emit(each.cast, wide, dtype=like.dtype)

    def product(self, value: Value, of: Value | None = None) -> tuple[float, list[Value]]:
        """`value` as a number times other values. Past `of`, nothing is taken apart."""
        factors: list[Value] = []
        scale, pending = 1.0, [value]
        while pending:
            part = pending.pop()
            op, number = part.op, number_in(part)
            if number is not None:
                scale *= number
            elif op is None or part is of or len(factors) + len(pending) > _MAX_FACTORS:
                factors.append(part)
            elif op.primitive is each.mul:
                pending += self.inside(part, each.mul).inputs
            elif op.primitive is each.div and number_in(op.inputs[1]):
                scale /= number_in(op.inputs[1])
                pending.append(self.inside(part, each.div).inputs[0])
            elif op.primitive is each.pow_ and number_in(op.inputs[1]) in (2, 3):
                pending += [self.inside(part, each.pow_).inputs[0]] * int(number_in(op.inputs[1]))
            else:
                factors.append(part)
        return scale, factors

    def scaled(self, value: Value) -> tuple[float, Value]:
        """`value` as an ordinary number times one other value of the same shape."""
        scale = 1.0
        while (op := value.op) is not None and op.primitive in (each.mul, each.div):
            first, second = op.inputs
            if op.primitive is each.mul and number_in(first) is not None:
                first, second = second, first
            number = number_in(second)
            if not number or not 1 / MAX_SCALE < abs(number) < MAX_SCALE:
                break
            if not same(first.shape, value.shape) or self.rewriter.uses[value] > 1:
                break
            self.ops[op] = None
            scale, value = scale * number if op.primitive is each.mul else scale / number, first
        return scale, value

    def plus_number(self, value: Value) -> tuple[Value, float]:
        first, second = self.inside(value, each.add).inputs
        if number_in(first) is not None:
            first, second = second, first
        require(number_in(second) is not None)
        return first, number_in(second)

    def row_mean(self, value: Value) -> Value:
        """The `x` of `x.mean(-1, keepdim=True)`."""
        scale, factors = self.product(value)
        require(len(factors) == 1)
        op = self.inside(factors[0], sum_)
        shape = op.inputs[0].shape
        require(op.settings["keepdims"] and op.settings["axes"] == (len(shape) - 1,))
        require(not is_dynamic(shape[-1]) and near(scale * shape[-1], 1))
        return op.inputs[0]


Matcher: TypeAlias = Callable[[Match, Value], Fused]


def _host_dtype(value: Value) -> str:
    return "float64" if value.dtype == "float64" else "float32"


class Rewriter:
    def __init__(
        self, builder: Builder, device: Device, outputs: Sequence[Value], fixed: Collection[Value]
    ) -> None:
        self.builder, self.device, self.fixed = builder, device, set(fixed)
        self.ops = schedule(outputs)
        self.uses = Counter(used_values(self.ops, outputs))
        for op in self.ops:
            if all(map(self.is_fixed, op.inputs)):
                self.fixed.update(op.outputs)

    def is_fixed(self, value: Value) -> bool:
        return value.array is not None or value in self.fixed

    def run(self, matchers: Mapping[Primitive, Sequence[Matcher]]) -> None:
        # Last first, so that the longest match wins.
        absorbed: set[Op] = set()
        for op in reversed(self.ops):
            if op not in absorbed and op.outputs[0].dtype.is_floating_point:
                for matcher in matchers.get(op.primitive, ()):
                    match = Match(self)
                    try:
                        with using(label=op.label):
                            self._replace(op, matcher(match, op.outputs[0]), match.ops)
                    except (
                        NoMatchError,
                        OperandError,
                    ):  # The fused form refuses what the pieces took.
                        continue
                    absorbed.update(match.ops)
                    break

    def _replace(self, last: Op, fused: Fused, inside: Collection[Op]) -> None:
        inner_uses = used_values(inside, ())
        for op in inside:
            require(op is last or self.uses[op.outputs[0]] == inner_uses.get(op.outputs[0]))
        shape, _ = fused.primitive.rule(*fused.inputs, **fused.settings)
        require(len(shape) == len(last.outputs[0].shape) and shape == last.outputs[0].shape)
        self.uses.subtract(inner_uses)
        self.uses.update(fused.inputs)
        last.primitive, last.inputs, last.settings = fused[0], tuple(fused[1]), fused[2]
