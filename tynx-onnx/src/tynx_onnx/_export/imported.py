"""Nodes of an imported model that the export keeps, instead of the primitives they lower to."""

from __future__ import annotations

from typing import Any

from tynx.extend.graph import Value
from tynx_onnx._export.writer import Writer
from tynx_onnx._ir import schemas
from tynx_onnx._ir.dtypes import FLOATS, TENSOR_DTYPES, onnx_spelling
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.values import Known, Narrow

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

# Attribute values that came later than their operator, by the opset that brought them.
_LATER_VALUES = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18}
_NEVER = {"mean", "tf_half_pixel_for_nn"}


def _fits(node: OnnxNode, inputs: Any, opset: int) -> bool:
    """Whether the node means at this opset what it did in its file."""
    if node.domain or min(node.opset, opset) < _KEPT.get(node.op_type, opset + 1):
        return False
    schema, attributes = schemas.find("", node.op_type, opset), node.attributes
    if schema is None or len(inputs) > schema.max_input or attributes.keys() - schema.attributes:
        return False
    for formal, given in zip(schema.inputs, inputs, strict=False):
        if given is not None and f"tensor({onnx_spelling(given.dtype)})" not in formal.types:
            return False
    words = [value for value in attributes.values() if isinstance(value, str)]
    if any(word in _NEVER or opset < _LATER_VALUES.get(word, 0) for word in words):
        return False
    match node.op_type:
        case "Split":
            return len(inputs) > 1 or (node.opset < 18) == (opset < 18)
        case "Mod":
            return bool(attributes.get("fmod")) or inputs[0].dtype not in FLOATS
        case "AveragePool":  # Opsets and runtimes disagree on these windows.
            return not attributes.get("ceil_mode") and "dilations" not in attributes
        case "MaxPool":
            return not attributes.get("ceil_mode")
    return not attributes.get("layout")


def print_node(write: Writer, node: OnnxNode, inputs: Any, results: Any) -> list[str] | None:
    """A `Narrow` holds a value of the trace here. The names are those of the first results."""
    results = results[: len(node.outputs)]
    narrow = [each for each in (*inputs, *results) if isinstance(each, Narrow)]
    if any(each.dtype not in TENSOR_DTYPES for each in narrow):
        return None
    if any(isinstance(each, list) for each in inputs) or not _fits(node, inputs, write.opset):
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
