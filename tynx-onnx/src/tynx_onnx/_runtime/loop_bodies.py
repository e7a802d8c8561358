"""What makes a loop's iterations cheap: less in its body, and runs captured whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import tynx
from tynx import Tensor
from tynx.extend.graph import is_tracing
from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Value, as_tensor
from tynx_onnx._runtime.interpreter import Environment, Instruction
from tynx_onnx._runtime.partition import Stretch
from tynx_onnx._runtime.segment import Segment

if TYPE_CHECKING:
    from tynx_onnx._runtime.runner import Runner

_RUN_LENGTHS = (32, 8, 2)
_MAX_RUN_NODES = 512
"""A longer body is worth a call of its own."""
_WARM_ITERATIONS = 64
"""A loop must have run this often before it is worth tracing runs of it."""


class Makers:
    """The nodes of a body, by their results."""

    def __init__(self, body: OnnxGraph) -> None:
        self._nodes = {name: node for node in body.nodes for name in node.outputs}

    def of(self, name: str, *op_types: str) -> OnnxNode | None:
        """The node that makes this value, if it is of one of these types."""
        node = self._nodes.get(name)
        return node if node and not node.domain and node.op_type in op_types else None

    def source(self, name: str, *types: str) -> str:
        """The value of which this one is a copy, or a cast to one of these types."""
        codes = list(map(dtype_code, types))
        while (node := self.of(name, "Identity", "Cast")) and (
            node.op_type == "Identity" or node.attributes.get("to") in codes
        ):
            name = node.inputs[0]
        return name


def _without_states(body: OnnxGraph, places: Collection[int]) -> tuple[list[str], list[str]]:
    """A Loop body's inputs and outputs, but for the states at these places."""
    inputs = [name for i, name in enumerate(body.inputs) if i - 2 not in places]
    return inputs, [name for i, name in enumerate(body.outputs) if i - 1 not in places]


def without_appends(body: OnnxGraph) -> tuple[OnnxGraph, list[int]]:
    """A Loop's body without the sequences that it only appends to, and their places.

    The items that they were given become the body's last outputs.
    """
    uses = Counter([*(name for node in body.nodes for name in node.needs), *body.outputs])
    makers = Makers(body)
    appends: dict[int, OnnxNode] = {}
    for place, (given, made) in enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False)):
        if (node := makers.of(made, "SequenceInsert")) is None:
            continue
        is_at_the_end = len(node.inputs) >= 2 and not any(node.inputs[2:])
        if is_at_the_end and node.inputs[0] == given and uses[given] == uses[made] == 1:
            appends[place] = node
    if not appends:
        return body, []
    nodes = [node for node in body.nodes if node not in appends.values()]
    inputs, outputs = _without_states(body, appends)
    items = [node.inputs[1] for node in appends.values()]
    return OnnxGraph(nodes, inputs, outputs + items), list(appends)


def without_invariants(body: OnnxGraph, given: Sequence[str]) -> tuple[OnnxGraph, list[int]]:
    """A Loop's body without the states that it only passes on, and their places.

    It reads them from outside instead, by the names in `given`. Weights are often passed so.
    """
    pairs = enumerate(zip(body.inputs[2:], body.outputs[1:], given, strict=False))
    # A copy of a sequence would keep the whole body out of a capture.
    listed = {name for node in body.nodes if "Sequence" in node.op_type for name in node.inputs}
    makers = Makers(body)
    places = [
        place
        for place, (old, new, outer) in pairs
        if outer and old not in listed and makers.source(new) == old
    ]
    if not places:
        return body, []
    copies = [
        OnnxNode("Identity", "", 1, "", (given[i],), (body.inputs[i + 2],), {}) for i in places
    ]
    return OnnxGraph(copies + body.nodes, *_without_states(body, places)), places


Step = Callable[[int, list[Any], list[Any]], list[Value]]
"""The body's inputs, from the number of an iteration in a run, the states and the run's feeds."""


