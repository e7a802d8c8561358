"""Rewrites the draft's nodes as the plan says."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tynx_onnx._ir.protos import subgraphs
from tynx_onnx._quantize.draft import Array, input_at, set_nodes
from tynx_onnx._quantize.folding import bias_name
from tynx_onnx._quantize.layers import Layer, Weight
from tynx_onnx._quantize.plan import Plan
from tynx_onnx._quantize.rounding import BLOCK, Rounded

_MICROSOFT = "com.microsoft"
PER_CHANNEL_OPSET = 13


def write_nodes(plan: Plan) -> None:
    _Writer(plan).rewrite(plan.draft.graph)
    imports = plan.draft.proto.opset_import
    has_blocks = any(rounded.format.block for rounded in plan.rounded.values())
    if has_blocks and all(entry.domain != _MICROSOFT for entry in imports):
        imports.add(domain=_MICROSOFT, version=1)


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.draft, self.placement = plan, plan.draft, plan.placement()
        self.layers: dict[int, list[tuple[Weight, Layer]]] = {}
        for weight in plan.rounded:
            for layer in weight.layers:
                self.layers.setdefault(id(layer.node), []).append((weight, layer))
        self.lookups = {id(node): weight for weight in plan.rounded for node in weight.lookups}
        self.stored: dict[Hashable, str] = {}
        # These two belong to the graph or subgraph that is being written.
        self.nodes: list[NodeProto] = []
        self.made: dict[Hashable, Sequence[str]] = {}

    def rewrite(self, graph: GraphProto) -> None:
        outer = self.nodes, self.made
        self.nodes, self.made = [], {}
        for node in graph.node:
            for subgraph in subgraphs(node):
                self.rewrite(subgraph)
            self._node(node)
        set_nodes(graph, self.nodes)
        self.nodes, self.made = outer

    def _node(self, node: NodeProto) -> None:
        if id(node) in self.lookups:
            return self._stand_for(node, self._lookup(node, self.lookups[id(node)]))
        if id(node) in self.layers:
            weight, layer = self.layers[id(node)][0]
            if self.plan.rounded[weight].format.block:
                return self._stand_for(node, self._block_product(weight, layer))
            if self.plan.is_dynamic(weight, layer):
                return self._stand_for(node, self._dynamic_product(weight, layer))
        carried = self.placement.carried
        inputs = [self._rounded(name) if name in carried else name for name in node.input]
        for weight, layer in self.layers.get(id(node), ()):
            inputs[layer.position] = self._dequantized(weight, weight.axis_in(layer))
            if layer in self.placement.layers:
                inputs[0] = self._rounded(layer.input)
                if layer.bias is not None:
                    inputs[2] = self._integer_bias(weight, layer, layer.bias)
            elif layer.bias is not None:
                inputs[2] = self._float_bias(weight, layer)
        node.input[:] = inputs
        self.nodes.append(node)

    # Plumbing

    def _store(self, name: str, array: Array, key: Hashable) -> str:
        if (name, key) not in self.stored:
            self.stored[name, key] = self.draft.store(name, array)
        return self.stored[name, key]

    def _many(self, op_type: str, inputs: list[str], *names: str, **settings: Any) -> Sequence[str]:
        """The outputs of such a node, which is added unless the graph has one like it."""
        key = (op_type, *inputs, *settings.items())
        if key not in self.made:
            self.made[key] = list(map(self.draft.fresh, names))
            self.nodes.append(helper.make_node(op_type, inputs, self.made[key], **settings))
        return self.made[key]

    def _emit(self, op_type: str, inputs: list[str], **settings: Any) -> str:
        return self._many(op_type, inputs, f"q{len(self.nodes)}", **settings)[0]

    def _stand_for(self, node: NodeProto, result: str) -> None:
        """Give `result` the name of the node's output."""
        last = self.nodes[-1]
        if last.output[0] != result:  # An earlier node computed the same.
            last = helper.make_node("Identity", [result], [""])
            self.nodes.append(last)
        else:
            self.made = {key: names for key, names in self.made.items() if names[0] != result}
        last.output[0], last.name = node.output[0], node.name

    def _as_the_weight(self, value: str, weight: Weight) -> str:
        is_half = weight.array.dtype == np.float16
        return self._emit("Cast", [value], to=TensorProto.FLOAT16) if is_half else value

    # 8 bits

    def _rounded(self, name: str) -> str:
        root = self.placement.grids[name]
        scale, zero_point = self.plan.grids[root]
        grid = [
            self._store(f"{root}_scale", np.array(scale, np.float32), ()),
            self._store(f"zero_{zero_point}", np.array(zero_point, np.uint8), ()),
        ]
        return self._emit("DequantizeLinear", [self._emit("QuantizeLinear", [name, *grid]), *grid])

    def _codes(self, weight: Weight, axis: int) -> str:
        # A tied head keeps the table's layout, so that the file holds it once.
        stored_axis = 0 if weight.lookups and weight.layers else axis
        codes = weight.laid_out(self.plan.rounded[weight].codes, stored_axis)
        name = self._store(f"{weight.name}_quantized", codes, (weight, stored_axis))
        return name if axis == stored_axis else self._emit("Transpose", [name], perm=(1, 0))

    def _scales(self, weight: Weight, *trailing: int) -> str:
        scales = self.plan.rounded[weight].scales.reshape(-1, *trailing)
        return self._store(f"{weight.name}_scale", scales, (weight, trailing))

    def _zero_points(self, weight: Weight) -> str:
        # One for each weight: ONNX Runtime fails on shared ones when it makes weights unsigned.
        zeros = np.zeros(weight.channels, np.int8)
        return self._store(f"{weight.name}_zero_point", zeros, weight)

    def _scaled(self, codes: str, weight: Weight, axis: int, rank: int) -> str:
        if self.draft.opset >= PER_CHANNEL_OPSET:
            inputs = [codes, self._scales(weight), self._zero_points(weight)]
            value = self._emit("DequantizeLinear", inputs, axis=axis)
        else:
            scales = self._scales(weight, *(1,) * (rank - 1 - axis % rank))
            value = self._emit("Mul", [self._emit("Cast", [codes], to=TensorProto.FLOAT), scales])
        return self._as_the_weight(value, weight)

    def _dequantized(self, weight: Weight, axis: int) -> str:
        return self._scaled(self._codes(weight, axis), weight, axis, weight.array.ndim)

    def _float_bias(self, weight: Weight, layer: Layer) -> str:
        drift = self.plan.rounded[weight].drift
        if layer.bias is None or not drift.any() or len(weight.layers) > 1:
            return input_at(layer.node, 2)
        return self.draft.store(
            bias_name(weight.name), (layer.bias + drift).astype(layer.bias.dtype)
        )

    def _integer_bias(self, weight: Weight, layer: Layer, bias: Array) -> str:
        rounded, name = self.plan.rounded[weight], bias_name(weight.name)
        grid = self.plan.grids[self.placement.grids[layer.input]]
        scales = np.float32(grid.scale) * rounded.scales[:, 0]
        # The drift is a mean over all of the weight's layers, so it fits only a sole one.
        wanted = bias.astype(np.float64) + rounded.drift * (len(weight.layers) == 1)
        codes = self.draft.store(f"{name}_quantized", np.rint(wanted / scales).astype(np.int32))
        inputs = [codes, self.draft.store(f"{name}_scale", scales)]
        return self._emit("DequantizeLinear", inputs, axis=0)

    def _dynamic_product(self, weight: Weight, layer: Layer) -> str:
        x, stem = layer.input, f"q{len(self.nodes)}"
        if weight.array.dtype != np.float32:
            x = self._emit("Cast", [x], to=TensorProto.FLOAT)
        codes, scale, zero = self._many("DynamicQuantizeLinear", [x], stem, f"{stem}s", f"{stem}z")
        inputs = [codes, self._codes(weight, 1), zero, self._zero_points(weight)]
        sums = self._emit("Cast", [self._emit("MatMulInteger", inputs)], to=TensorProto.FLOAT)
        y = self._emit("Mul", [sums, self._emit("Mul", [scale, self._scales(weight)])])
        return self._biased(self._as_the_weight(y, weight), weight, layer)

    def _biased(self, y: str, weight: Weight, layer: Layer) -> str:
        bias = self._float_bias(weight, layer)
        return self._emit("Add", [y, bias]) if bias else y

    def _lookup(self, node: NodeProto, weight: Weight) -> str:
        rounded, indices = self.plan.rounded[weight], node.input[1]
        if rounded.format.block:
            codes, scales = self._blocks(weight)
            shape = self._store("table_rows", np.array([0, -1], np.int64), ())
            inputs = [self._emit("Reshape", [codes, shape]), indices, scales]
            settings = {"bits": rounded.format.bits, "block_size": BLOCK, "quantize_axis": 1}
            return self._emit("GatherBlockQuantized", inputs, domain=_MICROSOFT, **settings)
        if weight.kind == "table":
            rows = self._emit("Gather", [self._codes(weight, 1), indices])
            return self._scaled(rows, weight, -1, 1)
        rows = self._emit("Gather", [self._codes(weight, 0), indices])
        scales = self._emit("Gather", [self._scales(weight, 1), indices])
        y = self._emit("Mul", [self._emit("Cast", [rows], to=TensorProto.FLOAT), scales])
        return self._as_the_weight(y, weight)

    # Blocks

    def _blocks(self, weight: Weight) -> tuple[str, str]:
        rounded = self.plan.rounded[weight]
        return (
            self._store(f"{weight.name}_Q{rounded.format.bits}", _packed(rounded), weight),
            self._store(f"{weight.name}_scales", rounded.scales.astype(weight.array.dtype), weight),
        )

    def _block_product(self, weight: Weight, layer: Layer) -> str:
        y = self._emit(
            "MatMulNBits",
            [layer.input, *self._blocks(weight)],
            domain=_MICROSOFT,
            K=weight.terms,
            N=weight.channels,
            bits=self.plan.rounded[weight].format.bits,
            block_size=BLOCK,
            # With float16, ONNX Runtime's 8-bit kernel gives wrong sums for some widths.
            accuracy_level=4 if weight.array.dtype == np.float32 else 0,
        )
        return self._biased(y, weight, layer)


def _packed(rounded: Rounded) -> Array:
    """uint8 `[channels, blocks, bytes]`. Codes count from the lowest, and low halves come first."""
    codes = np.pad(rounded.codes, [(0, 0), (0, -rounded.codes.shape[1] % BLOCK)])
    unsigned: Array = codes.view(np.uint8) + np.uint8(-rounded.format.low)
    if rounded.format.bits == 4:
        unsigned = unsigned[:, ::2] | (unsigned[:, 1::2] << 4)
    packed: Array = unsigned.reshape(*rounded.scales.shape, -1)
    return packed
