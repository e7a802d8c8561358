"""What an operator takes at each of its inputs: a weight, a statistic, or something to leave be."""

from __future__ import annotations

import re

from tynx_onnx._ir.graph import OnnxNode

SCALE = "a quantisation scale or zero point"

_QUANTISED = re.compile(r"Q[A-Z].*|.*(uantize|Integer|NBits|Bnb4|FpQ4).*")
_AFFINE = {1: "weight", 2: "bias"}
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "weight_peephole"}
_SKIP_NORM = {2: "weight", 3: "bias", 4: "skip_bias"}
_EMBEDDINGS = {
    2: "word_embeddings",
    3: "position_embeddings",
    4: "segment_embeddings",
    5: "weight",
    6: "bias",
}

# The inputs that hold a layer's weights, with the names that PyTorch would give them.
_WEIGHTS: dict[str, dict[int, str]] = {
    "BatchNormalization": _AFFINE,
    "BiasGelu": {1: "bias"},
    "CausalConvWithState": _AFFINE,
    "Conv": _AFFINE,
    "ConvInteger": {1: "weight"},
    "ConvTranspose": _AFFINE,
    "DeformConv": {1: "weight", 3: "bias"},
    "DynamicQuantizeLSTM": _RECURRENT,
    "DynamicQuantizeMatMul": {1: "weight", 4: "bias"},
    "Einsum": dict.fromkeys(range(8), "weight"),
    "EmbedLayerNormalization": _EMBEDDINGS,
    "FastGelu": {1: "bias"},
    "FusedConv": _AFFINE,
    "FusedGemm": {0: "weight", **_AFFINE},
    "FusedMatMul": {0: "weight", 1: "weight"},
    "Gather": {0: "weight"},
    "GatherBlockQuantized": {0: "weight"},
    "Gemm": {0: "weight", **_AFFINE},
    "GroupNormalization": _AFFINE,
    "GRU": _RECURRENT,
    "InstanceNormalization": _AFFINE,
    "LayerNormalization": _AFFINE,
    "LSTM": _RECURRENT,
    "MatMul": {0: "weight", 1: "weight"},
    "MatMulBnb4": {1: "weight"},
    "MatMulInteger": {1: "weight"},
    "MatMulIntegerToFloat": {1: "weight", 6: "bias"},
    "MatMulNBits": {1: "weight", 5: "bias"},
    "MultiHeadAttention": {3: "bias"},
    "PRelu": {1: "weight"},
    "QAttention": _AFFINE,
    "QEmbedLayerNormalization": _EMBEDDINGS,
    "QGemm": {3: "weight", 6: "bias"},
    "QLinearConv": {3: "weight", 8: "bias"},
    "QLinearMatMul": {0: "weight", 3: "weight"},
    "QMoE": {2: "weight", 4: "bias", 5: "weight", 7: "bias", 8: "weight", 10: "bias"},
    "RMSNormalization": _AFFINE,
    "RNN": _RECURRENT,
    "SimplifiedLayerNormalization": _AFFINE,
    "SkipLayerNormalization": _SKIP_NORM,
    "SkipSimplifiedLayerNormalization": {2: "weight", 3: "skip_bias"},
}
_STATISTICS = {3: "running_mean", 4: "running_var"}
_FIXED = {
    ("Attention", 3): "an attention mask",
    ("Clip", 1): "a bound of Clip",
    ("Clip", 2): "a bound of Clip",
    ("GridSample", 1): "a sampling grid",
    ("GroupQueryAttention", 7): "a rotary table",
    ("GroupQueryAttention", 8): "a rotary table",
    ("GRU", 5): "an initial state",
    ("LSTM", 5): "an initial state",
    ("LSTM", 6): "an initial state",
    ("NegativeLogLikelihoodLoss", 2): "the class weights of a loss",
    ("Pow", 1): "an exponent",
    ("Resize", 1): "a resize scale",
    ("Resize", 2): "a resize scale",
    ("RNN", 5): "an initial state",
    ("RotaryEmbedding", 1): "a rotary table",
    ("RotaryEmbedding", 2): "a rotary table",
    ("RotaryEmbedding", 3): "a rotary table",
    ("ScatterElements", 0): "the background of a scatter",
    ("ScatterND", 0): "the background of a scatter",
    ("SoftmaxCrossEntropyLoss", 2): "the class weights of a loss",
    ("STFT", 2): "a window",
    ("Upsample", 1): "a resize scale",
}

MOVES = frozenset(
    {"Cast", "CastLike", "Concat", "DequantizeLinear", "Expand", "Flatten", "Identity"}
    | {"QuantizeLinear", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
"""A weight behind these is still the same weight."""


def weight_name(node: OnnxNode, position: int) -> str | None:
    """ "weight", "bias" or the like, if the operator takes a layer's weights here."""
    if (node.domain, node.op_type) == ("com.microsoft", "Attention"):
        return _AFFINE.get(position)
    return _WEIGHTS.get(node.op_type, {}).get(position)


def statistic_name(node: OnnxNode, position: int) -> str | None:
    return _STATISTICS.get(position) if node.op_type == "BatchNormalization" else None


def is_quantised(node: OnnxNode) -> bool:
    return _QUANTISED.fullmatch(node.op_type) is not None


def takes_quantised_weight(node: OnnxNode, position: int) -> bool:
    if node.op_type == "DequantizeLinear":
        return position == 0
    return is_quantised(node) and weight_name(node, position) is not None


def fixed_purpose(node: OnnxNode, position: int) -> str | None:
    """What the input is, if it is of a kind that is never trained."""
    if is_quantised(node) and weight_name(node, position) is None:
        if node.op_type == "QLinearConcat":
            return None if position % 3 == 2 else SCALE
        is_operand = position == 3 and node.op_type in ("QLinearAdd", "QLinearMul")
        return None if position == 0 or is_operand else SCALE
    return _FIXED.get((node.op_type, position))
