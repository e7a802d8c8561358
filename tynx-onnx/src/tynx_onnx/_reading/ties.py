"""Restores which weights are shared, where PyTorch's exporters changed that.

It makes no difference to inference, but training would tie layers that have nothing to do with
each other, and let one weight drift apart into two.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from operator import is_not
from typing import TypeAlias

import numpy as np

from tynx_onnx._ir.dtypes import FLOATS, dtype_code
from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.package import NodeProto, TensorProto, helper
from tynx_onnx._ir.protos import set_payload
from tynx_onnx._reading.read import ModelFile

_Readers: TypeAlias = dict[str, list[tuple[NodeProto, int]]]

_FLOAT_CODES = {dtype_code(name) for name in FLOATS}
_LEAVES = ("weight", "bias", "running_mean", "running_var")


def restore_ties(file: ModelFile) -> None:
    readers: _Readers = defaultdict(list)
    for node in file.proto.graph.node:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    if file.proto.producer_name == "pytorch":
        _retie_embeddings(file, readers)
    _untie_uniform_vectors(file, readers)


def _retie_embeddings(file: ModelFile, readers: _Readers) -> None:
    """An output layer that shares the embedding is exported as a transposed copy of it."""
    graph = file.proto.graph
    matrices = [t for t in graph.initializer if t.data_type in _FLOAT_CODES and len(t.dims) == 2]
    inputs = {value.name for value in graph.input}
    for table in matrices:
        if not any(node.op_type == "Gather" and at == 0 for node, at in readers[table.name]):
            continue
        for copy in matrices:
            uses = readers[copy.name]
            if (
                list(copy.dims) == list(table.dims)[::-1]
                and copy.name.startswith(("onnx::MatMul_", "val_"))
                and copy.name not in inputs
                and [node.op_type for node, _ in uses] == ["MatMul"]
                and np.array_equal(file.read(copy, copy.name), file.read(table, table.name).T)
            ):
                transpose = helper.make_node("Transpose", [table.name], [copy.name], perm=[1, 0])
                graph.node.insert(0, transpose)
                retain(graph.initializer, partial(is_not, copy))
                uses.clear()


def _untie_uniform_vectors(file: ModelFile, readers: _Readers) -> None:
    """Untrained biases are all zero and norms' scales all one, and each is stored only once.

    Saved states know the copies by the names that this gives, so it stays as it is, and
    `_training/merged.py` corrects it in both directions.
    """
    graph = file.proto.graph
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
