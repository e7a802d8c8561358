"""Finds a detector's class layers, one for each scale, and resizes what follows them.

The file doesn't say which numbers are classes, so the graph is run with marked values in place of
its last layers' results, to see where each goes.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from tynx_onnx._editing.float_ending import LAYERS
from tynx_onnx._ir.dtypes import numpy_dtype
from tynx_onnx._ir.editor import Editor
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Value, as_array, upload
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._runtime.interpreter import Environment, Weights
from tynx_onnx._runtime.runner import Planner

_Array = NDArray[Any]
_BOX_AND_OBJECTNESS = 5
_PASSING = frozenset(
    {
        "Add",
        "Cast",
        "Concat",
        "Div",
        "Exp",
        "Flatten",
        "Identity",
        "LogSoftmax",
        "Mul",
        "Pow",
        "Sub",
    }
    | {"Reshape", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "Transpose", "Unsqueeze"}
)


class Classes(NamedTuple):
    """Which channels of a layer are classes: `number` from `first`, in each anchor's `stride`."""

    first: int
    number: int
    stride: int

    def channels(self, width: int, count: int) -> _Array:
        """For a layer with `count` classes, the old channel that each keeps, or -1 for a class."""
        old = np.arange(width).reshape(-1, self.stride)
        new = np.full((len(old), count), -1)
        return np.hstack([old[:, : self.first], new, old[:, self.first + self.number :]]).reshape(
            -1
        )


def last_layers(graph: OnnxGraph, outputs: Collection[str]) -> list[OnnxNode]:
    """The layers with weights from which these outputs are computed with no other between."""
    from_data = set(graph.inputs)
    for node in graph.nodes:
        if not from_data.isdisjoint(node.needs):
            from_data.update(node.outputs)
    needed, found = set(outputs), []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs) or node.outputs[0] not in from_data:
            continue
        if node.op_type in LAYERS and node.inputs[LAYERS[node.op_type][1]] not in from_data:
            found.append(node)
        elif node.op_type not in ("Shape", "Size", "DynamicQuantizeLinear"):
            needed.update(node.needs)
    return found[::-1]


