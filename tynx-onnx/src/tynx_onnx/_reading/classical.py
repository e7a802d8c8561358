"""Rewrites the models of `ai.onnx.ml` into equal ones that train, or that capture whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tynx_onnx._ir.package import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from tynx_onnx._ir.protos import all_nodes

_ML = "ai.onnx.ml"
_INTEGER_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_Namer = Callable[[str], str]


def expose_linear_weights(model: ModelProto) -> None:
    """Move each linear model's weights from its attributes to initializers, where they can train.

    The node stays, with the identity as its weights, to choose labels and transform the scores.
    """
    _rewrite(model, _with_exposed_weights)


def look_up_labels_last(model: ModelProto) -> None:
    """Have classifiers choose numbers, since a capture cannot hold the strings that they mean."""
    _rewrite(model, _with_numbered_labels)


def _rewrite(
    model: ModelProto, change: Callable[[ModelProto, NodeProto, _Namer], list[NodeProto]]
) -> None:
    graph = model.graph
    if not any(entry.domain == _ML for entry in model.opset_import):
        return
    taken = {name for node in all_nodes(graph.node) for name in (*node.input, *node.output)}
    taken |= {value.name for value in graph.input} | {each.name for each in graph.initializer}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    # In place, since a forest's node is too large to copy for nothing.
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.domain == _ML and node.input and node.output:
            for added in change(model, node, fresh)[::-1]:
                graph.node.insert(index + (node.output[0] in added.input), added)


def _with_exposed_weights(model: ModelProto, node: NodeProto, fresh: _Namer) -> list[NodeProto]:
    if node.op_type not in ("LinearClassifier", "LinearRegressor"):
        return []
    given = {attribute.name: attribute for attribute in node.attribute}
    if "coefficients" not in given:
        return []
    weights = np.array(given["coefficients"].floats, np.float32)
    biases = np.array(given["intercepts"].floats if "intercepts" in given else [], np.float32)
    labels = sum(len(a.ints) + len(a.strings) for a in node.attribute)
    count = len(biases) or labels or (given["targets"].i if "targets" in given else 1)
    if count < 1 or weights.size % count or np.array_equal(weights, np.eye(count).ravel()):
        return []
    stem = node.name or node.op_type
    weight, bias, x, product, scores = (
        fresh(f"{stem}.{part}") for part in ("weight", "bias", "input", "product", "scores")
    )
    model.graph.initializer.append(numpy_helper.from_array(weights.reshape(count, -1).T, weight))
    added = [
        helper.make_node("Cast", [node.input[0]], [x], to=TensorProto.FLOAT),
        helper.make_node("MatMul", [x, weight], [product if len(biases) else scores]),
    ]
    if len(biases):
        model.graph.initializer.append(numpy_helper.from_array(biases, bias))
        added.append(helper.make_node("Add", [product, bias], [scores]))
        given["intercepts"].floats[:] = [0.0] * count
    given["coefficients"].floats[:] = np.eye(count).ravel().tolist()
    node.input[0] = scores
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    model.ir_version = max(model.ir_version, 4)  # Before it, initializers had to be inputs too.
    return added


def _with_numbered_labels(model: ModelProto, node: NodeProto, fresh: _Namer) -> list[NodeProto]:
    strings: list[bytes] = []
    if node.op_type in _INTEGER_LABELS:
        for attribute in node.attribute:
            if attribute.name == "classlabels_strings" and len(attribute.strings) > 1:
                strings = list(attribute.strings)
                name = _INTEGER_LABELS[node.op_type]
                attribute.CopyFrom(helper.make_attribute(name, list(range(len(strings)))))
    elif node.op_type == "ArrayFeatureExtractor":
        graph = model.graph
        table = next((t for t in graph.initializer if t.name == node.input[0]), TensorProto())
        if table.string_data and all(value.name != table.name for value in graph.input):
            strings, node.input[0] = list(table.string_data), fresh(f"{table.name}.numbers")
            numbers = np.arange(len(strings)).reshape(table.dims)
            graph.initializer.append(numpy_helper.from_array(numbers, node.input[0]))
    if not strings:
        return []
    label, node.output[0] = node.output[0], fresh(f"{node.output[0]}.number")
    categories: dict[str, Any] = {"cats_int64s": list(range(len(strings))), "cats_strings": strings}
    return [
        helper.make_node("CategoryMapper", node.output[:1], [label], "", None, _ML, **categories)
    ]
