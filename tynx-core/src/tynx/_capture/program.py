"""The graph that a trace records. Its sizes may be dynamic, and its primitives are all whole."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from tynx._dtypes import DType
    from tynx._engine.primitive import Primitive, Result
    from tynx._engine.tensor import Shape
    from tynx.backend import Buffer, Settings

_clock = itertools.count()


def now() -> int:
    """A number between the `order` of the operations so far and of those to come."""
    return next(_clock)


class Value:
    """What stands for a buffer in a trace: an input, a constant, or an operation's result."""

    __slots__ = ("array", "buffers", "dtype", "op", "owner", "shape")

    is_symbolic = True

    def __init__(self, shape: Shape, dtype: DType, owner: object, op: Op | None = None) -> None:
        self.shape, self.dtype, self.op = shape, dtype, op
        self.owner = owner
        """Tells one trace's values from another's."""
        self.array: NDArray[Any] | None = None
        """A constant's elements."""
        self.buffers: dict[str, Buffer] | None = None
        """A constant's buffer on each device that has needed it."""

    def __repr__(self) -> str:
        origin = (
            self.op.primitive.name if self.op else "input" if self.array is None else "constant"
        )
        return f"<traced {origin} {self.dtype} {self.shape}>"


class Op:
    """One recorded primitive."""

    __slots__ = ("inputs", "label", "order", "outputs", "primitive", "settings")

    def __init__(
        self,
        primitive: Primitive,
        inputs: Sequence[Value],
        settings: Settings,
        results: Sequence[Result],
        label: str,
        owner: object,
    ) -> None:
        self.primitive, self.inputs, self.settings = primitive, tuple(inputs), settings
        self.outputs = tuple([Value(shape, dtype, owner, self) for shape, dtype in results])
        self.label, self.order = label, next(_clock)


def schedule(outputs: Iterable[Value], given: Collection[Value] = ()) -> list[Op]:
    """The operations that `outputs` need, inputs first and otherwise as they were recorded."""

    def producers(values: Iterable[Value]) -> list[Op]:
        return [value.op for value in values if value.op is not None and value not in given]

    needed = set(producers(outputs))
    pending = list(needed)
    while pending:
        for op in producers(pending.pop().inputs):
            if op not in needed:
                needed.add(op)
                pending.append(op)

    # A rewrite may have given an operation inputs that were recorded after it.
    ordered: dict[Op, None] = {}
    pending = sorted(needed, key=lambda op: op.order, reverse=True)
    while pending:
        missing = [op for op in producers(pending[-1].inputs) if op not in ordered]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


class Program:
    """A pure function from `inputs` to `outputs`, without dead code."""

    __slots__ = ("inputs", "ops", "outputs")

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.ops = schedule(outputs, set(inputs))


def used_values(ops: Iterable[Op], outputs: Iterable[Value]) -> dict[Value, int]:
    """How often each value is read, in the order of first use."""
    uses: dict[Value, int] = {}
    for value in itertools.chain((value for op in ops for value in op.inputs), outputs):
        uses[value] = uses.get(value, 0) + 1
    return uses
