"""Decides which activations a static int8 model rounds.

A layer's input is rounded for that layer alone, so a residual stream or an attention mask is never
touched. A convolution's result is *carried* in 8 bits, through pools, sums and reshapes, to the
next layer: that is the form which runtimes fuse into integer kernels.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import NodeProto

from tynx_onnx._quantize.draft import Draft, input_at, is_op
from tynx_onnx._quantize.layers import Layer, Weight

_COMBINING = ("Add", "Concat", "AveragePool", "GlobalAveragePool")
_MOVING = ("MaxPool", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class Placement(NamedTuple):
    layers: set[Layer]
    """Those that compute in integers."""
    grids: dict[str, str]
    """For each rounded activation, the one whose grid it has: itself, unless it only moved."""
    carried: set[str]
    """The activations that every reader takes rounded."""


def place(
    draft: Draft, weights: Sequence[Weight], floats: Collection[Weight], unrounded: Collection[str]
) -> Placement:
    """The weights `floats` stay as they are, and so do the activations `unrounded`."""
    layers, convolutions, exact = set(), set(), {*draft.outputs, *unrounded}
    for weight in weights:
        for layer in weight.observable:
            if weight in floats or layer.input in unrounded:
                # Between two rounded activations, ONNX Runtime would round the weight after all.
                exact.add(layer.input)
                continue
            layers.add(layer)
            if weight.kind == "conv":
                convolutions.add(id(layer.node))

    nodes, readers = list(draft.graph.node), draft.readers()
    outer = set(map(id, nodes))

    def result_of(node: NodeProto) -> str:
        """Its output, after a ReLU or a Clip that nothing else comes before."""
        name = str(node.output[0])
        if len(readers[name]) == 1 and name not in exact and not is_op(node, *_MOVING):
            (reader,) = readers[name]
            if is_op(reader, "Relu", "Clip") and reader.input[0] == name and id(reader) in outer:
                return str(reader.output[0])
        return name

    wanted = {layer.input for layer in layers}
    for node in reversed(nodes):
        if _operands(node) and result_of(node) in wanted:
            wanted.update(_operands(node))
    grids: dict[str, str] = {}
    for node in nodes:
        operands = _operands(node)
        passes_on = bool(operands) and all(name in grids for name in operands)
        if id(node) in convolutions or (passes_on and result_of(node) in wanted):
            name = result_of(node)
            if name not in exact:
                is_moved = passes_on and not is_op(node, *_COMBINING)
                grids[name] = grids[operands[0]] if is_moved else name
    inputs = sorted({layer.input for layer in layers} - grids.keys())
    return Placement(layers, grids | {name: name for name in inputs}, set(grids))


def _operands(node: NodeProto) -> Sequence[str]:
    """The inputs that must be in 8 bits for the node to work in them, or none if it cannot."""
    if len(node.output) != 1:
        return ()
    if is_op(node, *_COMBINING):
        return list(node.input)
    pads_with_zero = is_op(node, "Pad") and not input_at(node, 2)
    return node.input[:1] if pads_with_zero or is_op(node, *_MOVING) else ()
