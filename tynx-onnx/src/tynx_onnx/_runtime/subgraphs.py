"""Runs a lowering that has graphs among its attributes, as the search operators do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding.call import Call
from tynx_onnx._operators._binding.registry import Lowering
from tynx_onnx._operators._binding.signature import Subgraph
from tynx_onnx._runtime.interpreter import Environment, Instruction


class SubgraphInstruction(Instruction):
    eager = True

    def __init__(
        self, node: OnnxNode, lowering: Lowering, plan: Callable[[OnnxGraph], Any]
    ) -> None:
        super().__init__(node)
        self._lowering = lowering
        self._graphs: dict[str, tuple[Any, list[ValueInfo]]] = {}
        for attribute in node.proto.attribute if node.proto is not None else ():
            if isinstance(graph := node.attributes.get(attribute.name), OnnxGraph):
                stored = {tensor.name for tensor in attribute.g.initializer}
                inputs = [
                    ValueInfo(v.name, v.type) for v in attribute.g.input if v.name not in stored
                ]
                self._graphs[attribute.name] = plan(graph), inputs

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        bound = {
            name: Subgraph(partial(runner, outer=environment), declared)
            for name, (runner, declared) in self._graphs.items()
        }
        node = replace(self.node, attributes=self.node.attributes | bound)
        return Call(self._lowering, node)(inputs, environment.device)
