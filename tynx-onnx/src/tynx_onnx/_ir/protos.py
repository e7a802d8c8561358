"""Small operations on ONNX's protobuf messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

from tynx_onnx._ir.package import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    numpy_helper,
)

_PAYLOAD_FIELDS = (
    "raw_data",
    "float_data",
    "int32_data",
    "string_data",
    "int64_data",
    "double_data",
    "uint64_data",
    "external_data",
    "data_location",
)


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def is_detached(tensor: TensorProto) -> bool:
    """Whether the payload is elsewhere: in external data, or cut out when the file was read."""
    return bool(tensor.external_data) or tensor.data_location == TensorProto.EXTERNAL


def clear_payload(tensor: TensorProto) -> None:
    for field in _PAYLOAD_FIELDS:
        tensor.ClearField(field)


def set_payload(tensor: TensorProto, array: NDArray[Any]) -> None:
    """Replace the tensor's elements, and keep its name and documentation."""
    clear_payload(tensor)
    tensor.ClearField("dims")
    tensor.MergeFrom(numpy_helper.from_array(array))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor of the graph, its subgraphs and the model's functions."""
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    nodes = [node for body in bodies for node in all_nodes(body)]
    sparse: list[SparseTensorProto] = []
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        yield from attribute.tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
