"""The operations that the edits share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import Message
from numpy.typing import NDArray

from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._ir.package import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from tynx_onnx._ir.protos import all_nodes, subgraphs

_Message = TypeVar("_Message", bound=Message)


class Editor:
    """Edits the main graph of a model in place."""

    def __init__(self, model: ModelProto) -> None:
        self.model, self.graph = model, model.graph
        self.producers = {name: node for node in self.graph.node for name in node.output if name}
        nodes = list(all_nodes(self.graph.node))
        graphs = [self.graph, *(graph for node in nodes for graph in subgraphs(node))]
        self.taken = {name for node in nodes for name in node.output}
        for graph in graphs:
            self.taken.update(value.name for value in graph.input)
            self.taken.update(tensor.name for tensor in graph.initializer)

    def fresh(self, name: str) -> str:
        """A name like this one that the model doesn't use."""
        unique, count = name, 0
        while unique in self.taken:
            count += 1
            unique = f"{name}_{count}"
        self.taken.add(unique)
        return unique

    def declare(self, name: str, shape: Iterable[int], dtype: str) -> None:
        """Add an initializer without a payload, for a tensor that the model holds itself."""
        tensor = self.graph.initializer.add(name=name, dims=shape, data_type=dtype_code(dtype))
        if self.model.ir_version < 4:  # Every initializer had to be an input too.
            self.graph.input.append(
                helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            )

    def constant(self, name: str, array: NDArray[Any]) -> str:
        name = self.fresh(name)
        self.declare(name, array.shape, array.dtype.name)
        self.graph.initializer[-1].raw_data = numpy_helper.from_array(array).raw_data
        return name

    def insert(self, before: NodeProto, op_type: str, inputs: list[str], **attributes: Any) -> str:
        """Add a node of one output, and return that output's name."""
        name = self.fresh(f"{op_type.lower()}_for_{before.output[0]}")
        index = next(i for i, node in enumerate(self.graph.node) if node is before)
        self.graph.node.insert(index, helper.make_node(op_type, inputs, [name], name, **attributes))
        self.producers[name] = self.graph.node[index]
        return name

    def forget_shapes(self) -> None:
        """Drop the recorded shapes of inner values, which an edit has made stale."""
        del self.graph.value_info[:]
        for node in all_nodes(self.graph.node):
            for graph in subgraphs(node):
                del graph.value_info[:]

    def prune(self, *, inputs: bool = False) -> None:
        """Remove the nodes and initializers, and optionally the inputs, that no output needs."""
        graph = self.graph
        needed: set[str] = set()
        pending = [value.name for value in graph.output]
        while pending:
            name = pending.pop()
            if name and name not in needed:
                needed.add(name)
                pending += _reads(self.producers[name]) if name in self.producers else ()
        stored = {tensor.name for tensor in graph.initializer}

        def keeps_input(value: ValueInfoProto) -> bool:
            return value.name in needed or not (inputs or value.name in stored)

        retain(graph.node, lambda node: not needed.isdisjoint(node.output))
        retain(graph.initializer, lambda tensor: tensor.name in needed)
        retain(graph.sparse_initializer, lambda tensor: tensor.values.name in needed)
        retain(graph.value_info, lambda value: value.name in needed)
        retain(graph.input, keeps_input)
        self.producers = {name: node for node in graph.node for name in node.output if name}


def _reads(node: NodeProto) -> list[str]:
    inner = list(all_nodes([node]))
    names = [name for each in inner for name in each.input]
    return names + [value.name for each in inner for g in subgraphs(each) for value in g.output]


def retain(
    items: RepeatedCompositeFieldContainer[_Message], keeps: Callable[[_Message], bool]
) -> None:
    """Filter in place. What stays is not copied, so references to it remain good."""
    for index in reversed(range(len(items))):
        if not keeps(items[index]):
            del items[index]
