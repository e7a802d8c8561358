"""Separates weights that an exporter merged only because their values were equal.

In an untrained model every bias is zero and every norm's scale is one. PyTorch's exporters store
each such tensor once, and training would then tie layers that have nothing to do with each other.
"""

from __future__ import annotations

from collections import defaultdict

from onnx import NodeProto, TensorProto

from tynx_onnx._dtypes import FLOATS, dtype_code
from tynx_onnx._editing.editor import Editor, retain
from tynx_onnx._file.protos import set_payload
from tynx_onnx._file.read import ModelFile

_FLOAT_CODES = {dtype_code(name) for name in FLOATS}
_LEAVES = ("weight", "bias", "running_mean", "running_var")


def untie(file: ModelFile) -> None:
    graph = file.proto.graph
    readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    shared = [
        tensor
        for tensor in graph.initializer
        if tensor.data_type in _FLOAT_CODES and len(tensor.dims) == 1
        if len(readers[tensor.name]) > 1 and _may_be_merged(file, tensor, readers[tensor.name])
    ]
    if not shared:
        return
    editor = Editor(file.proto)
    replaced = set()
    for tensor in shared:
        values = file.read(tensor, tensor.name)
        if not values.size or not (values == values[0]).all():
            continue
        aliases = [node for node, _ in readers[tensor.name] if _is_alias(node)]
        others = [use for use in readers[tensor.name] if not _is_alias(use[0])]
        names = [node.output[0] for node in aliases]
        replaced.update(names)
        for node, position in others[1:]:
            # An exporter's kind of name, so that it is made readable as theirs are.
            node.input[position] = name = editor.fresh(f"val_untied_{len(graph.initializer)}")
            names.append(name)
        for name in names:
            editor.declare(name, values.shape, values.dtype.name)
            set_payload(graph.initializer[-1], values)
    retain(graph.node, lambda node: replaced.isdisjoint(node.output))


def _is_alias(node: NodeProto) -> bool:
    return node.op_type == "Identity" and len(node.output) == 1 and "." in str(node.output[0])


def _may_be_merged(file: ModelFile, tensor: TensorProto, uses: list[tuple[NodeProto, int]]) -> bool:
    is_statistic = any(node.op_type == "BatchNormalization" and at > 2 for node, at in uses)
    is_layer_weight = str(tensor.name).rpartition(".")[2] in _LEAVES
    is_exported = file.proto.producer_name == "pytorch" or any(_is_alias(node) for node, _ in uses)
    return is_statistic or (is_exported and is_layer_weight)
