"""Lifts a sequence length that the file fixes.

The graph runs node by node at its own length and at a shorter one, which shows the axes that follow
the sequence. A Reshape gets their sizes from its input, and a table of positions or a mask is cut
to the length of what it meets. A node that still needs the whole length is named in the refusal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tynx_onnx._ir.dtypes import numpy_dtype
from tynx_onnx._ir.editor import Editor
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.package import ModelProto, NodeProto
from tynx_onnx._ir.values import Known, Value, as_array, as_numbers, upload
from tynx_onnx._runtime.interpreter import Environment
from tynx_onnx._runtime.runner import Planner

_BROADCASTING = frozenset(
    {"Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
    | {"Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor", "Concat"}
)


def make_sequence_dynamic(
    model: ModelProto, graph: OnnxGraph, inputs: Sequence[ValueInfo], planner: Planner
) -> None:
    """Edit `model`, of which `graph` is the built form."""
    length = next((info.shape[1] for info in inputs if len(info.shape) > 1), None)
    if isinstance(length, str):
        return
    if not isinstance(length, int) or length < 2:
        shapes = {info.name: info.shape for info in inputs}
        raise ValueError(f'sequence="dynamic": expected a second size of 2 or more, got {shapes}')
    lifter, device = _Lifter(model, planner), planner.weights.device
    for info in inputs:
        shape = [size if isinstance(size, int) else 2 for size in info.shape]
        for values, size in ((lifter.long, length), (lifter.short, length // 2)):
            sizes = [size if axis == 1 and n == length else n for axis, n in enumerate(shape)]
            values[info.name] = upload(np.ones(sizes, numpy_dtype(str(info.dtype))), device)
    for node in graph.nodes:
        lifter.run(node)
    for value in (*model.graph.input, *model.graph.output):
        sizes_in_file = value.type.tensor_type.shape.dim
        for axis in lifter.varying(value.name) if len(sizes_in_file) else ():
            is_plain = sizes_in_file[axis].dim_value == length
            sizes_in_file[axis].dim_param = "sequence" if is_plain else f"{value.name}_{axis}"
    lifter.editor.prune()
    lifter.editor.forget_shapes()


def _shape(value: Value) -> tuple[int, ...]:
    return () if value is None or isinstance(value, list) else tuple(value.shape)


class _Lifter:
    def __init__(self, model: ModelProto, planner: Planner) -> None:
        self._planner, self.editor = planner, Editor(model)
        self.long, self.short = Environment(planner.weights), Environment(planner.weights)

    def varying(self, name: str) -> list[int]:
        pairs = zip(_shape(self.long[name]), _shape(self.short[name]), strict=False)
        return [axis for axis, (long, short) in enumerate(pairs) if long != short]

    def run(self, node: OnnxNode) -> None:
        self._planner.instruction(node).run(self.long)
        repairs: dict[str, Callable[[OnnxNode, NodeProto], None]] = {
            "Reshape": self._reshape,
            "Gather": self._gather,
            "GatherND": self._cut_positions,
            "Expand": self._expand,
            **dict.fromkeys(_BROADCASTING, self._cut_operands),
        }
        proto = self.editor.producers.get(node.outputs[0])
        follows = any(map(self.varying, filter(None, node.inputs)))
        try:
            if follows and proto is not None and proto is node.proto and node.op_type in repairs:
                repairs[node.op_type](node, proto)
                node = replace(node, inputs=tuple(proto.input))
            self._planner.instruction(node).run(self.short)
            shapes = [_shape(values[node.outputs[0]]) for values in (self.long, self.short)]
            if len(shapes[0]) != len(shapes[1]) or math.prod(shapes[1]) == 0 < math.prod(shapes[0]):
                raise ValueError("it takes positions that a shorter sequence lacks")
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f'sequence="dynamic" is prevented by {node}: {error}') from error

    def _constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = self.editor.constant("sequence_sizes", np.array(values, dtype))
        self.short[name] = Known(np.array(values, dtype))
        return name

    def _add(self, site: NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = self.editor.insert(site, op_type, list(inputs), **attributes)
        node = OnnxNode(op_type, "", 13, name, tuple(inputs), (name,), attributes)
        self._planner.instruction(node).run(self.short)
        return name

    def _size(self, site: NodeProto, name: str, axis: int) -> str:
        return self._add(site, "Gather", [self._add(site, "Shape", [name]), self._constant([axis])])

    def _set_entries(self, node: OnnxNode, site: NodeProto, sizes: dict[int, str]) -> None:
        """Replace these entries of the node's list of sizes, where it has them as plain numbers."""
        long, short = (as_numbers(values[node.inputs[1]]) for values in (self.long, self.short))
        sizes = {at: name for at, name in sizes.items() if long[at] == short[at] > 1}
        if not sizes:
            return
        pieces = [
            sizes.get(at) or self._add(site, "Gather", [node.inputs[1], self._constant([at])])
            for at in range(len(long))
        ]
        site.input[1] = self._add(site, "Concat", pieces, axis=0)

    def _reshape(self, node: OnnxNode, site: NodeProto) -> None:
        before, after = _shape(self.long[node.inputs[0]]), _shape(self.long[node.outputs[0]])
        short, sizes, shares = (
            _shape(self.short[node.inputs[0]]),
            dict[int, str](),
            dict[int, int](),
        )
        for axis in self.varying(node.inputs[0]):
            # The part of the axis that is the sequence may have been merged with its neighbours.
            length = before[axis] // math.gcd(before[axis], short[axis])
            start = math.prod(before[:axis])
            fits = [
                at
                for at, size in enumerate(after)
                if math.prod(after[: at + 1]) > start
                and math.prod(after[:at]) < start * before[axis]
                if shares.get(at, size) % length == 0
            ]
            whole = [at for at in fits if shares.get(at, after[at]) % before[axis] == 0]
            wanted = _shape(self.long[self._sequence_input()])[1]
            exact = [at for at in fits if after[at] == wanted]
            if not whole and len(exact) != 1:
                raise ValueError("it splits the sequence into parts of fixed sizes")
            at = (whole or exact)[0]
            # An axis may hold the batch as well, so scale by the sequence itself where that fits.
            name, along, full = node.inputs[0], axis, before[axis]
            if before[axis] * (wanted // 2) == short[axis] * wanted:
                name, along, full = self._sequence_input(), 1, wanted
            entry = sizes.get(at) or self._add(
                site, "Gather", [node.inputs[1], self._constant([at])]
            )
            scaled = self._add(site, "Mul", [entry, self._size(site, name, along)])
            sizes[at] = self._add(site, "Div", [scaled, self._constant([full])])
            shares[at] = max(shares.get(at, after[at]) // full, 1)
        self._set_entries(node, site, sizes)

    def _sequence_input(self) -> str:
        return next(value.name for value in self.editor.graph.input if self.varying(value.name))

    def _expand(self, node: OnnxNode, site: NodeProto) -> None:
        offset = len(as_numbers(self.long[node.inputs[1]])) - len(_shape(self.long[node.inputs[0]]))
        axes = [axis for axis in self.varying(node.inputs[0]) if axis + offset >= 0]
        self._set_entries(node, site, {axis + offset: self._constant([1]) for axis in axes})

    def _cut_positions(self, node: OnnxNode, site: NodeProto) -> None:
        """Indices that list every position list those that there are."""
        data, indices = node.inputs[0], node.inputs[1]
        if self.varying(indices):
            return
        for axis in self.varying(data)[:1]:
            length, shape = _shape(self.long[data])[axis], _shape(self.long[indices])
            listing = [at for at, size in enumerate(shape) if size == length]
            for at in listing[:1] if node.op_type == "GatherND" else listing[-1:]:
                bounds = [self._constant([0]), self._size(site, data, axis), self._constant([at])]
                site.input[1] = self._add(site, "Slice", [indices, *bounds])

    def _gather(self, node: OnnxNode, site: NodeProto) -> None:
        shape, indices = _shape(self.long[node.inputs[0]]), self.long[node.inputs[1]]
        axis = node.attributes.get("axis", 0) % len(shape)
        if axis in self.varying(node.inputs[0]) and isinstance(indices, Known):
            array = as_array(indices)
            if array.size == 1 and array.item() == shape[axis] - 1:
                site.input[1] = self._constant(np.full(array.shape, -1), array.dtype)
        if axis in self.varying(node.inputs[0]):
            self._cut_positions(node, site)

    def _cut_operands(self, node: OnnxNode, site: NodeProto) -> None:
        # Axes count from the end here, as broadcasting lines them up.
        peers = {
            axis - len(_shape(self.long[name])): name
            for name in node.inputs
            for axis in self.varying(name)
        }
        if node.op_type == "Concat":
            rank = len(_shape(self.long[node.outputs[0]]))
            peers.pop(node.attributes["axis"] % rank - rank, None)
        for position, name in enumerate(node.inputs):
            shape = _shape(self.short[name])
            for back, peer in peers.items():
                if -back <= len(shape) and 1 < shape[back] == _shape(self.long[peer])[back]:
                    end = self._size(site, peer, len(_shape(self.long[peer])) + back)
                    bounds = [self._constant([0]), end, self._constant([len(shape) + back])]
                    site.input[position] = self._add(site, "Slice", [site.input[position], *bounds])
