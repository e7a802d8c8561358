"""Groups the stored tensors into layers, and names them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tynx.extend.graph import Statement, Value, settings_key
from tynx_onnx._convert.forms import output_padding
from tynx_onnx._convert.names import Names
from tynx_onnx._convert.network import Network, Rewriter, becomes, rewrite
from tynx_onnx._ir.graph import OnnxNode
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
    statement: Statement
    """The first statement that applies it."""
    parts: dict[str, Value]
    """Its tensors, by the target's names for them."""


def operands(statement: Statement) -> tuple[Value, Sequence[Value]]:
    """What a layer is applied to, and its own tensors."""
    if statement.name == "take":
        return statement.inputs[1], statement.inputs[:1]
    return statement.inputs[0], statement.inputs[1:]


def orient_linear_weights(network: Network, transposed: bool) -> None:
    """Store weights in the target's layout, unless something else reads them as they are."""
    turned: dict[Value, Value] = {}
    wrong_uses: dict[Value, int] = defaultdict(int)
    for statement in network.statements:
        if statement.name == "linear" and statement.settings["transposed"] != transposed:
            wrong_uses[statement.inputs[1]] += 1

    def rule(rewriter: Rewriter, statement: Statement) -> Statement | None:
        if statement.name != "linear" or statement.settings["transposed"] == transposed:
            return None
        x, weight, *bias = statement.inputs
        if weight not in turned:
            if weight in rewriter.stored and rewriter.uses[weight] == wrong_uses[weight]:
                turned[weight] = rewriter.store(weight, rewriter.stored[weight].array.T)
            else:
                shape = weight.shape[::-1]
                turned[weight] = rewriter.emit("permute", [weight], shape, x.dtype, axes=(1, 0))
        return becomes(statement, "linear", [x, turned[weight], *bias], transposed=transposed)

    rewrite(network, rule)


class Layers:
    """The members of the model's class: its layers, and the tensors that belong to none.

    `parts` gives the target's names for a statement's tensors, or None if it has no such layer.
    """

    def __init__(
        self, network: Network, names: Names, parts: Callable[[Statement], Sequence[str] | None]
    ) -> None:
        self._network, self._names = network, names
        self.applied: dict[Value, Layer] = {}
        """The layer that computes each value."""
        self.all: list[Layer] = []
        self.paths: dict[Value, str] = {}
        """Each tensor's key in the weights file."""
        known: dict[object, Layer] = {}
        for statement in network.statements:
            keys = parts(statement) if _is_layer(network, statement) else None
            if keys is None:
                continue
            x, own = operands(statement)
            settings = {name: value for name, value in statement.settings.items() if name != "size"}
            # The input's rank picks a batch norm's class, and its size a deconvolution's padding.
            variant = len(x.shape) if statement.name == "batch_norm" else None
            extra = output_padding(statement) if statement.name == "conv_input_grad" else None
            identity = statement.name, tuple(own), settings_key(settings), variant, extra
            if identity not in known and len(set(own) - self.paths.keys()) == len(own):
                layer = Layer(
                    self._layer_name(statement), statement, dict(zip(keys, own, strict=False))
                )
                known[identity] = layer
                self.all.append(layer)
                self.paths |= {value: f"{layer.name}.{key}" for key, value in layer.parts.items()}
            if identity in known:
                self.applied[statement.outputs[0]] = known[identity]
        self.loose: dict[Value, str] = {}

    def path(self, value: Value) -> str:
        """A stored tensor's place in the model. One outside the layers gets it on first use."""
        if value not in self.paths:
            entry = self._network.stored[value]
            kind = "weight" if entry.trains else "constant"
            wanted = entry.name
            if not wanted or is_generated(wanted):
                labels = (
                    statement.label
                    for statement in self._network.statements
                    if value in statement.inputs
                )
                scope = _scope(self._network.nodes.get(next(labels, "")))
                wanted = scope and f"{scope}_{kind}"
            name = self._names.claim(wanted, kind)
            self.loose[value] = self.paths[value] = name
        return self.paths[value]

    def _layer_name(self, statement: Statement) -> str:
        own = operands(statement)[1]
        own = [*own[2:], *own[:2]] if statement.name == "batch_norm" else own
        names = [self._network.stored[value].name for value in own]
        node = self._network.nodes.get(statement.label)
        return self._names.claim(_shared_name(names, node), _KINDS[statement.name])


def _shared_name(names: Sequence[str], node: OnnxNode | None) -> str:
    """The name of the layer that has these tensors, and came from this node."""
    names = [name for name in names if name and not is_generated(name)]
    for name in names:
        if match := _LEAF.fullmatch(name):
            return match[1]
    if names and names[0] not in ("weight", "W", "w"):
        return names[0]
    return _scope(node)


def _scope(node: OnnxNode | None) -> str:
    """A node's name, without what an exporter has made up."""
    if node is None:
        return ""
    if node.name.startswith("/"):
        return node.name.rpartition("/")[0]
    scope = re.sub(rf"^node_.*|(^|[/_]){re.escape(node.op_type)}(_?\d+)?$", "", node.name)
    return "" if is_generated(scope) else scope


def _is_layer(network: Network, statement: Statement) -> bool:
    if statement.name not in _KINDS:
        return False
    own = operands(statement)[1]
    if not all(value in network.stored and all(value.shape) for value in own):
        return False
    if statement.name == "take" and (len(own[0].shape) != 2 or statement.settings["axis"]):
        return False
    return network.stored[own[2 if statement.name == "batch_norm" else 0]].trains
