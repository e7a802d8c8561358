"""A model as steps over named tensors, and the rewriting of those steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from tynx._capture.builder import settings_key
from tynx._capture.program import Value
from tynx._dim import Dim, SizeScope
from tynx._dtypes import DType
from tynx._engine.tensor import Shape
from tynx_onnx._errors import ConversionError
from tynx_onnx._graph import Node
from tynx_onnx._traced import Axis, Step


class Stored(NamedTuple):
    """A tensor of the weights file. `name` is the model's own, or "" if it has none."""

    name: str
    array: NDArray[Any]
    trains: bool


@dataclass
class Network:
    """Each value is an input, a stored tensor or a step's result. A step's label names its node."""

    inputs: dict[Value, str]
    outputs: list[Value]
    output_names: list[str]
    steps: list[Step]
    stored: dict[Value, Stored]
    symbols: dict[str, Axis]
    fixed: list[Axis] = field(default_factory=list)
    """The axes that the file leaves open, but that the steps need at their traced size."""
    conditions: list[str] = field(default_factory=list)
    """The guards outside which the steps are not the model."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """The file's nodes, by the label that their steps have."""

    @property
    def scope(self) -> SizeScope:
        sizes: list[Any] = [size for value in self.inputs for size in value.shape]
        return next((size.scope for size in sizes if type(size) is Dim), SizeScope())

    def prune(self) -> None:
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                kept.append(step)
                needed.update(step.inputs)
        self.steps = kept[::-1]
        self.stored = {value: entry for value, entry in self.stored.items() if value in needed}

    def uses(self) -> Counter[Value]:
        return Counter([*self.outputs, *(value for step in self.steps for value in step.inputs)])

    def refusal(self, step: Step, problem: str) -> ConversionError:
        return ConversionError(f"cannot convert {step.label or 'the model'}: {problem}")


Rule: TypeAlias = "Callable[[Rewriter, Step], Step | Value | None]"
"""Gives a step to put in the place of one, a value that equals its result, or None."""


class Rewriter:
    """Applies rules to each step in turn, until none has anything to change."""

    def __init__(self, network: Network, rules: Sequence[Rule]) -> None:
        self.network, self._rules = network, [*rules, Rewriter._repeat]
        self.stored, self.uses = network.stored, network.uses()
        self._makers: dict[Value, Step] = {}
        self._equals: dict[Value, Value] = {}
        self._steps: list[Step] = []
        self._known: dict[object, Value] = {}
        self._label = ""

    def run(self) -> None:
        for step in self.network.steps:
            self._label = step.label
            self.add(step)
        self.network.steps = self._steps
        self.network.outputs = [self._equals.get(value, value) for value in self.network.outputs]
        self.network.prune()

    def add(self, step: Step) -> Value:
        step = step._replace(inputs=tuple(self._equals.get(v, v) for v in step.inputs))
        for rule in self._rules:
            simpler = rule(self, step)
            if isinstance(simpler, Value):
                self._equals[step.outputs[0]] = simpler
                self.uses[simpler] += self.uses[step.outputs[0]]
                return simpler
            if simpler is not None:
                return self.add(simpler)
        self._steps.append(step)
        self._known[_identity(step)] = step.outputs[0]
        self._makers.update(dict.fromkeys(step.outputs, step))
        return step.outputs[0]

    def _repeat(self, step: Step) -> Value | None:
        return None if step.name == "random_uniform" else self._known.get(_identity(step))

    def emit(
        self, name: str, inputs: Iterable[Value], shape: Shape, dtype: DType, /, **settings: Any
    ) -> Value:
        """Add a step ahead of the one that is being rewritten."""
        result = Value(shape, dtype, None)
        self.uses[result] = 1
        return self.add(Step(name, tuple(inputs), (result,), settings, self._label))

    def reshaped(self, value: Value, shape: Shape) -> Value:
        return self.emit("reshape", [value], shape, value.dtype, shape=shape)

    def scalar(self, number: Any, dtype: DType) -> Value:
        return self.emit("full", [], (), dtype, shape=(), value=number, dtype=dtype)

    def store(self, like: Value, array: NDArray[Any]) -> Value:
        """The stored tensor `like`, with its elements arranged anew."""
        value = Value(array.shape, like.dtype, None)
        self.stored[value] = self.stored[like]._replace(array=array)
        return value

    def maker(self, value: Value, *names: str) -> Step | None:
        """The step that made a value, if it is of one of these kinds."""
        step = self._makers.get(value)
        return step if step is not None and step.name in names else None

    def only_maker(self, value: Value, *names: str) -> Step | None:
        """As `maker`, for a value that is read just once."""
        return self.maker(value, *names) if self.uses[value] == 1 else None

    def number(self, value: Value) -> Any:
        """The number or the dynamic size that fills a constant, or None."""
        while step := self.maker(value, "expand", "reshape"):
            value = step.inputs[0]
        if step := self.maker(value, "full"):
            return step.settings["value"]
        entry = self.stored.get(value)
        if entry is None or entry.trains or not entry.array.size:
            return None
        first = entry.array.flat[0]
        # By their bytes, to tell the two zeros apart and to find NaN.
        same_ends = entry.array.flat[-1].tobytes() == first.tobytes()
        uniform = same_ends and entry.array.tobytes() == first.tobytes() * entry.array.size
        return first.item() if uniform else None


def _identity(step: Step) -> object:
    return step.name, step.inputs, settings_key(step.settings)


def becomes(step: Step, name: str, inputs: Iterable[Value], /, **settings: Any) -> Step:
    """Another way to compute a step's result."""
    return Step(name, tuple(inputs), step.outputs, settings, step.label)


def rewrite(network: Network, *rules: Rule) -> None:
    Rewriter(network, rules).run()
