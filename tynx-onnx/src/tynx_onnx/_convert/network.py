"""A model as statements over named tensors, and the rewriting of those statements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from tynx.extend import DType
from tynx.extend.graph import Axis, Statement, Value, settings_key
from tynx.extend.sizes import Dim, Shape, SizeScope
from tynx_onnx._ir.errors import ConversionError
from tynx_onnx._ir.graph import OnnxNode


class Stored(NamedTuple):
    """A tensor of the weights file. `name` is the model's own, or "" if it has none."""

    name: str
    array: NDArray[Any]
    trains: bool


@dataclass
class Network:
    """Each value is an input, a stored tensor or a statement's result. Labels name ONNX nodes."""

    inputs: dict[Value, str]
    outputs: list[Value]
    output_names: list[str]
    statements: list[Statement]
    stored: dict[Value, Stored]
    symbols: dict[str, Axis]
    fixed: list[Axis] = field(default_factory=list)
    """The axes that the file leaves open, but that the statements need at their traced size."""
    conditions: list[str] = field(default_factory=list)
    """The guards outside which the statements are not the model."""
    nodes: dict[str, OnnxNode] = field(default_factory=dict)
    """The file's nodes, by the label that their statements have."""

    @property
    def scope(self) -> SizeScope:
        sizes: list[Any] = [size for value in self.inputs for size in value.shape]
        return next((size.scope for size in sizes if type(size) is Dim), SizeScope())

    def prune(self) -> None:
        needed, kept = set(self.outputs), []
        for statement in reversed(self.statements):
            if not needed.isdisjoint(statement.outputs):
                kept.append(statement)
                needed.update(statement.inputs)
        self.statements = kept[::-1]
        self.stored = {value: entry for value, entry in self.stored.items() if value in needed}

    def uses(self) -> Counter[Value]:
        return Counter(
            [*self.outputs, *(value for statement in self.statements for value in statement.inputs)]
        )

    def refusal(self, statement: Statement, problem: str) -> ConversionError:
        return ConversionError(f"cannot convert {statement.label or 'the model'}: {problem}")


Rule: TypeAlias = "Callable[[Rewriter, Statement], Statement | Value | None]"
"""Gives a statement to put in the place of one, a value that equals its result, or None."""


class Rewriter:
    """Applies rules to each statement in turn, until none has anything to change."""

    def __init__(self, network: Network, rules: Sequence[Rule]) -> None:
        self.network, self._rules = network, [*rules, Rewriter._repeat]
        self.stored, self.uses = network.stored, network.uses()
        self._makers: dict[Value, Statement] = {}
        self._equals: dict[Value, Value] = {}
        self._statements: list[Statement] = []
        self._known: dict[object, Value] = {}
        self._label = ""

    def run(self) -> None:
        for statement in self.network.statements:
            self._label = statement.label
            self.add(statement)
        self.network.statements = self._statements
        self.network.outputs = [self._equals.get(value, value) for value in self.network.outputs]
        self.network.prune()

    def add(self, statement: Statement) -> Value:
        statement = statement._replace(
            inputs=tuple(self._equals.get(v, v) for v in statement.inputs)
        )
        for rule in self._rules:
            simpler = rule(self, statement)
            if isinstance(simpler, Value):
                self._equals[statement.outputs[0]] = simpler
                self.uses[simpler] += self.uses[statement.outputs[0]]
                return simpler
            if simpler is not None:
                return self.add(simpler)
        self._statements.append(statement)
        self._known[_identity(statement)] = statement.outputs[0]
        self._makers.update(dict.fromkeys(statement.outputs, statement))
        return statement.outputs[0]

    def _repeat(self, statement: Statement) -> Value | None:
        return None if statement.name == "random_uniform" else self._known.get(_identity(statement))

    def emit(
        self, name: str, inputs: Iterable[Value], shape: Shape, dtype: DType, /, **settings: Any
    ) -> Value:
        """Add a statement ahead of the one that is being rewritten."""
        result = Value(shape, dtype, None)
        self.uses[result] = 1
        return self.add(Statement(name, tuple(inputs), (result,), settings, self._label))

    def reshaped(self, value: Value, shape: Shape) -> Value:
        return self.emit("reshape", [value], shape, value.dtype, shape=shape)

    def scalar(self, number: Any, dtype: DType) -> Value:
        return self.emit("full", [], (), dtype, shape=(), value=number, dtype=dtype)

    def store(self, like: Value, array: NDArray[Any]) -> Value:
        """The stored tensor `like`, with its elements arranged anew."""
        value = Value(array.shape, like.dtype, None)
        self.stored[value] = self.stored[like]._replace(array=array)
        return value

    def maker(self, value: Value, *names: str) -> Statement | None:
        """The statement that made a value, if it is of one of these kinds."""
        statement = self._makers.get(value)
        return statement if statement is not None and statement.name in names else None

    def only_maker(self, value: Value, *names: str) -> Statement | None:
        """As `maker`, for a value that is read just once."""
        return self.maker(value, *names) if self.uses[value] == 1 else None

    def number(self, value: Value) -> Any:
        """The number or the dynamic size that fills a constant, or None."""
        while statement := self.maker(value, "expand", "reshape"):
            value = statement.inputs[0]
        if statement := self.maker(value, "full"):
            return statement.settings["value"]
        entry = self.stored.get(value)
        if entry is None or entry.trains or not entry.array.size:
            return None
        first = entry.array.flat[0]
        # By their bytes, to tell the two zeros apart and to find NaN.
        same_ends = entry.array.flat[-1].tobytes() == first.tobytes()
        uniform = same_ends and entry.array.tobytes() == first.tobytes() * entry.array.size
        return first.item() if uniform else None


def _identity(statement: Statement) -> object:
    return statement.name, statement.inputs, settings_key(statement.settings)


def becomes(
    statement: Statement, name: str, inputs: Iterable[Value], /, **settings: Any
) -> Statement:
    """Another way to compute a statement's result."""
    return Statement(name, tuple(inputs), statement.outputs, settings, statement.label)


def rewrite(network: Network, *rules: Rule) -> None:
    Rewriter(network, rules).run()