class Probe:
    def __init__(self, imported: Imported, weights: Weights) -> None:
        self._graph, self._proto = imported.graph, imported.proto
        planner = Planner(imported.graph, weights, simplify=False)
        self._instructions = [planner.instruction(node) for node in imported.graph.nodes]
        self._values = Environment(weights)
        for info in imported.interface.inputs:
            free = [1, *[128] * len(info.shape)]
            shape = [n if isinstance(n, int) else free[axis] for axis, n in enumerate(info.shape)]
            self._values[info.name] = upload(
                np.ones(shape, numpy_dtype(str(info.dtype))), weights.device
            )
        for instruction in self._instructions:
            instruction.run(self._values)

    def shape(self, name: str) -> tuple[int, ...]:
        return as_array(self._values[name]).shape

    def _with(self, marks: Mapping[str, Any]) -> dict[str, Value]:
        """All that follows these results, if their channels held these values."""
        values = Environment(self._values)
        changed = set(marks)
        for name, mark in marks.items():
            old = as_array(self._values[name])
            column = np.reshape(mark, (-1, *[1] * (old.ndim - 2)))
            values[name] = upload(
                np.broadcast_to(column, old.shape).astype(old.dtype), values.device
            )
        for instruction in self._instructions:
            if not changed.isdisjoint(instruction.needs) and instruction.outputs[0] not in marks:
                instruction.run(values)
                changed.update(instruction.outputs)
        return {name: values[name] for name in changed}

    def _stride(self, name: str) -> int:
        """The channels of one anchor: a Reshape gives them an axis of their own."""
        width = self.shape(name)[1]
        marked = self._with({name: np.arange(width)})
        for node in self._graph.nodes:
            if node.op_type in ("Concat", "Split") and node.outputs[0] in marked:
                break
            if node.op_type == "Reshape" and node.outputs[0] in marked:
                array = as_array(marked[node.outputs[0]])
                for axis, size in enumerate(array.shape):
                    line = np.moveaxis(array, axis, -1).reshape(-1, size)[0]
                    if size > 1 and (line == np.arange(size)).all():
                        return int(size)
        return width

    def classes(self, layers: list[OnnxNode], others: bool) -> dict[str, Classes]:
        """`others` says whether the model has further last layers, which may give the boxes."""
        names = [layer.outputs[0] for layer in layers]
        strides = {name: self._stride(name) for name in names}
        # Classes are what reaches an output through a Sigmoid and nothing else.
        marks = dict(zip(names, np.linspace(-1.7, 1.3, len(names)), strict=True))
        marked = self._with(marks)
        ends = [
            as_array(marked[name]).reshape(-1) for name in self._graph.outputs if name in marked
        ]
        flat = np.concatenate(ends).astype(np.float64)
        scores, last = {}, {}
        for name, mark in marks.items():
            at = np.flatnonzero(np.abs(flat - 1 / (1 + np.exp(-mark))) < 1e-3)
            share = len(at) / np.prod(self.shape(name))
            scores[name], last[name] = (
                min(round(share * strides[name]), strides[name]),
                at[-1:].sum(),
            )
        whole = [name for name in names if scores[name] == strides[name] == self.shape(name)[1]]
        if whole:
            widest = max(strides[name] for name in whole)
            # One class is as wide as the objectness, and comes after it.
            ordered = sorted(
                (name for name in whole if strides[name] == widest), key=last.__getitem__
            )
            by_scale = {self.shape(name)[2:]: name for name in ordered}
            return {
                name: Classes(0, widest, widest)
                for name in (ordered if widest > 1 else by_scale.values())
            }
        named, stride = self._count_of_names(), strides[names[0]]
        if len(set(strides.values())) == 1:
            has_boxes = not others and (
                stride < self.shape(names[0])[1] or 0 < scores[names[0]] < stride
            )
            first = _BOX_AND_OBJECTNESS * has_boxes
            count = named if has_boxes and 0 < named <= stride - first else stride - first
            if count > 0:
                return dict.fromkeys(names, Classes(first, count, stride))
        if chosen := [name for name in names if strides[name] == named]:
            return dict.fromkeys(chosen, Classes(0, named, named))
        raise ValueError(
            f"cannot tell which of the last layers, of {sorted(set(strides.values()))} channels, "
            "give classes: none ends in a Sigmoid; name the output of the classes with output="
        )

    def _count_of_names(self) -> int:
        for entry in self._proto.metadata_props:
            if entry.key == "names":
                with contextlib.suppress(ValueError, SyntaxError, TypeError):
                    return len(ast.literal_eval(entry.value))
        return 0

    def resize(self, model: ModelProto, classes: Mapping[str, Classes], count: int) -> None:
        """Edit the sizes that are written after the class layers, and those of the outputs."""
        lasts = {
            name: np.arange(self.shape(name)[1]) % each.stride == each.first + each.number - 1
            for name, each in classes.items()
        }
        plain, raised = self._with(dict.fromkeys(classes, 0)), self._with(lasts)
        growth = count - next(iter(classes.values())).number
        # For each value, the axis of the classes, and where on it each anchor's last class is.
        places = {name: (1, np.flatnonzero(marks)) for name, marks in lasts.items()}
        editor = Editor(model)
        for node in self._graph.nodes:
            source = next((name for name in node.inputs if name in places), None)
            if source is None or node.op_type == "Shape":
                continue
            if node.op_type not in _PASSING:
                raise ValueError(f"cannot change the number of classes: {node} depends on it")
            for name in node.outputs:
                differs = as_array(plain[name]) != as_array(raised[name])
                if differs.any():
                    is_alike = differs.shape == self.shape(source) and node.op_type != "Transpose"
                    places[name] = places[source] if is_alike else _place(differs)
            self._resize_node(editor, node, places, growth)
        for value in model.graph.output:
            if value.name in places and len(sizes := value.type.tensor_type.shape.dim):
                axis, at = places[value.name]
                if sizes[axis].HasField("dim_value"):
                    sizes[axis].dim_value += growth * len(at)

    def _resize_node(
        self, editor: Editor, node: OnnxNode, places: Mapping[str, tuple[int, _Array]], growth: int
    ) -> None:
        proto = editor.producers[node.outputs[0]]

        def read(position: int, attribute: str) -> _Array | None:
            if "".join(node.inputs[position : position + 1]):
                return as_array(self._values[node.inputs[position]]).copy()
            return np.array(node.attributes[attribute]) if attribute in node.attributes else None

        def write(position: int, attribute: str, sizes: _Array) -> None:
            if attribute in node.attributes:
                next(each for each in proto.attribute if each.name == attribute).ints[:] = sizes
            else:
                proto.input[position] = editor.constant("head_shape", sizes)

        if node.op_type == "Reshape":
            axis, at = places[node.outputs[0]]
            holder, position = proto, 1
            # A target with dynamic sizes is joined from pieces, of which one holds the classes.
            while self._depends_on_inputs(holder.input[position]):
                holder, position = editor.producers[holder.input[position]], 0
                if holder.op_type == "Mul" and self.shape(holder.input[0])[0] > 1:
                    continue  # A batch that was lifted multiplies the file's sizes.
                if holder.op_type != "Concat":
                    return
                while axis >= (size := self.shape(holder.input[position])[0]):
                    axis, position = axis - size, position + 1
            sizes = as_array(self._values[holder.input[position]]).copy()
            sizes[axis] += growth * len(at) * (sizes[axis] > 0)
            holder.input[position] = editor.constant("head_shape", sizes)
        elif node.op_type == "Split" and node.inputs[0] in places:
            axis, rank = places[node.inputs[0]][0], len(self.shape(node.inputs[0]))
            if node.attributes.get("axis", 0) % rank == axis:
                parts = [
                    self.shape(name)[axis] + growth * (name in places) for name in node.outputs
                ]
                if read(1, "split") is None:
                    raise ValueError(f"cannot change the number of classes: {node} splits evenly")
                write(1, "split", np.array(parts, np.int64))
        elif node.op_type == "Slice":
            axis, at = places[node.inputs[0]]
            shape, axes = self.shape(node.inputs[0]), read(3, "axes")
            for position, attribute in ((1, "starts"), (2, "ends")):
                bounds = read(position, attribute)
                assert bounds is not None
                on_axis = (np.arange(len(bounds)) if axes is None else axes % len(shape)) == axis
                is_after = (bounds > at[-1]) & (bounds < 1 << 30)
                is_before = (bounds < 0) & (bounds + shape[axis] <= at[-1])
                shift = on_axis * growth * (1 * is_after - 1 * is_before)
                if shift.any() and not self._depends_on_inputs("".join(node.inputs[position:][:1])):
                    write(position, attribute, (bounds + shift).astype(bounds.dtype))

    def _depends_on_inputs(self, name: str) -> bool:
        needs = (each for node in self._graph.pruned([name]).nodes for each in node.needs)
        return not set(self._graph.inputs).isdisjoint(needs)


def _place(differs: _Array) -> tuple[int, _Array]:
    """The axis along which the fewest positions are marked."""
    hits = [
        np.moveaxis(differs, axis, 0).reshape(size, -1).any(1)
        for axis, size in enumerate(differs.shape)
    ]
    # A single class fills its axis, so it is the last of size 1 instead.
    axis = min(range(len(hits)), key=lambda axis: (hits[axis].mean(), hits[axis].size, -axis))
    return axis, np.flatnonzero(hits[axis])
