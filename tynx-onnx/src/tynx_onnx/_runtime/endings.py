"""The last nodes of a classifier, which only dress its results as strings and dicts.

Run on the arrays that the rest gives, they leave the rest to be replayed in one call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tynx_onnx._ir.errors import located
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Known, Value
from tynx_onnx._operators._binding import registry
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import ML

_LOOKUPS = ("CategoryMapper", "LabelEncoder", "ZipMap")
_Replay = Callable[[list[Any]], list[Any] | None]


class Ending:
    """`front` is the rest of the graph. Call this with its results."""

    def __init__(self, graph: OnnxGraph, steps: dict[OnnxNode, Callable[[Any], Any]]) -> None:
        made = {node.outputs[0] for node in steps}
        wanted = dict.fromkeys([*graph.outputs, *(node.inputs[0] for node in steps)])
        nodes = [node for node in graph.nodes if node not in steps]
        self.front = OnnxGraph(nodes, graph.inputs, [name for name in wanted if name not in made])
        places = [*self.front.outputs, *(node.outputs[0] for node in steps)]
        self._steps = [(node, step, places.index(node.inputs[0])) for node, step in steps.items()]
        self._outputs = list(map(places.index, graph.outputs))

    def __call__(self, arrays: list[Any]) -> list[Any]:
        arrays = [*arrays]
        for node, step, source in self._steps:
            try:
                arrays.append(step(arrays[source]))
            except Exception as error:
                raise located(error, str(node)) from error
        return [arrays[place] for place in self._outputs]

    def after(self, replay: _Replay) -> _Replay:
        return lambda arrays: None if (results := replay(arrays)) is None else self(results)


def ending_of(graph: OnnxGraph, values: Mapping[str, Value], device: str) -> Ending | None:
    steps: dict[OnnxNode, Callable[[Any], Any]] = {}
    if not any(node.domain == ML for node in graph.nodes):
        return None
    made: set[str] = set()
    for node in graph.nodes:
        is_downstream = not made.isdisjoint(node.needs)
        step = _look_up(node, device) or (_pass_on(node, values) if is_downstream else None)
        if step is not None:
            steps[node] = step
            made.update(node.outputs)
        elif is_downstream:
            return None
    return Ending(graph, steps) if steps and len(steps) < len(graph.nodes) else None


def _look_up(node: OnnxNode, device: str) -> Callable[[Any], Any] | None:
    lowering = registry.find(node.domain, node.op_type, node.opset)
    if node.domain != ML or node.op_type not in _LOOKUPS or lowering is None or lowering.by_user:
        return None
    if len(node.outputs) != 1:
        return None
    function, attributes = lowering.function, node.attributes
    if node.op_type == "ZipMap":
        return lambda x: function(x, **attributes).array.tolist()
    return lambda x: function(Context(node, device, [Known(x)]), x, **attributes)


def _pass_on(node: OnnxNode, values: Mapping[str, Value]) -> Callable[[Any], Any] | None:
    if node.domain or len(node.outputs) != 1:
        return None
    if node.op_type == "Identity":
        return lambda x: x.copy()
    shape = values.get(node.inputs[-1])
    if node.op_type == "Reshape" and isinstance(shape, Known) and shape.array.all():
        sizes = shape.array.tolist()
        return lambda x: x.reshape(sizes).copy()
    return None
