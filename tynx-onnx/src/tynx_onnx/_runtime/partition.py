"""Cuts a graph into the stretches that can each be captured as one call.

A cut falls around an instruction that must run eagerly, and before one that needs on the host a
value that the same stretch computes from data. Reading a stretch's own inputs needs no cut: they
are read before it starts, and the capture is specialised to them. A capture takes no sequence, so
what reads one that the stretch doesn't make runs on its own, before the stretch if it can.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._runtime.interpreter import Instruction, Weights

_SHAPE_ONLY = ("Shape", "Size")
_OF_A_SEQUENCE = frozenset(
    {"ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength"}
)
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
    instructions: list[Instruction] = field(default_factory=list)
    reads: dict[str, None] = field(default_factory=dict)
    """The values from outside it that it needs on the host."""


def is_pure(node: OnnxNode) -> bool:
    return not node.domain and node.op_type not in _RANDOM and not node.subgraphs


def derived_from_shapes(graph: OnnxGraph, static: Collection[str]) -> set[str]:
    """The values, in any scope, that follow from shapes and small constants alone."""
    derived = set(static)

    def visit(scope: OnnxGraph) -> None:
        for node in scope.nodes:
            for subgraph in node.subgraphs:
                visit(subgraph)
            if is_pure(node) and (node.op_type in _SHAPE_ONLY or derived.issuperset(node.needs)):
                derived.update(node.outputs)

    visit(graph)
    return derived


def partition(
    instructions: Sequence[Instruction],
    outputs: Sequence[str],
    weights: Weights,
    from_shapes: set[str],
    opaque: set[str],
) -> list[Stretch | Instruction]:
    """`opaque` are those of `from_shapes` that are read as data is."""
    cutter = _Cutter(weights, from_shapes, opaque)
    for instruction in instructions:
        cutter.add(instruction)
    cutter.pull(outputs)
    cutter.cut()
    return cutter.stages


class _Cutter:
    def __init__(self, weights: Weights, from_shapes: set[str], opaque: set[str]) -> None:
        self.stages: list[Stretch | Instruction] = []
        self._weights, self._from_shapes, self._opaque = weights, from_shapes, opaque
        self._stretch = Stretch()
        self._producers: dict[str, Instruction] = {}
        self._readable: set[str] = set()
        # What reads weights alone goes into each stretch that uses it, where capture caches it.
        self._floating: dict[str, Instruction] = {}

    def add(self, instruction: Instruction) -> None:
        if instruction.eager:
            self.pull(instruction.needs)
            self.cut()
            self.stages.append(instruction)
        elif self._reads_outer_sequence(instruction.node):
            self.pull(instruction.needs)
            if not self._producers.keys().isdisjoint(instruction.needs):
                self.cut()
            self.stages.append(instruction)
        elif (
            is_pure(instruction.node)
            and all(name in self._weights or name in self._floating for name in instruction.needs)
            and self._from_shapes.issuperset(instruction.reads)
        ):
            self._floating.update(dict.fromkeys(instruction.outputs, instruction))
        else:
            self.pull(instruction.reads)
            if not self._arrange_reads(instruction.reads):
                self.cut()
                self.pull(name for name in instruction.reads if name in self._from_shapes)
                self._arrange_reads(instruction.reads)
            self.pull(name for name in instruction.needs if name not in self._stretch.reads)
            self._append(instruction)

    def _reads_outer_sequence(self, node: OnnxNode) -> bool:
        if node.domain or node.op_type not in _OF_A_SEQUENCE:
            return False
        return node.inputs[0] not in self._producers and node.inputs[0] not in self._floating

    def cut(self) -> None:
        if self._stretch.instructions:
            self.stages.append(self._stretch)
        self._stretch, self._producers, self._readable = Stretch(), {}, set()

    def pull(self, names: Iterable[str]) -> None:
        """Append the floating instructions that these values need."""
        pending = list(names)
        while pending:
            instruction = self._floating.get(pending[-1])
            if instruction is None or pending[-1] in self._producers:
                pending.pop()
                continue
            missing = [
                n for n in instruction.needs if n in self._floating and n not in self._producers
            ]
            if missing:
                pending += missing
            else:
                self._append(instruction)

    def _append(self, instruction: Instruction) -> None:
        self._stretch.instructions.append(instruction)
        self._producers.update(dict.fromkeys(instruction.outputs, instruction))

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
            elif not is_pure(producer.node) or name in self._opaque:
                return False
            elif producer.node.op_type not in _SHAPE_ONLY:
                if name not in self._from_shapes and producer.node.op_type not in _NOT_SHRINKING:
                    return False
                pending += producer.needs
        self._readable |= seen
        self._stretch.reads.update(dict.fromkeys(inputs))
        return True
