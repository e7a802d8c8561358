"""A graph made runnable: each node bound to its lowering, and each stretch captured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from tynx.extend import as_device
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding import registry
from tynx_onnx._runtime import control_flow
from tynx_onnx._runtime.expansion import ExpansionInstruction
from tynx_onnx._runtime.interpreter import Environment, Instruction, OperatorInstruction, Weights
from tynx_onnx._runtime.partition import Stretch, derived_from_shapes, partition
from tynx_onnx._runtime.rounding import with_exact_rounding, without_expressions
from tynx_onnx._runtime.segment import Segment, Tracing
from tynx_onnx._runtime.subgraphs import SubgraphInstruction

# Expecting these to vary saves the second trace that finding it out would cost.
_DATA_DEPENDENT_AXIS = {"NonZero": 1, "NonMaxSuppression": 0}


class Runner:
    """A graph as a function of its inputs, and of the values it captures from enclosing graphs.

    `for_caller` says that its outputs leave the model, and so may take their own dtypes at once.
    """

    def __init__(self, graph: OnnxGraph, planner: Planner, for_caller: bool = False) -> None:
        self.graph, self.weights = graph, planner.weights
        self.stages: list[Segment | Instruction] = []
        self._dead: list[list[str]] = []
        instructions = [planner.instruction(node) for node in graph.nodes]
        instructions = with_exact_rounding(instructions, planner.from_shapes)
        live, final = set(graph.outputs), set(graph.outputs if for_caller else ())
        parts = partition(
            instructions, graph.outputs, self.weights, planner.from_shapes, planner.opaque
        )
        whole = graph if len(parts) == 1 else None
        for part in reversed(parts):
            stage = (
                Segment(part, live, planner.tracing, whole, final)
                if isinstance(part, Stretch)
                else part
            )
            self._dead.append([name for name in {*stage.needs, *stage.outputs} if name not in live])
            live.difference_update(stage.outputs)
            live.update(stage.needs)
            final = final.difference(stage.needs)
            self.stages.append(stage)
        self.stages.reverse()
        self._dead.reverse()
        only = self.only_segment
        is_alike = only is not None and (only.needs, only.outputs) == (graph.inputs, graph.outputs)
        self.direct = only if is_alike else None
        """The one segment, if it takes just the graph's inputs and gives its outputs."""

    @property
    def only_segment(self) -> Segment | None:
        """The one stage, if the whole graph is captured as one."""
        stage = self.stages[0] if len(self.stages) == 1 else None
        return stage if isinstance(stage, Segment) else None

    def __call__(self, inputs: Sequence[Value], outer: Environment | None = None) -> list[Value]:
        if self.direct is not None and (results := self.direct.replay_tensors(inputs)) is not None:
            return [*results]
        values = zip(self.graph.inputs, inputs, strict=True)
        environment = Environment(self.weights if outer is None else outer, values)
        for stage, dead in zip(self.stages, self._dead, strict=True):
            stage.run(environment)
            for name in dead:
                environment.pop(name, None)
        return [environment[name] for name in self.graph.outputs]


class Planner:
    """What the runners of one model's graphs share.

    `dynamic_axes` gives, for an input, the axes that will vary, with their names in the file.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        weights: Weights,
        simplify: bool = True,
        dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
        precision: str = "float32",
    ) -> None:
        self.weights = weights
        is_cpu = as_device(weights.device).type == "cpu"
        self._widens_halves = simplify and (is_cpu or bool(weights.computed))
        self.from_shapes = derived_from_shapes(graph, weights.static)
        # A cut is not worth its cost if only the batch varies, as hardly any such size reads it.
        varies = any(any(axes) for axes in (dynamic_axes or {}).values())
        self.opaque = without_expressions(graph, self.from_shapes, weights) if varies else set()
        self.tracing = Tracing(
            weights, self.from_shapes - self.opaque, simplify, dynamic_axes or {}, precision
        )

    def runner(self, graph: OnnxGraph) -> Runner:
        return Runner(graph, self)

    def instruction(self, node: OnnxNode) -> Instruction:
        lowering = registry.find(node.domain, node.op_type, node.opset)
        if lowering is not None and node.subgraphs and not lowering.by_user:
            return SubgraphInstruction(node, lowering, self.runner)
        if lowering is not None:
            if lowering.by_user:  # It may read any tensor.
                self.tracing.is_frozen = False
            if node.op_type in _DATA_DEPENDENT_AXIS and node.outputs:
                axis = _DATA_DEPENDENT_AXIS[node.op_type]
                self.tracing.expect(node.outputs[0], False, {axis: node.outputs[0]})
            return OperatorInstruction(node, lowering, self._widens_halves)
        if control_flow.handles(node):
            return control_flow.OPERATORS[node.op_type](node, self.runner)
        simplify, precision = self.tracing.simplify, self.tracing.precision
        return ExpansionInstruction(node, partial(plan, simplify=simplify, precision=precision))


def plan(
    graph: OnnxGraph,
    weights: Weights,
    simplify: bool = True,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    precision: str = "float32",
) -> Runner:
    return Planner(graph, weights, simplify, dynamic_axes, precision).runner(graph)
