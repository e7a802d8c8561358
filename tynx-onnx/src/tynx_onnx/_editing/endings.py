"""Adds to the ends of a graph: pooling and a head, or a regressor's units.

Only operators that have kept their form since opset 7 are used, so any model can take them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from tynx_onnx._ir.editor import Editor

_UNITS = "tynx_units"


def _append(editor: Editor, op_type: str, inputs: list[str], name: str, **attributes: Any) -> str:
    name = editor.fresh(name)
    editor.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
    return name


def append_head(
    model: ModelProto,
    features: str,
    shape: tuple[int, int],
    *,
    pools: bool,
    mask: str | None,
    padding: tuple[str, NDArray[Any]] | None,
) -> tuple[str, str]:
    """Make a linear layer on `features` the only output, and name its weight and its bias.

    With `pools`, it takes their mean over axis 1: where `mask` is 1, or else where the input named
    in `padding` is not the id given there.
    """
    editor = Editor(model)

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        return _append(editor, op_type, list(inputs), f"head/{op_type}", **attributes)

    (declared,) = (value for value in model.graph.output if value.name == features)
    sizes = declared.type.tensor_type.shape.dim
    batch = (sizes[0].dim_param or sizes[0].dim_value or None) if sizes else None
    x = add("Cast", features, to=TensorProto.FLOAT)
    if pools and mask is None and padding is not None:
        mask = add("Not", add("Equal", padding[0], editor.constant("head/padding", padding[1])))
    if pools and mask is not None:
        row = editor.constant("head/row", np.array([0, 1, -1], np.int64))
        weights = add("Reshape", add("Cast", mask, to=TensorProto.FLOAT), row)
        count = add("MatMul", weights, add("Transpose", weights, perm=[0, 2, 1]))
        x = add("Div", add("MatMul", weights, x), count)
    elif pools:
        x = add("GlobalAveragePool", add("Transpose", x, perm=[0, 2, 1]))
    weight, bias = editor.fresh("head.weight"), editor.fresh("head.bias")
    editor.declare(weight, shape, "float32")
    editor.declare(bias, shape[:1], "float32")
    logits = _append(editor, "Gemm", [add("Flatten", x), weight, bias], "logits", transB=1)
    del model.graph.output[:]
    model.graph.output.append(
        helper.make_tensor_value_info(logits, TensorProto.FLOAT, [batch, shape[0]])
    )
    Editor(model).prune()
    return weight, bias


def append_units(model: ModelProto, output: str, scale: NDArray[Any], shift: NDArray[Any]) -> None:
    """Make `output` its old self times `scale`, plus `shift`."""
    editor = Editor(model)
    inner = editor.fresh(f"{output}_standardised")
    _rename(model, output, inner)
    factor, offset = editor.constant("output_scale", scale), editor.constant("output_shift", shift)
    scaled = _append(editor, "Mul", [inner, factor], f"{output}_scaled")
    model.graph.node.append(helper.make_node("Add", [scaled, offset], [output], _UNITS))


def prepend_units(model: ModelProto, name: str, mean: NDArray[Any], spread: NDArray[Any]) -> None:
    """Have the graph read this input less `mean`, over `spread`."""
    editor = Editor(model)
    readers, first = [node for node in model.graph.node if name in node.input], model.graph.node[0]
    centred = editor.insert(first, "Sub", [name, editor.constant("input_mean", mean)])
    scaled = editor.insert(first, "Div", [centred, editor.constant("input_spread", spread)])
    for node in readers:
        node.input[:] = [scaled if each == name else each for each in node.input]


def has_units(model: ModelProto, output: str) -> bool:
    return _units(Editor(model), output) is not None


def remove_units(
    model: ModelProto, output: str, constant: Callable[[str], NDArray[Any] | None]
) -> list[NDArray[Any]]:
    """Undo `append_units`, and give the scale and the shift."""
    nodes = _units(Editor(model), output)
    assert nodes is not None
    found = [constant(node.input[1]) for node in nodes]
    inner = nodes[0].input[0]
    for node in nodes:
        model.graph.node.remove(node)
    _rename(model, inner, output)
    Editor(model).prune()
    return [value for value in found if value is not None]


def _units(editor: Editor, output: str) -> tuple[NodeProto, NodeProto] | None:
    last = editor.producers.get(output)
    if last is None or (last.name, last.op_type) != (_UNITS, "Add"):
        return None
    product = editor.producers.get(last.input[0])
    return (product, last) if product is not None and product.op_type == "Mul" else None


def _rename(model: ModelProto, old: str, new: str) -> None:
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
