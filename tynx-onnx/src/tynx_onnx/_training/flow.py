"""Where values and gradients flow in a graph, as the lowerings and ONNX's types imply."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from tynx_onnx._ir import schemas
from tynx_onnx._ir.dtypes import FLOATS, dtype_code
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._operators._binding import registry
from tynx_onnx._runtime import control_flow

_FLOAT_CODES = {dtype_code(name) for name in FLOATS} | {"FLOAT", "FLOAT16", "DOUBLE"}
_STRAIGHT_THROUGH = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")
# These take only a shape or a dtype from the input at this position.
_SHAPE_ONLY = {
    ("Shape", 0),
    ("Size", 0),
    ("CastLike", 1),
    ("EyeLike", 0),
    ("RandomNormalLike", 0),
    ("RandomUniformLike", 0),
}


class Edge(NamedTuple):
    """The elements of `target` depend on those of `source`."""

    source: str
    target: str
    node: OnnxNode
    position: int | None
    """Which input of the node it is. None where control flow only hands a value on."""
    differentiable: bool


class Flow:
    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        self.leaving: dict[str, list[Edge]] = defaultdict(list)
        self.entering: dict[str, list[Edge]] = defaultdict(list)
        for node in graph.walk():
            for edge in _edges(node):
                if edge.source and edge.target:
                    self.leaving[edge.source].append(edge)
                    self.entering[edge.target].append(edge)

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These values, and all that depend on them."""
        found = set(names)
        pending = list(found)
        while pending:
            for edge in self.leaving[pending.pop()]:
                if edge.target not in found:
                    found.add(edge.target)
                    pending.append(edge.target)
        return found

    def reach(self, follows: Callable[[Edge], bool]) -> dict[str, int]:
        """For each value, a bit for each graph output that it reaches along such edges."""
        reached: dict[str, int] = defaultdict(int)
        for bit, name in enumerate(self.graph.outputs):
            reached[name] |= 1 << bit
        # Edges are in running order, so a backward sweep settles all but what a loop carries.
        edges = [edge for edges in self.entering.values() for edge in edges if follows(edge)][::-1]
        changed = True
        while changed:
            changed = False
            for edge in edges:
                if reached[edge.target] & ~reached[edge.source]:
                    reached[edge.source] |= reached[edge.target]
                    changed = True
        return reached

    def blockers(self, output: str) -> dict[str, OnnxNode]:
        """For each value that `output` depends on without a gradient, a node that stops it."""
        clear, pending, stopped = {output}, [output], []
        while pending:
            for edge in self.entering[pending.pop()]:
                if not edge.differentiable:
                    stopped.append((edge.source, edge.node))
                elif edge.source not in clear:
                    clear.add(edge.source)
                    pending.append(edge.source)
        blocked: dict[str, OnnxNode] = {}
        while stopped:
            name, node = stopped.pop()
            if name not in clear and name not in blocked:
                blocked[name] = node
                stopped += [(edge.source, node) for edge in self.entering[name]]
        return blocked


def _edges(node: OnnxNode) -> Iterator[Edge]:
    lowering = registry.find(node.domain, node.op_type, node.opset)
    if lowering is None and control_flow.handles(node):
        yield from _control_edges(node)
        return
    for index, target in enumerate(node.outputs):
        is_float = _may_be_float(node.domain, node.op_type, node.opset, index)
        if node.op_type == "Cast":
            is_float = node.attributes.get("to") in _FLOAT_CODES
        if node.op_type == "DynamicQuantizeLinear":
            is_float = index == 0  # Its scale is measured, not differentiated.
        for position, source in enumerate(node.inputs):
            if (node.op_type, position) not in _SHAPE_ONLY:
                passes = lowering is None or lowering.passes_gradient(position)
                yield Edge(source, target, node, position, is_float and passes)


@lru_cache(maxsize=4096)
def _may_be_float(domain: str, op_type: str, opset: int, output: int) -> bool:
    schema = schemas.find(domain, op_type, opset)
    if schema is None or not schema.outputs or op_type in _STRAIGHT_THROUGH:
        return True
    types = schema.outputs[min(output, len(schema.outputs) - 1)].types
    return any("float" in kind or "double" in kind for kind in types)


def _control_edges(node: OnnxNode) -> Iterator[Edge]:
    links: list[tuple[str, str]] = []
    deciding: list[str] = []
    if node.op_type == "If":
        deciding = [node.inputs[0]]
        for branch in node.subgraphs:
            links += zip(branch.outputs, node.outputs, strict=False)
    else:
        body = node.attributes["body"]
        outer, inner, results, carried = node.inputs, body.inputs, body.outputs, 0
        if node.op_type == "Loop":
            deciding = [*outer[:2], results[0]]
            outer, inner, results = outer[2:], inner[2:], results[1:]
            carried = len(outer)
        elif node.op_type == "Scan":
            outer = outer[node.opset < 9 :]
            carried = len(outer) - node.attributes["num_scan_inputs"]
        links += zip(outer, inner, strict=False)
        links += zip(results[:carried], inner, strict=False)
        links += zip(results, node.outputs, strict=False)
    for source, target in links:
        yield Edge(source, target, node, None, True)
    for source in deciding:
        for target in node.outputs:
            yield Edge(source, target, node, 0, False)
