"""Validates a model, converts its opset and infers its shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    checker,
    defs,
    helper,
    inliner,
    numpy_helper,
    shape_inference,
    version_converter,
)

from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.errors import ConversionError, InvalidModelError
from tynx_onnx._ir.graph import OnnxNode, in_dependency_order
from tynx_onnx._ir.protos import all_nodes, all_tensors, copy_of, subgraphs
from tynx_onnx._reading.read import ModelFile, Source

_DEFAULT_DOMAINS = ("", "ai.onnx")
_MAX_ELEMENTS_SHOWN = 1 << 16
"""ONNX's tools copy a model several times and stop at 2 GB, so they see no larger weight."""
_ONNX_ERRORS = (checker.ValidationError, shape_inference.InferenceError, RuntimeError, ValueError)


def preprocess(model: Source, target_opset: int | None = None) -> ModelProto:
    """A checked copy of a file, its bytes or a ModelProto, with the shapes of its values inferred.

    Its nodes are sorted, it has nothing that no output needs, its weights are inside it and no
    longer listed as inputs, and with `target_opset` it is in that version of ONNX's operators.
    """
    newest = defs.onnx_opset_version()
    if target_opset is not None and (
        type(target_opset) is not int or not 1 <= target_opset <= newest
    ):
        raise ValueError(f"expected a target_opset from 1 to {newest}, got {target_opset!r}")
    with ModelFile(model) as file:
        proto, label = file.proto, file.label
        _tidy(proto)
        large = {t.name: t for t in proto.graph.initializer if _is_large(t)}
        light = _with_inputs_for(proto, large)
        for tensor in all_tensors(light):
            file.embed(tensor)
        with _reported(InvalidModelError, f"{label} is not valid ONNX"):
            light = _inferred(light)
        if target_opset is not None and target_opset != _opset(light):
            problem = f"cannot convert {label} from opset {_opset(light)} to {target_opset}"
            with _reported(ConversionError, problem):
                light = _inferred(_converted(light, target_opset))
        retain(light.graph.input, lambda value: value.name not in large)
        for tensor in large.values():
            light.graph.initializer.append(tensor)
            file.embed(light.graph.initializer[-1])
            file.read(light.graph.initializer[-1], tensor.name)  # Checks the payload's length.
    return light


@contextmanager
def _reported(kind: type[Exception], problem: str) -> Iterator[None]:
    try:
        yield
    except (*_ONNX_ERRORS, version_converter.ConvertError) as error:
        # A failed assertion in ONNX starts with a place in its C++ source.
        reason = " ".join(str(error).rpartition("` failed: ")[2].split())
        raise kind(f"{problem}: {reason}") from error


def _opset(model: ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in _DEFAULT_DOMAINS), 1)


def _is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > _MAX_ELEMENTS_SHOWN


def _tidy(model: ModelProto) -> None:
    graph = model.graph
    if not model.opset_import:
        model.opset_import.add(version=1)
    in_a_domain: list[Any] = [*model.opset_import, *all_nodes(graph.node)]
    for entry in in_a_domain:
        if entry.domain == "ai.onnx":
            entry.domain = ""
    graph.name = graph.name or "main"
    # From IR version 4, an initializer need not be an input.
    model.ir_version = max(model.ir_version, 4)
    stored = {tensor.name for tensor in graph.initializer}
    retain(graph.input, lambda value: value.name not in stored)
    _sort(graph, stored | {sparse.values.name for sparse in graph.sparse_initializer})
    editor = Editor(model)
    editor.prune()
    editor.forget_shapes()


def _sort(graph: GraphProto, stored: set[str]) -> None:
    defined = stored | {value.name for value in graph.input}
    top_level = defined | {name for node in graph.node for name in node.output}

    def needs(node: NodeProto) -> tuple[str, ...]:
        inner = [n for g in subgraphs(node) for each in all_nodes(g.node) for n in each.input]
        return (*node.input, *(name for name in inner if name in top_level - set(node.output)))

    nodes = [
        OnnxNode(n.op_type, "", 0, n.name, needs(n), tuple(n.output), {}, n) for n in graph.node
    ]
    ordered = in_dependency_order(nodes, defined)
    if ordered != nodes:
        copies = [NodeProto.FromString(n.proto.SerializeToString()) for n in ordered if n.proto]
        del graph.node[:]
        graph.node.extend(copies)


