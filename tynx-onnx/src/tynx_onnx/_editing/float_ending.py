"""Makes a quantised model's last layers, and all that follows them, compute in floats.

A new head has no calibrated ranges, and those of the old one would clip it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tynx_onnx._ir.editor import Editor

# For each layer, its float form and the positions of its weight and bias.
LAYERS: dict[str, tuple[str, int, int]] = {
    **{name: (name, 1, 2) for name in ("Conv", "ConvTranspose", "Gemm", "MatMul")},
    "ConvInteger": ("Conv", 1, 9),
    "DynamicQuantizeMatMul": ("MatMul", 1, 4),
    "MatMulInteger": ("MatMul", 1, 9),
    "MatMulIntegerToFloat": ("MatMul", 1, 6),
    "MatMulNBits": ("MatMul", 1, 5),
    "QGemm": ("Gemm", 3, 6),
    "QLinearConv": ("Conv", 3, 8),
    "QLinearMatMul": ("MatMul", 3, 9),
}
_ARITY = dict.fromkeys(("Add", "Mul"), 2) | dict.fromkeys(
    ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"), 1
)


def float_ending(editor: Editor, ordered: Sequence[NodeProto], results: Collection[str]) -> None:
    """`results` are the layers' outputs, and `ordered` the graph's nodes in running order."""
    ending = _Ending(editor)
    for node in ordered:
        if node.output and node.output[0] in results:
            ending.layer(node)
        elif not ending.changed.isdisjoint(node.input):
            ending.follower(node)
    for value in editor.graph.output:
        if (
            value.name in ending.were_codes
            and value.type.tensor_type.elem_type != TensorProto.INT64
        ):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    if ending.is_edited:
        editor.prune()
        editor.forget_shapes()


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class _Ending:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.changed: set[str] = set()
        self.were_codes: set[str] = set()
        self._were_sums: set[str] = set()
        self.is_edited = False

    def _become(
        self, node: NodeProto, op_type: str, inputs: Sequence[str], **settings: Any
    ) -> None:
        node.CopyFrom(helper.make_node(op_type, inputs, list(node.output), node.name, **settings))
        self.is_edited = True

    def _floats(self, node: NodeProto, codes: str, scale: str, zero: str) -> str:
        if codes in self.were_codes:
            return codes
        return self._editor.insert(node, "DequantizeLinear", [codes, scale, zero][: 2 + bool(zero)])

    def _unrounded(self, node: NodeProto, codes: str) -> str:
        source = self._editor.producers.get(codes)
        if source is None or source.op_type != "DynamicQuantizeLinear":
            raise ValueError(
                f"cannot replace {node.name or node.output[0]!r}: its data is integers"
            )
        return self._floats(node, *source.output)

    def layer(self, node: NodeProto) -> None:
        """Its weights become the bare codes as floats: only their shapes are of further use."""
        editor, kind = self._editor, node.op_type
        op_type, at_weight, at_bias = LAYERS[kind]
        self.changed.update(node.output)
        if kind == op_type:
            return
        given, settings = [*node.input, *[""] * 10], _attributes(node)
        x, weight, bias = given[0], given[at_weight], given[at_bias]
        if kind.startswith("Q"):
            x = self._floats(node, *given[:3])
            self.were_codes.update(node.output if given[7] else ())
        elif "Integer" in kind:
            x = self._unrounded(node, x)
            self._were_sums.update(node.output if kind.endswith("Integer") else ())
        dtypes = {tensor.name: tensor.data_type for tensor in editor.graph.initializer}
        dtype: int = TensorProto.FLOAT
        if kind == "MatMulNBits":
            dtype = dtypes.get(given[2], dtype)
            flat = editor.insert(node, "Reshape", [weight, editor.constant("flat", np.array([-1]))])
            shape = np.zeros((settings["K"], settings["N"]), np.int64)
            weight, settings = (
                editor.insert(node, "Gather", [flat, editor.constant("at", shape)]),
                {},
            )
        inputs = [x, editor.insert(node, "Cast", [weight], to=dtype)]
        bias = bias and editor.insert(node, "Cast", [bias], to=dtype)
        if op_type == "MatMul" and bias:
            self._become(node, "Add", [editor.insert(node, op_type, inputs), bias])
        else:
            self._become(node, op_type, [*inputs, *filter(None, [bias])], **settings)

    def follower(self, node: NodeProto) -> None:
        self.changed.update(node.output)
        kind, given = node.op_type.removeprefix("QLinear"), list(node.input)
        sums = [name for name in given if name in self._were_sums]
        if sums:  # A Cast, and then a Mul by the scales.
            self._were_sums.update(node.output if kind != "Mul" else ())
            self._become(node, "Identity", sums[:1])
        elif kind == "QuantizeLinear":
            self.were_codes.update(node.output)
            self._become(node, "Identity", given[:1])
        elif self.were_codes.isdisjoint(given):
            return
        elif kind == "DequantizeLinear":
            self._become(node, "Identity", given[:1])
        else:
            self.were_codes.update(node.output)
            if kind != node.op_type or kind == "QGemm":
                self._between_quantisers(node, kind, given)

    def _between_quantisers(self, node: NodeProto, kind: str, given: list[str]) -> None:
        settings = _attributes(node)
        settings.pop("opset", None)
        if kind == "Conv":  # The bins of a detector's boxes.
            weight = self._floats(node, *given[3:6])
            self._become(node, kind, [given[0], weight], **settings)
            if not "".join(given[8:]):
                return
        if settings.pop("channels_last", 0) or kind not in (*_ARITY, "Concat"):
            raise ValueError(f"cannot replace the head: a quantised {kind} follows it")
        starts = range(2, len(given), 3) if kind == "Concat" else range(0, 3 * _ARITY[kind], 3)
        operands = [self._floats(node, *given[start : start + 3]) for start in starts]
        self._become(node, kind, operands, **settings)
