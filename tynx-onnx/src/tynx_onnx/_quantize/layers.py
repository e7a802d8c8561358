"""Finds the weights that can be quantised, and the nodes that use them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from onnx import NodeProto

from tynx_onnx._ir.protos import all_nodes
from tynx_onnx._quantize.draft import Array, Draft, attribute, input_at, is_op

Kind: TypeAlias = Literal["product", "conv", "table", "other"]
"""Only products and convolutions compute in integers. The rest are just stored in them."""

_MIN_TABLE_SIDE = 16
"""A narrower table more likely holds coordinates or codes than embeddings."""

# For each input that is a weight: its rank or None, and the axis of its output channels.
_OTHER_WEIGHTS: dict[tuple[str, str], dict[int, tuple[int | None, int]]] = {
    ("", "ConvTranspose"): {1: (None, 1)},
    **{("", name): {1: (3, 1), 2: (3, 1)} for name in ("LSTM", "GRU", "RNN")},
    ("com.microsoft", "Attention"): {1: (2, 1)},
    ("com.microsoft", "FusedConv"): {1: (None, 0)},
    ("com.microsoft", "FusedMatMul"): {1: (2, 1)},
    ("com.microsoft", "EmbedLayerNormalization"): {2: (2, 1), 3: (2, 1)},
}


@dataclass(eq=False)
class Layer:
    """A node that reads a weight at this input. An inner one is in a subgraph."""

    node: NodeProto
    position: int
    is_inner: bool
    bias: Array | None
    """Its own bias, if that is a constant with one value for each channel."""

    @property
    def input(self) -> str:
        return str(self.node.input[0])


@dataclass(eq=False)
class Weight:
    name: str
    array: Array
    kind: Kind
    axis: int
    """The axis along which each channel has a scale of its own."""
    groups: int
    layers: list[Layer] = field(default_factory=list)
    lookups: list[NodeProto] = field(default_factory=list)
    """The Gather nodes that read its rows. A product has some if it is a tied head."""

    @property
    def channels(self) -> int:
        return int(self.array.shape[self.axis])

    @property
    def terms(self) -> int:
        """How many products each output sums."""
        return self.array.size // self.channels

    @property
    def observable(self) -> list[Layer]:
        """The layers that multiply it by an input which calibration can see."""
        computes = self.kind in ("product", "conv")
        return [layer for layer in self.layers if computes and not layer.is_inner]

    def matrix(self) -> Array:
        """As float32 `[channels, terms]`."""
        rows = np.moveaxis(self.array, self.axis, 0).reshape(self.channels, self.terms)
        return np.ascontiguousarray(rows, np.float32)

    def laid_out(self, matrix: Array, axis: int) -> Array:
        """The reverse of `matrix`, with the channels on this axis."""
        shape = np.moveaxis(self.array, self.axis, 0).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), 0, axis))

    def axis_in(self, layer: Layer) -> int:
        """Where the node expects the channels, which a Transpose may have moved."""
        return 1 - int(attribute(layer.node, "transB", 0)) if self.kind == "product" else self.axis


class Constants:
    """Looks constants up, also through the Identity and Transpose nodes that exporters leave."""

    def __init__(self, draft: Draft) -> None:
        self._arrays = draft.arrays
        self._makers = {
            node.output[0]: node
            for node in all_nodes(draft.graph.node)
            if is_op(node, "Identity", "Transpose") and node.input and node.output
        }

    def origin(self, name: str) -> tuple[str, bool] | None:
        """The stored float array behind a value, and whether the value is its transpose."""
        is_flipped, seen = False, set()
        while name not in self._arrays and name in self._makers and name not in seen:
            seen.add(name)
            node = self._makers[name]
            if node.op_type == "Transpose":
                if attribute(node, "perm", [1, 0]) != [1, 0]:
                    return None
                is_flipped = not is_flipped
            name = node.input[0]
        array = self._arrays.get(name)
        if array is None or array.dtype not in (np.float32, np.float16) or not array.size:
            return None
        return None if is_flipped and array.ndim != 2 else (name, is_flipped)

    def value(self, name: str) -> Array | None:
        origin = self.origin(name)
        if origin is None:
            return None
        return self._arrays[origin[0]].T if origin[1] else self._arrays[origin[0]]


def is_plain_gemm(node: NodeProto) -> bool:
    settings = [attribute(node, name, 1) for name in ("alpha", "beta")]
    return is_op(node, "Gemm") and settings == [1, 1] and not attribute(node, "transA", 0)


def _slots(node: NodeProto) -> list[tuple[int, Kind, int | None, int]]:
    """The position, kind, rank and channel axis of each weight that the node may have."""
    if is_op(node, "Conv"):
        return [(1, "conv", None, 0)]
    if is_op(node, "MatMul"):
        return [(1, "product", 2, 1), (0, "other", 2, 0), (1, "other", 3, 2)]
    if is_op(node, "Gemm"):
        kind: Kind = "product" if is_plain_gemm(node) else "other"
        return [(1, kind, 2, 1 - attribute(node, "transB", 0))]
    slots = _OTHER_WEIGHTS.get((node.domain, node.op_type), {})
    return [(position, "other", *layout) for position, layout in slots.items()]


def find_weights(draft: Draft) -> list[Weight]:
    constants, outer = Constants(draft), list(draft.graph.node)
    outer_ids = set(map(id, outer))
    weights: dict[tuple[str, Kind, int, int], Weight] = {}

    def weight_for(name: str, kind: Kind, axis: int, groups: int = 1) -> Weight:
        blank = Weight(name, draft.arrays[name], kind, axis, groups)
        return weights.setdefault((name, kind, axis, groups), blank)

    nodes = list(all_nodes(outer))
    for node in nodes:
        for position, kind, rank, axis in _slots(node):
            origin = constants.origin(input_at(node, position))
            if origin is None or (origin[1] and kind != "product"):
                continue
            (name, is_flipped), array = origin, draft.arrays[origin[0]]
            groups = attribute(node, "group", 1) if kind == "conv" else 1
            fits = array.ndim == rank if rank else array.ndim > 2
            if not fits or groups < 1 or array.shape[axis] % groups:
                continue
            # A vector on the left, such as rotary frequencies, would gain nothing.
            if position == 0 and min(array.shape) < _MIN_TABLE_SIDE:
                continue
            weight = weight_for(name, kind, 1 - axis if is_flipped else axis, groups)
            bias = None if kind == "other" else own_bias(constants, node, weight.channels)
            weight.layers.append(Layer(node, position, id(node) not in outer_ids, bias))
    for node in nodes:
        origin = constants.origin(input_at(node, 0)) if is_op(node, "Gather") else None
        if origin and attribute(node, "axis", 0) == 0:
            name, shape, rows_axis = origin[0], draft.arrays[origin[0]].shape, int(origin[1])
            if len(shape) == 2 and min(shape) >= _MIN_TABLE_SIDE:
                head = weights.get((name, "product", rows_axis, 1))
                (head or weight_for(name, "table", 1 - rows_axis)).lookups.append(node)
    # A constant with infinities is a mask, which no scale can hold.
    return [weight for weight in weights.values() if np.isfinite(weight.array).all()]


def own_bias(constants: Constants, node: NodeProto, channels: int) -> Array | None:
    bias = constants.value(input_at(node, 2))
    if bias is None or bias.shape[-1:] != (channels,) or math.prod(bias.shape) != channels:
        return None
    return bias.reshape(channels) if np.isfinite(bias).all() else None
