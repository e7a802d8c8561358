"""Groups the stored tensors into layers, and names them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tynx._capture.builder import settings_key
from tynx._capture.program import Value
from tynx_onnx._convert.forms import output_padding
from tynx_onnx._convert.names import Names
from tynx_onnx._convert.network import Network, Rewriter, becomes, rewrite
from tynx_onnx._graph import Node
from tynx_onnx._traced import Step
from tynx_onnx._training.roles import is_generated

_LEAF = re.compile(
    r"(.+?)(?:_MatMul|_Add)?[._/](?:weights?|kernel|W|w|bias|B|b|gamma|beta|scale|embeddings)(?::0)?"
)
_KINDS = {
    "linear": "linear",
    "conv": "conv",
    "conv_input_grad": "deconv",
    "layer_norm": "norm",
    "batch_norm": "batch_norm",
    "take": "embedding",
}


class Layer(NamedTuple):
    name: str
    step: Step
    """The first step that applies it."""
    parts: dict[str, Value]
    """Its tensors, by the target's names for them."""


def operands(step: Step) -> tuple[Value, Sequence[Value]]:
    """What a layer is applied to, and its own tensors."""
    if step.name == "take":
        return step.inputs[1], step.inputs[:1]
    return step.inputs[0], step.inputs[1:]


def orient_linear_weights(network: Network, transposed: bool) -> None:
    """Store weights in the target's layout, unless something else reads them as they are."""
    turned: dict[Value, Value] = {}
    wrong_uses: dict[Value, int] = defaultdict(int)
    for step in network.steps:
        if step.name == "linear" and step.settings["transposed"] != transposed:
            wrong_uses[step.inputs[1]] += 1

    def rule(rewriter: Rewriter, step: Step) -> Step | None:
        if step.name != "linear" or step.settings["transposed"] == transposed:
            return None
        x, weight, *bias = step.inputs
        if weight not in turned:
            if weight in rewriter.stored and rewriter.uses[weight] == wrong_uses[weight]:
                turned[weight] = rewriter.store(weight, rewriter.stored[weight].array.T)
            else:
                shape = weight.shape[::-1]
                turned[weight] = rewriter.emit("permute", [weight], shape, x.dtype, axes=(1, 0))
        return becomes(step, "linear", [x, turned[weight], *bias], transposed=transposed)

    rewrite(network, rule)


class Layers:
    """The members of the model's class: its layers, and the tensors that belong to none.

    `parts` gives the target's names for a step's tensors, or None if it has no such layer.
    """

    def __init__(
        self, network: Network, names: Names, parts: Callable[[Step], Sequence[str] | None]
    ) -> None:
        self._network, self._names = network, names
        self.applied: dict[Value, Layer] = {}
        """The layer that computes each value."""
        self.all: list[Layer] = []
        self.paths: dict[Value, str] = {}
        """Each tensor's key in the weights file."""
        known: dict[object, Layer] = {}
        for step in network.steps:
            keys = parts(step) if _is_layer(network, step) else None
            if keys is None:
                continue
            x, own = operands(step)
            settings = {name: value for name, value in step.settings.items() if name != "size"}
            # The input's rank picks a batch norm's class, and its size a deconvolution's padding.
            variant = len(x.shape) if step.name == "batch_norm" else None
            extra = output_padding(step) if step.name == "conv_input_grad" else None
            identity = step.name, tuple(own), settings_key(settings), variant, extra
            if identity not in known and len(set(own) - self.paths.keys()) == len(own):
                layer = Layer(self._layer_name(step), step, dict(zip(keys, own, strict=False)))
                known[identity] = layer
                self.all.append(layer)
                self.paths |= {value: f"{layer.name}.{key}" for key, value in layer.parts.items()}
            if identity in known:
                self.applied[step.outputs[0]] = known[identity]
        self.loose: dict[Value, str] = {}

    def path(self, value: Value) -> str:
        """A stored tensor's place in the model. One outside the layers gets it on first use."""
        if value not in self.paths:
            entry = self._network.stored[value]
            kind = "weight" if entry.trains else "constant"
            wanted = entry.name
            if not wanted or is_generated(wanted):
                labels = (step.label for step in self._network.steps if value in step.inputs)
                scope = _scope(self._network.nodes.get(next(labels, "")))
                wanted = scope and f"{scope}_{kind}"
            name = self._names.claim(wanted, kind)
            self.loose[value] = self.paths[value] = name
        return self.paths[value]

    def _layer_name(self, step: Step) -> str:
        own = operands(step)[1]
        own = [*own[2:], *own[:2]] if step.name == "batch_norm" else own
        names = [self._network.stored[value].name for value in own]
        node = self._network.nodes.get(step.label)
        return self._names.claim(_shared_name(names, node), _KINDS[step.name])


def _shared_name(names: Sequence[str], node: Node | None) -> str:
    """The name of the layer that has these tensors, and came from this node."""
    names = [name for name in names if name and not is_generated(name)]
    for name in names:
        if match := _LEAF.fullmatch(name):
            return match[1]
    if names and names[0] not in ("weight", "W", "w"):
        return names[0]
    return _scope(node)


def _scope(node: Node | None) -> str:
    """A node's name, without what an exporter has made up."""
    if node is None:
        return ""
    if node.name.startswith("/"):
        return node.name.rpartition("/")[0]
    scope = re.sub(rf"^node_.*|(^|[/_]){re.escape(node.op_type)}(_?\d+)?$", "", node.name)
    return "" if is_generated(scope) else scope


def _is_layer(network: Network, step: Step) -> bool:
    if step.name not in _KINDS:
        return False
    own = operands(step)[1]
    if not all(value in network.stored and all(value.shape) for value in own):
        return False
    if step.name == "take" and (len(own[0].shape) != 2 or step.settings["axis"]):
        return False
    return network.stored[own[2 if step.name == "batch_norm" else 0]].trains
