"""Folds batch norm, and any other constant scale or shift of channels, into the layer before it.

The layer's output then goes straight to its activation, and is rounded once.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from tynx_onnx._ir.editor import retain
from tynx_onnx._quantize.draft import Array, Draft, attribute, input_at, is_op
from tynx_onnx._quantize.layers import Constants, is_plain_gemm, own_bias


def fold_channel_affines(draft: Draft) -> None:
    constants, readers = Constants(draft), draft.readers()
    nodes, folded = list(draft.graph.node), set()
    outer = set(map(id, nodes))
    for node in nodes:
        name = input_at(node, 1)
        is_layer = is_op(node, "Conv") or is_plain_gemm(node)
        if not is_layer or name not in draft.arrays or len(readers[name]) > 1:
            continue
        while node.output[0] not in draft.outputs and len(readers[node.output[0]]) == 1:
            (follower,) = readers[node.output[0]]
            if id(follower) not in outer or not _fold(draft, constants, node, follower):
                break
            node.output[0] = follower.output[0]
            folded.add(id(follower))
    retain(draft.graph.node, lambda node: id(node) not in folded)


def _fold(draft: Draft, constants: Constants, node: NodeProto, follower: NodeProto) -> bool:
    weight = draft.arrays[node.input[1]]
    if weight.dtype != np.float32 or weight.ndim < 2:
        return False
    axis = 1 - attribute(node, "transB", 0) if node.op_type == "Gemm" else 0
    channels = weight.shape[axis]
    bias = own_bias(constants, node, channels) if input_at(node, 2) else np.zeros(channels)
    affine = _affine(constants, follower, node.output[0], channels, weight.ndim)
    if bias is None or affine is None or not np.isfinite(affine).all():
        return False
    scale, shift = affine
    along = [channels if each == axis else 1 for each in range(weight.ndim)]
    draft.arrays[node.input[1]] = weight * scale.astype(np.float32).reshape(along)
    name = draft.store(bias_name(node.input[1]), (bias * scale + shift).astype(np.float32))
    node.input[2:] = [name]
    return True


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias" if weight.endswith("weight") else f"{weight}_bias"


def _affine(
    constants: Constants, node: NodeProto, x: str, channels: int, rank: int
) -> tuple[Array, Array] | None:
    """The scale and the shift that `node` gives to each channel of `x`, if that is all it does."""
    others = [constants.value(name) for name in node.input if name != x]
    values = [value.astype(np.float64) for value in others if value is not None]
    if len(values) != len(node.input) - 1:
        return None
    if is_op(node, "BatchNormalization") and node.input[0] == x:
        is_training = any(node.output[1:]) or attribute(node, "training_mode", 0)
        if is_training or [value.shape for value in values] != [(channels,)] * 4:
            return None
        gain, offset, mean, variance = values
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return scale, offset - mean * scale
    per_channel = (channels, *(1,) * (rank - 2))
    if is_op(node, "Add", "Mul") and values[0].shape in (per_channel, (1, *per_channel)):
        flat = values[0].reshape(channels)
        return (flat, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), flat)
    return None
