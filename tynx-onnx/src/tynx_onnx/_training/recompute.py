"""Runs a graph in blocks, each of which keeps only its inputs for backward."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from tynx.utils.checkpoint import checkpoint
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Value
from tynx_onnx._runtime.interpreter import Instruction
from tynx_onnx._runtime.runner import Planner
from tynx_onnx._training import uses


class BlockPlanner(Planner):
    """A capture keeps the generator that it was traced with, and each block brings its own."""

    def instruction(self, node: OnnxNode) -> Instruction:
        instruction = super().instruction(node)
        instruction.eager |= node.op_type.startswith(("Bernoulli", "Dropout", "Multinom", "Random"))
        return instruction


class Recomputing:
    """A graph as a function of its inputs, like a `Runner`."""

    def __init__(self, graph: OnnxGraph, planner: Planner) -> None:
        self._graph = graph
        self._runners = [planner.runner(block) for block in _blocks(graph)]

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        for runner in self._runners:
            given = [values[name] for name in runner.graph.inputs]
            # Backward starts with the last block, so dropping its activations would save nothing.
            results = runner(given) if runner is self._runners[-1] else checkpoint(runner, given)
            values.update(zip(runner.graph.outputs, results, strict=True))
        return [values[name] for name in self._graph.outputs]


def _blocks(graph: OnnxGraph) -> list[OnnxGraph]:
    from_data = set(graph.inputs)
    for node in graph.nodes:
        if not from_data.isdisjoint(node.needs):
            from_data.update(node.outputs)
    on_data = [node for node in graph.nodes if not from_data.isdisjoint(node.needs)]
    # What reads weights alone goes into each block that uses it.
    on_weights = OnnxGraph([n for n in graph.nodes if from_data.isdisjoint(n.needs)], [], [])
    cuts = [0, *_cuts(on_data, from_data), len(on_data)]
    blocks, wanted = [], dict.fromkeys(graph.outputs)
    for start, end in reversed(list(pairwise(cuts))):
        nodes = on_data[start:end]
        made = {name for node in nodes for name in node.outputs}
        outputs = [name for name in wanted if name in made or name not in from_data]
        needs = dict.fromkeys(name for node in nodes for name in node.needs if name not in made)
        inputs = [name for name in needs if name in from_data]
        blocks.append(
            OnnxGraph(on_weights.pruned([*needs, *outputs]).nodes + nodes, inputs, outputs)
        )
        wanted = dict.fromkeys([*(name for name in wanted if name not in outputs), *inputs])
    return blocks[::-1]


def _cuts(nodes: list[OnnxNode], from_data: Collection[str]) -> list[int]:
    """Places before a product at which the fewest activations are alive, a few products apart."""

    def is_product(node: OnnxNode) -> bool:
        has_weight = any(
            name and name not in from_data and uses.weight_name(node, at)
            for at, name in enumerate(node.inputs)
        )
        return has_weight and not node.op_type.endswith(("Normalization", "Gather", "Gelu"))

    last_use = {
        name: at
        for at, node in enumerate(nodes)
        if node.op_type not in ("Shape", "Assign")
        for name in node.needs
    }
    alive: set[str] = set()
    widths: dict[int, int] = {}
    for at, node in enumerate(nodes):
        if is_product(node):
            widths[at] = len(alive)
        if is_product(node) or (node.op_type != "Shape" and not alive.isdisjoint(node.needs)):
            alive.update(node.outputs)
        alive = {name for name in alive if last_use.get(name, 0) > at}
    # Deeper models get longer blocks, or the inputs that are kept would outweigh one block.
    spacing, cuts, count = max(math.isqrt(len(widths)) // 3, 1), [], 0
    later = sorted(widths.values())[1:]
    narrow = later[len(later) // 4] if later else 0
    for at, width in widths.items():
        if count >= spacing and width <= narrow:
            cuts.append(at)
            count = 0
        count += 1
    return cuts