class _Run(Instruction):
    """Some iterations in a row. It gives the states, and what the other outputs collected."""

    def __init__(self, node: OnnxNode, runs: Runs, length: int) -> None:
        super().__init__(node)
        self._body, self._step, self._length = runs.body, runs.step, length
        self._skipped, self._states, self._listed = runs.skipped, runs.states, runs.listed
        self.needs = [*node.inputs, *runs.body.graph.captures]
        self.reads = node.inputs[-1:] if runs.reads_number else ()

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        graph, segment = self._body.graph, self._body.only_segment
        assert segment is not None
        states, feeds, rows = inputs[: self._states], inputs[self._states :], []
        for index in range(self._length):
            given = self._step(index, states, feeds)
            inner = Environment(environment, zip(graph.inputs, given, strict=True))
            segment.block.run(inner)
            results = [inner[name] for name in graph.outputs[self._skipped :]]
            states = results[: self._states]
            rows.append([as_tensor(x, environment.device) for x in results[self._states :]])
        columns = enumerate(map(list, zip(*rows, strict=True)))
        return states + [items if i in self._listed else tynx.stack(items) for i, items in columns]


class Runs:
    """Runs of a short body's iterations, each as one captured call.

    The body's outputs are `skipped` ones, the `states`, and then those that are collected: as a
    list if their place is in `listed`, and otherwise stacked. `number` is the body's name for the
    number of an iteration, which it may read on the host. A run's last input is then the first one.
    """

    def __init__(
        self,
        node: OnnxNode,
        body: Runner,
        step: Step,
        states: int,
        skipped: int = 0,
        listed: Collection[int] = (),
        number: str = "",
    ) -> None:
        self.body, self.step = body, step
        self.states, self.skipped, self.listed = states, skipped, listed
        self._node, self._iterations = node, 0
        self._segments: dict[int, tuple[Segment, OnnxNode]] = {}
        segment, size = body.only_segment, len(body.graph.nodes)
        is_whole = segment is not None and segment.reads.keys() <= {number}
        self.reads_number = segment is not None and bool(segment.reads)
        self._lengths = [n for n in _RUN_LENGTHS if is_whole and n * size <= _MAX_RUN_NODES]

    def note(self, before: Sequence[Any], results: Sequence[Any]) -> None:
        """Learn from one iteration. States that change shape would have runs traced again."""
        if self._lengths:
            self._iterations += 1
            are_tensors = all(isinstance(x, Tensor) for x in results)
            if not are_tensors or any(
                getattr(old, "shape", None) != new.shape
                for old, new in zip(before, results, strict=False)
            ):
                self._iterations = 0

    def length(self, remaining: int) -> int:
        """How many iterations to run at once, or 0."""
        if self._iterations < _WARM_ITERATIONS or is_tracing():
            return 0
        # A body that needs a trace for each number would need one for each run too.
        segment = self.body.only_segment
        if self.reads_number and segment is not None and segment.has_run_eagerly:
            return 0
        return next((length for length in self._lengths if length <= remaining), 0)

    def __call__(self, length: int, inputs: list[Value], environment: Environment) -> list[Any]:
        if length not in self._segments:
            self._segments[length] = self._segment(length, len(inputs))
        segment, node = self._segments[length]
        inner = Environment(environment, zip(node.inputs, inputs, strict=True))
        segment.run(inner)
        results: list[Any] = [inner[name] for name in node.outputs]
        states = zip(inputs[: self.states], results, strict=False)
        if any(getattr(old, "shape", None) != getattr(new, "shape", ()) for old, new in states):
            self._iterations = 0
        return results

    def _segment(self, length: int, inputs: int) -> tuple[Segment, OnnxNode]:
        body, outputs = self.body.only_segment, len(self.body.graph.outputs) - self.skipped
        assert body is not None
        prefix = f"{id(self)}, {length} iterations: "
        node = replace(
            self._node,
            inputs=tuple(f"{prefix}input {i}" for i in range(inputs)),
            outputs=tuple(f"{prefix}output {i}" for i in range(outputs)),
        )
        run = _Run(node, self, length)
        stretch = Stretch([run], dict.fromkeys(run.reads))
        return Segment(stretch, node.outputs, body.tracing, None), node
