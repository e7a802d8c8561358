"""`replace_head`: finds the layers of a classifier or a detector, and gives them new weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

import tynx
from tynx_onnx._editing import head
from tynx_onnx._editing.detector import Classes, Probe, last_layers
from tynx_onnx._editing.float_ending import LAYERS, float_ending
from tynx_onnx._editing.head import NewWeight
from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.editor import Editor
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.values import Value
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._training.encodings import Encoding, following
from tynx_onnx._training.names import unquantised

_Constant = Callable[[Imported, Weights, str], NDArray[Any] | None]


class NewHead(NamedTuple):
    """What `Model` has, and the encodings that it gains."""

    names: Mapping[str, str]
    computed: Mapping[str, Callable[[], Value]]
    constant: _Constant
    quantises: bool
    encodings: dict[str, Encoding]

    def replaced(self, imported: Imported, classes: int, output: str | None) -> Imported:
        outputs = imported.graph.outputs
        first = outputs[0] if output is None else output
        layers = last_layers(imported.graph, [first])
        targets = [
            self._read(imported, node.inputs[1])
            for node in imported.graph.pruned([first]).nodes[-6:]
            if node.op_type == "Reshape" and len(node.inputs) > 1
        ]
        has_anchors = any(target is not None and target.size == 5 for target in targets)
        if layers and all("Conv" in layer.op_type for layer in layers):
            scales = last_layers(imported.graph, outputs) if output is None else layers
            scales = [layer for layer in scales if "Conv" in layer.op_type]
            if (len(layers) > 1 and self._is_joined(imported, first)) or has_anchors:
                others = len(scales) < len(last_layers(imported.graph, outputs))
                return self._of_detector(imported, classes, scales, others and output is not None)
        wanted = self._wanted_names(imported, layers)

        def change(draft: Imported) -> dict[str, Value]:
            constant = partial(self._read, draft)
            created = head.replace_head(draft.proto, first, classes, constant, self.names, wanted)
            return self._drawn(draft, created)

        return self._in_floats(imported, layers).edited(change)

    def _is_joined(self, imported: Imported, output: str) -> bool:
        """Whether a Concat follows the last layers."""
        last = {layer.outputs[0] for layer in last_layers(imported.graph, [output])}
        for node in imported.graph.pruned([output]).nodes:
            if not last.isdisjoint(node.inputs) and node.op_type != "Shape":
                if node.op_type.endswith("Concat"):
                    return True
                last.update(node.outputs)
        return False

    def _weights(self, imported: Imported) -> Weights:
        return Weights(imported.values, imported.device, self.computed)

    def _read(self, imported: Imported, name: str) -> NDArray[Any] | None:
        return self.constant(imported, self._weights(imported), name)

    def _in_floats(self, imported: Imported, layers: list[OnnxNode]) -> Imported:
        def change(draft: Imported) -> None:
            editor = Editor(draft.proto)
            ends = (editor.producers.get(node.outputs[0]) for node in draft.graph.nodes)
            float_ending(editor, [node for node in ends if node], [n.outputs[0] for n in layers])

        return imported.edited(change)

    def _codes(self, imported: Imported, name: str) -> str | None:
        """The stored integers that a weight is made of, if it is."""
        producers = {node.outputs[0]: node for node in imported.graph.pruned([name]).nodes}
        while name in producers and producers[name].inputs:
            name = producers[name].inputs[0]
        return (
            name if name in imported.stored and imported.stored[name].dtype not in FLOATS else None
        )

    def _wanted_names(self, imported: Imported, layers: list[OnnxNode]) -> dict[str, str]:
        """For a quantised layer, the names that its weights had as floats."""
        codes = [self._codes(imported, n.inputs[LAYERS[n.op_type][1]]) for n in layers[-1:]]
        if not any(codes):
            return {}
        weight = unquantised(self.names[str(codes[0])])
        return {"weight": weight, "bias": weight.removesuffix("weight") + "bias"}

    def _drawn(self, draft: Imported, created: list[NewWeight]) -> dict[str, Value]:
        added: dict[str, Value] = {}
        editor = Editor(draft.proto)
        for new in created:
            draws = 2 * tynx.rand(new.shape, device=draft.device) - 1
            bound, centre = (tynx.tensor(np.float32(x), device=draft.device) for x in new[3:])
            values, name = (draws * bound + centre).to(new.dtype), new.name
            if self.quantises and new.dtype == "float32" and sum(n > 1 for n in new.shape) > 1:
                name = self._quantise(editor, new)
            added[name] = tynx.nn.Parameter(values.float() if values.dtype.itemsize < 4 else values)
        return added

    def _quantise(self, editor: Editor, new: NewWeight) -> str:
        codes = editor.fresh(f"{new.name}_quantized")
        tensor = next(each for each in editor.graph.initializer if each.name == new.name)
        tensor.name, tensor.data_type = codes, tensor.INT8
        scale = editor.constant(f"{new.name}_scale", np.ones((), np.float32))
        zero = editor.constant(f"{new.name}_zero", np.zeros((), np.int8))
        node = NodeProto(op_type="DequantizeLinear", input=[codes, scale, zero], output=[new.name])
        editor.graph.node.insert(0, node)
        self.encodings[codes] = following(new.shape, scale)
        return codes

    def _of_detector(
        self, imported: Imported, count: int, layers: list[OnnxNode], others: bool
    ) -> Imported:
        trial = self._in_floats(imported, layers)
        classes = Probe(trial, self._weights(trial)).classes(layers, others)
        layers = [layer for layer in layers if layer.outputs[0] in classes]
        if any(layer.op_type != "Conv" for layer in layers) and any(
            c.first for c in classes.values()
        ):
            raise ValueError("cannot replace integer layers that give both boxes and classes")

        def change(draft: Imported) -> dict[str, Value]:
            Probe(draft, self._weights(draft)).resize(draft.proto, classes, count)
            editor, sites = Editor(draft.proto), []
            for name, each in classes.items():
                node = editor.producers[name]
                for position in range(1, len(node.input)):
                    old = self._read(draft, node.input[position])
                    assert old is not None
                    sites.append((node, position, _resized(old, each, count, position == 2)))
            return self._drawn(draft, head.renew(draft.proto, sites, self.names, {}))

        result = self._in_floats(imported, layers).edited(change)
        kept = {
            k: f for k, f in self.computed.items() if result.values.get(k) is imported.values.get(k)
        }
        try:
            Probe(result, Weights(result.values, result.device, kept))
        except (ValueError, IndexError) as error:
            raise ValueError(f"cannot change the number of classes: {error}") from error
        return result


def _resized(old: NDArray[Any], classes: Classes, count: int, is_bias: bool) -> NewWeight:
    """The channels of boxes keep their weights. A class starts as rare as the old ones were."""
    channels = classes.channels(len(old), count)
    is_new = (channels < 0).reshape(-1, *[1] * (old.ndim - 1))
    prior = np.delete(old, channels[channels >= 0], 0).mean() if is_bias else 0
    centre = np.where(is_new, np.clip(prior, -10, 0), old[channels])
    bound = is_new * (0.01 if is_bias else (old.size // len(old)) ** -0.5)
    return NewWeight("", centre.shape, old.dtype.name, bound, centre)
