"""The importer's own view of a model: sorted nodes, inlined functions, unique names."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tynx_onnx._ir.errors import InvalidModelError
from tynx_onnx._ir.package import AttributeProto, NodeProto, SparseTensorProto, TensorProto


@dataclass(slots=True, eq=False, weakref_slot=True)
class OnnxNode:
    op_type: str
    domain: str
    opset: int
    name: str
    inputs: tuple[str, ...]
    """An omitted input or output is ""."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    """Numbers, strings, lists of them, arrays, and a `OnnxGraph` for a subgraph."""
    proto: NodeProto | None = None

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        return [value for value in self.attributes.values() if type(value) is OnnxGraph]

    @property
    def needs(self) -> list[str]:
        """Every value that it reads, itself or in a subgraph."""
        names = [name for name in self.inputs if name]
        for subgraph in self.subgraphs:
            names += subgraph.captures
        return names

    @property
    def label(self) -> str:
        return self.name or next((name for name in self.outputs if name), self.op_type)

    def __str__(self) -> str:
        return f"node {self.label!r} ({self.op_type})"


@dataclass(slots=True, eq=False)
class OnnxGraph:
    nodes: list[OnnxNode]
    """In an order in which they can run."""
    inputs: list[str]
    outputs: list[str]
    captures: list[str] = field(init=False)
    """What it reads but doesn't define: constants, and values of the graphs around it."""

    def __post_init__(self) -> None:
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.needs), *self.outputs]
        self.captures = [name for name in dict.fromkeys(read) if name not in defined]

    def walk(self) -> Iterator[OnnxNode]:
        """Every node, each after those of its subgraphs."""
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.walk()
            yield node

    def pruned(self, outputs: Iterable[str] | None = None) -> OnnxGraph:
        """The graph with only the nodes that these outputs need."""
        wanted = list(self.outputs if outputs is None else outputs)
        needed = set(wanted)
        kept = []
        for node in reversed(self.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            if node.subgraphs:
                attributes = {
                    key: value.pruned() if type(value) is OnnxGraph else value
                    for key, value in node.attributes.items()
                }
                node = replace(node, attributes=attributes)
            needed.update(node.needs)
            kept.append(node)
        return OnnxGraph(kept[::-1], self.inputs, wanted)


@dataclass(slots=True, eq=False)
class Stored:
    """A tensor that the file holds, as an initializer or in a Constant node."""

    name: str
    """Unique in the model: the name in the file, unless another scope uses that too."""
    shape: tuple[int, ...]
    dtype: str
    tensor: TensorProto | SparseTensorProto
    attribute: AttributeProto | None = None
    """The attribute of the Constant node that it came from."""


def in_dependency_order(nodes: list[OnnxNode], available: Collection[str]) -> list[OnnxNode]:
    """Sort in linear time, moving a node only when it comes after one that needs it."""
    producers = {name: node for node in nodes for name in node.outputs if name}
    ordered: list[OnnxNode] = []
    finished: dict[OnnxNode, bool] = {}
    for root in nodes:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, iter(root.needs))]
        while stack:
            node, needs = stack[-1]
            for name in needs:
                producer = producers.get(name)
                if producer is None:
                    if name not in available:
                        raise InvalidModelError(f"{node} reads {name!r}, which nothing defines")
                elif producer not in finished:
                    finished[producer] = False
                    stack.append((producer, iter(producer.needs)))
                    break
                elif not finished[producer]:
                    path = [entry[0] for entry in stack]
                    cycle = ", ".join(map(str, path[path.index(producer) :][:8]))
                    raise InvalidModelError(f"the graph has a cycle, through {cycle}")
            else:
                stack.pop()
                finished[node] = True
                ordered.append(node)
    return ordered
