"""Cuts a graph into the stretches that can each be captured as one call.

A cut falls around a step that must run eagerly, and before one that needs on the host a value that
the same stretch computes from data. Reading a stretch's own inputs needs no cut: they are read
before it starts, and the capture is specialised to them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tynx_onnx._graph import Graph, Node
from tynx_onnx._steps import Step, Weights

_SHAPE_ONLY = ("Shape", "Size")
_RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
# No input of these is larger than the output, so where that is a shape they are all cheap to read.
_NOT_SHRINKING = frozenset(
    {"Abs", "Add", "And", "Cast", "Concat", "Div", "Equal", "Greater", "GreaterOrEqual", "Identity"}
    | {"Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Reshape", "Squeeze"}
    | {"Sub", "Unsqueeze", "Where"}
)


@dataclass(eq=False)
class Stretch:
    steps: list[Step] = field(default_factory=list)
    reads: dict[str, None] = field(default_factory=dict)
    """The values from outside it that it needs on the host."""


def is_pure(node: Node) -> bool:
    return not node.domain and node.op_type not in _RANDOM and not node.subgraphs


def derived_from_shapes(graph: Graph, static: Collection[str]) -> set[str]:
    """The values, in any scope, that follow from shapes and small constants alone."""
    derived = set(static)

    def visit(scope: Graph) -> None:
        for node in scope.nodes:
            for subgraph in node.subgraphs:
                visit(subgraph)
            if is_pure(node) and (node.op_type in _SHAPE_ONLY or derived.issuperset(node.needs)):
                derived.update(node.outputs)

    visit(graph)
    return derived


def partition(
    steps: Sequence[Step], outputs: Sequence[str], weights: Weights, from_shapes: set[str]
) -> list[Stretch | Step]:
    cutter = _Cutter(weights, from_shapes)
    for step in steps:
        cutter.add(step)
    cutter.pull(outputs)
    cutter.cut()
    return cutter.stages


class _Cutter:
    def __init__(self, weights: Weights, from_shapes: set[str]) -> None:
        self.stages: list[Stretch | Step] = []
        self._weights, self._from_shapes = weights, from_shapes
        self._stretch = Stretch()
        self._producers: dict[str, Step] = {}
        self._readable: set[str] = set()
        # Steps on weights alone go into each stretch that uses them, where capture caches them.
        self._floating: dict[str, Step] = {}

    def add(self, step: Step) -> None:
        if step.eager:
            self.pull(step.needs)
            self.cut()
            self.stages.append(step)
        elif (
            is_pure(step.node)
            and all(name in self._weights or name in self._floating for name in step.needs)
            and self._from_shapes.issuperset(step.reads)
        ):
            self._floating.update(dict.fromkeys(step.outputs, step))
        else:
            self.pull(step.reads)
            if not self._arrange_reads(step.reads):
                self.cut()
                self.pull(name for name in step.reads if name in self._from_shapes)
                self._arrange_reads(step.reads)
            self.pull(name for name in step.needs if name not in self._stretch.reads)
            self._append(step)

    def cut(self) -> None:
        if self._stretch.steps:
            self.stages.append(self._stretch)
        self._stretch, self._producers, self._readable = Stretch(), {}, set()

    def pull(self, names: Iterable[str]) -> None:
        """Append the floating steps that these values need."""
        pending = list(names)
        while pending:
            step = self._floating.get(pending[-1])
            if step is None or pending[-1] in self._producers:
                pending.pop()
                continue
            missing = [n for n in step.needs if n in self._floating and n not in self._producers]
            if missing:
                pending += missing
            else:
                self._append(step)

    def _append(self, step: Step) -> None:
        self._stretch.steps.append(step)
        self._producers.update(dict.fromkeys(step.outputs, step))

    def _arrange_reads(self, names: Iterable[str]) -> bool:
        """Have the stretch read the inputs that these values come from, if that is enough."""
        pending, seen, inputs = list(names), set(), []
        while pending:
            name = pending.pop()
            if name in seen or name in self._readable or name in self._weights.static:
                continue
            seen.add(name)
            producer = self._producers.get(name)
            if producer is None:
                inputs.append(name)
            elif not is_pure(producer.node):
                return False
            elif producer.node.op_type not in _SHAPE_ONLY:
                if name not in self._from_shapes and producer.node.op_type not in _NOT_SHRINKING:
                    return False
                pending += producer.needs
        self._readable |= seen
        self._stretch.reads.update(dict.fromkeys(inputs))
        return True
