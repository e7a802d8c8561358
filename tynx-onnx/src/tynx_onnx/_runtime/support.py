"""Finds, before anything runs, every node that tynx cannot run."""

from __future__ import annotations

from typing import NamedTuple

from tynx_onnx._ir import schemas
from tynx_onnx._ir.errors import UnsupportedOperatorError
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._operators._binding import registry
from tynx_onnx._operators._binding.call import Call
from tynx_onnx._runtime import control_flow

_NODES_SHOWN = 3


class Unsupported(NamedTuple):
    op_type: str
    domain: str
    opset: int
    reason: str
    nodes: list[str]

    def __str__(self) -> str:
        nodes = ", ".join(map(repr, self.nodes[:_NODES_SHOWN]))
        if len(self.nodes) > _NODES_SHOWN:
            nodes += f" and {len(self.nodes) - _NODES_SHOWN} more"
        return (
            f"{self.op_type} (domain {self.domain or 'ai.onnx'}, opset {self.opset}) "
            f"{self.reason}: node{'s' * (len(self.nodes) > 1)} {nodes}"
        )


def unsupported(graph: OnnxGraph) -> list[Unsupported]:
    found: dict[tuple[str, str, int, str], list[str]] = {}
    for node in graph.walk():
        for reason in _problems(node):
            found.setdefault((node.op_type, node.domain, node.opset, reason), []).append(node.label)
    return [Unsupported(*key, nodes) for key, nodes in found.items()]


def require_supported(graph: OnnxGraph, label: str) -> None:
    if found := unsupported(graph):
        lines = "".join(f"\n  - {entry}" for entry in found)
        raise UnsupportedOperatorError(
            f"cannot run {label}, which has unsupported operators:{lines}\n"
            "You can define an operator yourself, with tynx.onnx.register_operator."
        )


def _problems(node: OnnxNode) -> list[str]:
    lowering = registry.find(node.domain, node.op_type, node.opset)
    if lowering is not None and lowering.by_user:
        return Call(lowering, node).problems
    if not node.domain and schemas.is_too_new(node.opset):
        return [f"is newer than opset {schemas.NEWEST_OPSET}, the last that is known"]
    if lowering is not None:
        return Call(lowering, node).problems
    if control_flow.handles(node):
        return control_flow.problems(node)
    schema = schemas.find(node.domain, node.op_type, node.opset)
    if schema is None:
        return ["is unknown"]
    unknown = [key for key in node.attributes if key not in schema.attributes]
    if unknown:
        return [f"has the unknown attribute {key!r}" for key in unknown]
    if schemas.has_typed_body(node.domain, node.op_type, node.opset):
        return []
    return ["is not implemented"]
