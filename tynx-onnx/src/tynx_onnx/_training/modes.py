"""The graph as it runs after `train()` and after `eval()`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import tynx
from tynx import Tensor
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._operators._binding.registry import lowers

DOMAIN = "tynx.training"


def has_modes(graph: OnnxGraph) -> bool:
    return any(_depends_on_mode(node) for node in graph.walk())


def _depends_on_mode(node: OnnxNode) -> bool:
    return not node.domain and node.op_type in ("BatchNormalization", "Dropout")


def in_mode(
    graph: OnnxGraph, training: bool, buffers: Collection[str], stored: Collection[str]
) -> OnnxGraph:
    """Rewrite batch norm and dropout, whichever mode the file was exported in."""
    read = {name for node in graph.nodes for name in node.needs} | set(graph.outputs)
    nodes, updates = [], []
    aliases: dict[str, str] = {}
    latest: dict[str, str] = {}  # A norm that is applied again goes on from its new statistics.
    for node in graph.nodes:
        if node.op_type == "Identity" and node.inputs and node.outputs:
            aliases[node.outputs[0]] = aliases.get(node.inputs[0], node.inputs[0])
        elif node.subgraphs:
            attributes = {
                key: in_mode(value, training, buffers, stored)
                if type(value) is OnnxGraph
                else value
                for key, value in node.attributes.items()
            }
            node = replace(node, attributes=attributes)
        elif _depends_on_mode(node) and node.op_type == "Dropout":
            node = _dropout_in_mode(node, training, stored)
        elif _depends_on_mode(node) and read.isdisjoint(node.outputs[1:]):
            node, update = _batch_norm_in_mode(node, training, buffers, latest, aliases)
            updates += update
        nodes.append(node)
    # The writes come last, so that all before them is still one captured stretch.
    return OnnxGraph(nodes + updates, graph.inputs, graph.outputs)


def _dropout_in_mode(node: OnnxNode, training: bool, stored: Collection[str]) -> OnnxNode:
    if len(node.inputs) > 2 and node.inputs[2] and node.inputs[2] not in stored:
        return node  # The caller switches it, through an input.
    if not training:
        attributes = {**node.attributes, "is_test": 1} if node.opset < 7 else node.attributes
        return replace(node, inputs=node.inputs[:1], attributes=attributes)
    ratio = {key: value for key, value in node.attributes.items() if key == "ratio"}
    return replace(node, domain=DOMAIN, inputs=node.inputs[:2], attributes=ratio)


def _batch_norm_in_mode(
    node: OnnxNode,
    training: bool,
    buffers: Collection[str],
    latest: dict[str, str],
    aliases: dict[str, str],
) -> tuple[OnnxNode, list[OnnxNode]]:
    statistics = [aliases.get(name, name) for name in node.inputs[3:5]]
    if not training or not node.attributes.get("spatial", 1):
        attributes = {k: v for k, v in node.attributes.items() if k != "training_mode"}
        attributes.update({"is_test": 1} if node.opset < 7 else {})
        return replace(node, outputs=node.outputs[:1], attributes=attributes), []
    attributes = {k: v for k, v in node.attributes.items() if k in ("epsilon", "momentum")}
    # No name in a file can collide with these: protobuf text has no lone surrogates.
    moved = [f"{node.outputs[0]}\ud800{index}" for index in range(2)]
    updates = [
        OnnxNode("Assign", DOMAIN, 1, node.label, (target, value), (), {})
        for target, value in zip(statistics, moved, strict=True)
        if target in buffers
    ]
    inputs = (*node.inputs[:3], *(latest.get(name, name) for name in statistics))
    latest.update(pair for pair in zip(statistics, moved, strict=True) if pair[0] in buffers)
    outputs = (node.outputs[0], *moved)
    node = replace(node, domain=DOMAIN, inputs=inputs, outputs=outputs, attributes=attributes)
    return node, updates


@lowers("Dropout", domain=DOMAIN)
def _dropout(x: Tensor, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    if not 0 <= ratio < 1:
        raise ValueError(f"expected a ratio in [0, 1), got {ratio}")
    kept = tynx.rand(x.shape, device=x.device) >= ratio
    return x * (kept.to(x.dtype) * (1 / (1 - ratio))), kept


@lowers("BatchNormalization", domain=DOMAIN)
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> tuple[Tensor, Tensor, Tensor]:
    """As in PyTorch, whose running variance is the unbiased one."""
    wide = tynx.float64 if x.dtype == tynx.float64 else tynx.float32
    new_mean, new_variance = mean.detach().to(wide).clone(), variance.detach().to(wide).clone()
    y = tynx.nn.functional.batch_norm(
        x.to(wide),
        new_mean,
        new_variance,
        scale.to(wide),
        bias.to(wide),
        True,
        1 - momentum,
        epsilon,
    )
    return y.to(x.dtype), new_mean, new_variance


@lowers("Assign", domain=DOMAIN, eager=True)
def _assign(target: Tensor, value: Tensor) -> None:
    with tynx.no_grad():
        target.copy_(value)
