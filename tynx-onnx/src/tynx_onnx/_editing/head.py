"""Replaces a classifier's last layer with a new one, for another number of classes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.protos import all_nodes

_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose")
# What may stand between the last layer and the output without caring how many classes there are.
_AFTER_LAYER = frozenset(
    {"AveragePool", "Cast", "Dropout", "Flatten", "GlobalAveragePool", "GlobalMaxPool", "Identity"}
    | {"LogSoftmax", "ReduceMean", "Relu", "Reshape", "Resize", "Sigmoid", "Softmax", "Squeeze"}
    | {"Tanh", "Transpose", "Unsqueeze", "ArgMax", "Softplus"}
)


class NewWeight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    bound: Any
    """It starts uniform within this of `centre`, as a PyTorch layer does. Both may be arrays."""
    centre: Any = 0.0


def replace_head(
    model: ModelProto,
    output: str,
    classes: int,
    constant: Callable[[str], NDArray[Any] | None],
    names: Mapping[str, str],
    wanted: Mapping[str, str],
) -> list[NewWeight]:
    """`constant` gives the value of a tensor that doesn't depend on the inputs, or else None."""
    editor = Editor(model)
    layer, after, bias_site = _find_head(editor, output, constant)
    weight = constant(layer.input[1])
    assert weight is not None
    attributes = {attribute.name: attribute.i for attribute in layer.attribute}
    if attributes.get("group", 1) != 1 or ("Conv" not in layer.op_type and weight.ndim != 2):
        raise ValueError(f"cannot replace {_label(layer)}: it is not a plain linear layer")
    axis = 0 if layer.op_type == "Conv" or attributes.get("transB") else 1
    old_classes = weight.shape[axis]
    bound = 1 / math.sqrt(max(weight.size // max(old_classes, 1), 1))

    shapes = [(layer, 1, (*weight.shape[:axis], classes, *weight.shape[axis + 1 :]))]
    if bias_site is not None:
        node, position = bias_site
        bias = constant(node.input[position])
        assert bias is not None
        sizes = list(bias.shape) if bias.size == old_classes and bias.ndim else [old_classes]
        unit_axis = max(len(sizes) - 1 - (weight.ndim - 2), 0)
        sizes[sizes.index(old_classes) if old_classes > 1 else unit_axis] = classes
        shapes.append((node, position, tuple(sizes)))
    for node in after:
        _resize_target(editor, node, old_classes, classes, constant)

    _relabel_outputs(model, layer, old_classes, classes)
    dtype = weight.dtype.name
    sites = [(node, at, NewWeight("", shape, dtype, bound)) for node, at, shape in shapes]
    return renew(model, sites, names, wanted)


def renew(
    model: ModelProto,
    sites: Sequence[tuple[NodeProto, int, NewWeight]],
    names: Mapping[str, str],
    wanted: Mapping[str, str],
) -> list[NewWeight]:
    """Declare new weights at these inputs. They take the old ones' names, where those are free."""
    old_names = [node.input[position] for node, position, _ in sites]
    for node, position, _ in sites:
        node.input[position] = ""
    Editor(model).prune()
    editor = Editor(model)
    created: dict[str, NewWeight] = {}
    for (node, position, new), old in zip(sites, old_names, strict=True):
        if old not in created:  # Scales may share one layer.
            leaf = "weight" if node.op_type in _LAYERS and position == 1 else "bias"
            is_free = old in names and old not in editor.taken
            name = editor.fresh(old if is_free else wanted.get(leaf, f"head.{leaf}"))
            editor.declare(name, new.shape, new.dtype)
            created[old] = new._replace(name=name)
        node.input[position] = created[old].name
    editor.forget_shapes()
    # Class names that an exporter recorded describe the old head.
    retain(model.metadata_props, lambda entry: entry.key not in ("names", "labels", "id2label"))
    return list(created.values())


def _label(node: NodeProto) -> str:
    return f"node {node.name or node.output[0]!r} ({node.op_type})"


def _find_head(
    editor: Editor, output: str, constant: Callable[[str], NDArray[Any] | None]
) -> tuple[NodeProto, list[NodeProto], tuple[NodeProto, int] | None]:
    """The last layer, the nodes after it, and the node and position at which its bias enters."""
    after: list[NodeProto] = []
    bias_site = None
    node = editor.producers.get(output)
    while node is not None:
        if node.op_type in _LAYERS and constant(node.input[1]) is not None:
            if len(node.input) > 2 and node.input[2]:
                if bias_site is not None or constant(node.input[2]) is None:
                    break
                bias_site = (node, 2)
            return node, after, bias_site
        source = 0
        if node.op_type in ("Add", "Mul", "Div"):
            operands = [constant(name) for name in node.input]
            source = int(operands[0] is not None)
            operand = operands[1 - source]
            if operand is None or (operand.size > 1 and (node.op_type != "Add" or bias_site)):
                break
            if node.op_type == "Add" and bias_site is None:
                bias_site = (node, 1 - source)
        elif node.op_type not in _AFTER_LAYER:
            break
        after.append(node)
        node = editor.producers.get(node.input[source])
    found = "an input" if node is None else _label(node)
    raise ValueError(
        f"expected {output!r} to come from a Gemm, MatMul or Conv with weights, but found {found}; "
        "take the features with outputs=[...], and add a layer of your own"
    )


def _resize_target(
    editor: Editor,
    node: NodeProto,
    old: int,
    new: int,
    constant: Callable[[str], NDArray[Any] | None],
) -> None:
    position = {"Reshape": 1, "Resize": 3}.get(node.op_type, len(node.input))
    if position >= len(node.input) or not node.input[position]:
        return
    # A target with a dynamic batch is joined from pieces, of which one holds the class count.
    joined = editor.producers.get(node.input[position])
    sites = [(node, position)]
    if joined is not None and joined.op_type == "Concat" and constant(joined.output[0]) is None:
        sites = [(joined, index) for index in range(1, len(joined.input))]
    for holder, index in sites:
        sizes = constant(holder.input[index])
        matches = np.flatnonzero(sizes == old) if sizes is not None else np.empty(0, int)
        if sizes is not None and matches.size:
            changed = sizes.copy()
            skips_batch = matches.size > 1 and matches[0] == 0 and holder is node
            changed[matches[int(skips_batch)]] = new
            holder.input[index] = editor.constant("head_shape", changed)
            return


def _relabel_outputs(model: ModelProto, layer: NodeProto, old: int, new: int) -> None:
    readers: dict[str, list[NodeProto]] = {}
    for node in model.graph.node:
        for name in {name for inner in all_nodes([node]) for name in inner.input}:
            readers.setdefault(name, []).append(node)
    changed, pending = set(layer.output), list(layer.output)
    while pending:
        for node in readers.get(pending.pop(), ()):
            if node.op_type not in ("ArgMax", "TopK"):
                pending += set(node.output) - changed
                changed.update(node.output)
    for value in model.graph.output:
        sizes = list(value.type.tensor_type.shape.dim) if value.name in changed else []
        # Channels come second after a convolution, and last after a linear layer.
        ordered = sizes[1:] + sizes[:1] if "Conv" in layer.op_type else sizes[::-1]
        if match := [size for size in ordered if size.dim_value == old]:
            match[0].dim_value = new