def _with_inputs_for(model: ModelProto, weights: dict[str, TensorProto]) -> ModelProto:
    light = copy_of(model)
    retain(light.graph.initializer, lambda tensor: tensor.name not in weights)
    light.graph.input.extend(
        helper.make_tensor_value_info(name, t.data_type, t.dims) for name, t in weights.items()
    )
    return light


def _inferred(model: ModelProto) -> ModelProto:
    # Inference goes first, to complete outputs that were declared without a shape.
    model = shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True)
    checked = copy_of(model)
    for value in (*checked.graph.input, *checked.graph.output):
        if value.type.HasField("tensor_type"):  # The checker wants a rank, which may be unknowable.
            value.type.tensor_type.shape.SetInParent()
    checker.check_model(checked)
    return model


def _converted(model: ModelProto, target: int) -> ModelProto:
    source, original = _opset(model), model
    if model.functions:  # The converter would drop them.
        model = inliner.inline_local_functions(model)
    if min(source, target) < 13 <= max(source, target):
        _refuse_changed_meaning(model, source, target)
    for node in all_nodes(model.graph.node):
        if node.op_type == "Scan" and min(source, target) < 9 <= max(source, target):
            raise ValueError(f"{_described(node)} has a batch axis only before opset 9")
    resized = {
        node.output[0]
        for node in all_nodes(model.graph.node)
        if node.op_type in ("Upsample", "Resize") and not node.domain
    }
    model = version_converter.convert_version(model, target)
    if source < 11 <= target:
        _keep_old_resampling(model, resized)
    helper.set_model_props(model, {entry.key: entry.value for entry in original.metadata_props})
    needed = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)
    editor = Editor(model)
    editor.prune()
    editor.forget_shapes()
    return model


def _described(node: NodeProto) -> str:
    return f"node {node.name or node.output[0]!r} ({node.op_type})"


def _refuse_changed_meaning(model: ModelProto, source: int, target: int) -> None:
    """Opset 13 made these work along one axis, where they had flattened those that follow it."""
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in values}
    # ONNX's converter allows for that only when it upgrades Softmax and LogSoftmax.
    overlooked = ("Hardmax",) if source < 13 else ("Hardmax", "Softmax", "LogSoftmax")
    for node in all_nodes(graph.node):
        if node.op_type in overlooked and not node.domain:
            given = next((a.i for a in node.attribute if a.name == "axis"), None)
            axis = (1 if source < 13 else -1) if given is None else given
            if axis not in (-1, ranks.get(node.input[0], 0) - 1):
                raise ValueError(f"{_described(node)} would have another meaning")
            if given is None:
                node.attribute.append(helper.make_attribute("axis", axis))


def _keep_old_resampling(model: ModelProto, outputs: set[str]) -> None:
    """Opset 11 changed where Resize samples by default, which ONNX's converter overlooks."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = list(all_nodes(model.graph.node))
    constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    for node in nodes:
        if node.op_type != "Resize" or node.output[0] not in outputs:
            continue
        scales = constants.get(node.input[-1])
        factors = np.ones(1) if scales is None else numpy_helper.to_array(scales)
        # Nearest rounded down along the axes that grow, and up along those that shrink.
        rounding = "ceil" if (factors < 1).any() else "floor"
        is_nearest = all(a.s == b"nearest" for a in node.attribute if a.name == "mode")
        if is_nearest and rounding == "ceil" and (factors > 1).any():
            raise ValueError(f"{_described(node)} has no newer equal")
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        retain(node.attribute, lambda attribute: attribute.name == "mode")
        node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())
