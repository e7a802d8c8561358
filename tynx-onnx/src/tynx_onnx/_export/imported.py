"""Nodes of an imported model that the export keeps, instead of the primitives they lower to."""

from __future__ import annotations

from typing import Any

from tynx._capture.program import Value
from tynx_onnx import _schemas
from tynx_onnx._dtypes import TENSOR_DTYPES
from tynx_onnx._export.writer import Writer
from tynx_onnx._graph import Node
from tynx_onnx._values import Known, Narrow

# By the opset from which their meaning has only been extended. Arithmetic and products are absent,
# since layer norm, GELU and linear layers are recognised in those.
_UNCHANGED_SINCE = {
    1: "Ceil Elu GlobalMaxPool HardSigmoid InstanceNormalization LeakyRelu LpNormalization LRN "
    "Reciprocal Softplus Softsign SpaceToDepth DepthToSpace ConvTranspose",
    7: "Acos Acosh Asin Asinh Atan Atanh AveragePool Celu ConvInteger Cosh DequantizeLinear "
    "DynamicQuantizeLinear Einsum GatherElements GatherND GRU HardSwish IsInf IsNaN LSTM MaxPool "
    "Mish Mod PRelu QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN RotaryEmbedding "
    "ScatterElements ScatterND Selu Shrink Sign Sinh Tan ThresholdedRelu Tile Trilu MatMulInteger "
    "Gather Attention",
    11: "Clip OneHot Pad Resize TopK",
    13: "Hardmax Split",
    18: "ReduceL1 ReduceL2 ReduceLogSumExp",
    20: "GridSample",
    21: "GroupNormalization",
}
_KEPT = {name: since for since, names in _UNCHANGED_SINCE.items() for name in names.split()}


def _fits(node: Node, opset: int) -> bool:
    """Whether the node means at this opset what it did in its file."""
    if node.domain or min(node.opset, opset) < _KEPT.get(node.op_type, opset + 1):
        return False
    schema = _schemas.find("", node.op_type, opset)
    if schema is None or len(node.inputs) > schema.max_input:
        return False
    if node.op_type == "Split" and len(node.inputs) == 1 and (node.opset < 18) != (opset < 18):
        return False
    mode = node.attributes.get("mode"), node.attributes.get("coordinate_transformation_mode")
    if "tf_half_pixel_for_nn" in mode or (
        opset < 19 and {"wrap", "half_pixel_symmetric"} & {*mode}
    ):
        return False
    return node.attributes.keys() <= schema.attributes.keys()


def print_node(write: Writer, node: Node, inputs: Any, results: Any) -> list[str] | None:
    """A `Narrow` holds a value of the trace here."""
    narrow = [each for each in (*inputs, *results) if isinstance(each, Narrow)]
    if not _fits(node, write.opset) or any(each.dtype not in TENSOR_DTYPES for each in narrow):
        return None
    attributes = {key: value for key, value in node.attributes.items() if value != []}
    names = write.many(len(results), node.op_type, *(_name(write, x) for x in inputs), **attributes)
    return [
        write.widen(name, each.values.dtype) if isinstance(each, Narrow) else name
        for name, each in zip(names, results, strict=True)
    ]


def _name(write: Writer, operand: Any) -> str:
    if isinstance(operand, Value):
        return write.name(operand)
    if isinstance(operand, Narrow):
        wide = write.name(operand.values)  # type: ignore[arg-type]
        return write.widened.get(wide) or write.cast(wide, operand.dtype)
    if not isinstance(operand, Known):
        return ""
    if not operand.is_dynamic:
        return write.constant(operand.array, operand.dtype)
    sizes = write.sizes(operand.array.reshape(-1).tolist())
    sizes = (
        sizes if len(operand.shape) == 1 else write("Reshape", sizes, write.sizes(operand.shape))
    )
    return sizes if operand.dtype == "int64" else write.cast(sizes, operand.dtype)
