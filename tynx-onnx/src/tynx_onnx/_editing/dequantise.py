"""Rewrites dynamically quantised products as float ones over the same integer weights.

Rounded activations pass no gradient, so nothing before such a product could learn.
"""

from __future__ import annotations

from onnx import NodeProto, TensorProto, helper

from tynx_onnx._ir.editor import Editor


def dequantise_products(editor: Editor) -> None:
    for node in list(editor.graph.node):
        if node.op_type == "Mul":
            _integer_chain(editor, node)
        elif node.op_type == "DynamicQuantizeMatMul":
            x, weight, scale, zero, bias = _padded(node, 5)
            rewrite_product(editor, node, x, _restored(editor, node, weight, scale, zero), bias)
        elif node.op_type == "MatMulIntegerToFloat":
            a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(node, 7)
            if _quantiser(editor, a) is not None:
                x = _restored(editor, node, a, a_scale, a_zero)
                rewrite_product(editor, node, x, _restored(editor, node, b, b_scale, b_zero), bias)


def _padded(node: NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _producer(editor: Editor, name: str, op_type: str) -> NodeProto | None:
    node = editor.producers.get(name)
    return node if node is not None and node.op_type == op_type else None


def _quantiser(editor: Editor, name: str) -> NodeProto | None:
    return _producer(editor, name, "DynamicQuantizeLinear")


def _integer_chain(editor: Editor, last: NodeProto) -> None:
    """`Cast(MatMulInteger(a, b, a_zero, b_zero)) * (a_scale * b_scale)`."""
    for first, second in (last.input, reversed(last.input)):
        cast, scales = _producer(editor, first, "Cast"), _producer(editor, second, "Mul")
        product = cast and _producer(editor, cast.input[0], "MatMulInteger")
        quantiser = product and _quantiser(editor, product.input[0])
        if product and scales and quantiser and quantiser.output[1] in scales.input:
            _, weight, _, zero = _padded(product, 4)
            scale = scales.input[1 - list(scales.input).index(quantiser.output[1])]
            last.name = product.name
            restored = _restored(editor, last, weight, scale, zero)
            rewrite_product(editor, last, quantiser.input[0], restored, "")
            return


def _restored(editor: Editor, site: NodeProto, quantised: str, scale: str, zero: str) -> str:
    if (quantiser := _quantiser(editor, quantised)) is not None:
        return str(quantiser.input[0])
    # DequantizeLinear has a scale for each column only from opset 13.
    values = editor.insert(site, "Cast", [quantised], to=TensorProto.FLOAT)
    if zero:
        offset = editor.insert(site, "Cast", [zero], to=TensorProto.FLOAT)
        values = editor.insert(site, "Sub", [values, offset])
    return editor.insert(site, "Mul", [values, scale])


def rewrite_product(editor: Editor, node: NodeProto, x: str, weight: str, bias: str) -> None:
    """Make the node compute `x @ weight + bias`."""
    op_type, inputs = "MatMul", [x, weight]
    if bias:
        op_type, inputs = "Add", [editor.insert(node, op_type, inputs), bias]
    node.CopyFrom(helper.make_node(op_type, inputs, list(node.output), node.name))
