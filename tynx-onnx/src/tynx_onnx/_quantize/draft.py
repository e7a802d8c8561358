"""The model that is being quantised: a light protobuf, with its constants as arrays beside it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner

from tynx_onnx._ir.dtypes import array_dtype_name
from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.graph import OnnxNode, in_dependency_order
from tynx_onnx._ir.protos import all_nodes, all_tensors, copy_of, set_payload, subgraphs
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._reading.write import write_model
from tynx_onnx._runtime.session import Session

Array: TypeAlias = NDArray[Any]

_STANDARD = ("", "ai.onnx")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def is_op(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in _STANDARD


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def input_at(node: NodeProto, position: int) -> str:
    return str(node.input[position]) if position < len(node.input) else ""


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in _STANDARD), 1)


class Draft:
    """Its nodes are sorted, its functions inlined, and every float weight is in `arrays`."""

    def __init__(self, file: ModelFile) -> None:
        proto, self.label = file.proto, file.label
        self.arrays = {t.name: file.read(t, t.name) for t in proto.graph.initializer}
        del proto.graph.initializer[:]
        for tensor in all_tensors(proto):
            file.embed(tensor)
        if proto.ir_version < 4:  # Every initializer had to be an input too.
            retain(proto.graph.input, lambda value: value.name not in self.arrays)
            proto.ir_version = 4
        self.proto = inliner.inline_local_functions(proto) if proto.functions else proto
        self.graph, self.opset = self.proto.graph, opset_of(proto)
        self._editor = Editor(self.proto)
        self._editor.taken.update(self.arrays)
        self._editor.forget_shapes()
        for graph in reversed(list(self.graphs())):
            self._hoist_weights(graph, file)
        self._sort()
        self.outputs = [value.name for value in self.graph.output]

    def graphs(self) -> Iterator[GraphProto]:
        yield self.graph
        yield from (graph for node in all_nodes(self.graph.node) for graph in subgraphs(node))

    def _hoist_weights(self, graph: GraphProto, file: ModelFile) -> None:
        found = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if is_op(node, "Constant") and (value := attribute(node, "value", None)) is not None:
                found[node.output[0]] = value
        interface = {value.name for value in (*graph.input, *graph.output)}
        names = {}
        for name, tensor in found.items():
            if tensor.data_type in _FLOATS and tensor.dims and name not in interface:
                # Two branches may each have a weight of one name.
                names[name] = name if graph is self.graph else self.fresh(name)
                self.arrays[names[name]] = file.read(tensor, name)
        retain(graph.initializer, lambda tensor: tensor.name not in names)
        retain(graph.node, lambda node: names.keys().isdisjoint(node.output))
        for node in all_nodes(graph.node):
            node.input[:] = [names.get(name, name) for name in node.input]

    def _sort(self) -> None:
        made = {name for node in self.graph.node for name in node.output if name}

        def sortable(node: NodeProto) -> OnnxNode:
            inner = [name for each in list(all_nodes([node]))[1:] for name in each.input]
            needs = [*node.input, *(name for name in inner if name not in node.output)]
            inputs = tuple(name for name in needs if name in made)
            return OnnxNode(node.op_type, "", 0, node.name, inputs, tuple(node.output), {}, node)

        ordered = in_dependency_order(list(map(sortable, self.graph.node)), ())
        set_nodes(self.graph, [node.proto for node in ordered if node.proto])

    def fresh(self, name: str) -> str:
        return self._editor.fresh(name)

    def store(self, name: str, array: Array) -> str:
        """Add a constant under a name like this one, and return that."""
        name = self.fresh(name)
        self.arrays[name] = array
        return name

    def readers(self) -> defaultdict[str, list[NodeProto]]:
        readers = defaultdict(list)
        for node in all_nodes(self.graph.node):
            for name in filter(None, node.input):
                readers[name].append(node)
        return readers

    def session(
        self,
        backend: str | None,
        outputs: Sequence[str] = (),
        nodes: Iterable[NodeProto] | None = None,
        inputs: Iterable[ValueInfoProto] = (),
    ) -> Session:
        """The model ready to run, perhaps with other outputs, other nodes and further inputs."""
        model = copy_of(self.proto)
        model.graph.input.extend(inputs)
        if nodes is not None:
            set_nodes(model.graph, nodes)
        if outputs:
            del model.graph.output[:]
            model.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
        for tensor in self._declare_constants(model):
            set_payload(tensor, self.arrays[tensor.name])
        return Session(model, backend=backend)

    def write(self, path: str | os.PathLike[str]) -> None:
        model = copy_of(self.proto)
        tensors = self._declare_constants(model)
        write_model(model, [(t, partial(self.arrays.__getitem__, t.name)) for t in tensors], path)

    def _declare_constants(self, model: ModelProto) -> list[TensorProto]:
        """Declare those that `model` needs, and drop its nodes that nothing needs."""
        editor = Editor(model)
        for name, array in self.arrays.items():
            editor.declare(name, array.shape, array_dtype_name(array.dtype))
        editor.prune()
        return list(model.graph.initializer)
