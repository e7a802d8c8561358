"""Rewrites of a decoder's graph that hold when no sequence is padded. The file stays as it is."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._language.wiring import BRANCH, IDS, MASK

ONE = "#one"
"""A constant that the rewritten graph needs."""

POSITION = "#position"
"""The input that says where in a roomy cache a token goes."""

_OPSET = 21
_PRODUCTS = {"MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "FusedMatMul"}
_PRODUCTS |= {"DynamicQuantizeMatMul", "Gemm"}
_ELEMENTWISE = {"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh", "Clip"}
_ELEMENTWISE |= {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}


def _node(op_type: str, inputs: Iterable[str], output: str, **attributes: Any) -> OnnxNode:
    return OnnxNode(op_type, "", _OPSET, "", tuple(inputs), (output,), attributes)


def _added(name: str, what: str) -> str:
    """A name that no file has: the importer numbers repeated names after a #."""
    return f"{name}#{what}"


def prepared(graph: OnnxGraph, with_past: bool) -> OnnxGraph:
    nodes = [each for node in graph.nodes for each in _branch_taken(node, with_past)]
    producers = {name: node for node in nodes for name in node.outputs}
    nodes = [each for node in nodes for each in _untransposed(node, producers)]
    if MASK in graph.inputs:
        length, last = _added(MASK, "length"), _added(MASK, "last")
        from_shape = [_node("Shape", [MASK], length, start=1), _node("Sub", [length, ONE], last)]
        nodes = [*from_shape, *(_unpadded(node, last) for node in nodes)]
    return OnnxGraph(nodes, graph.inputs, graph.outputs)


def _branch_taken(node: OnnxNode, with_past: bool) -> list[OnnxNode]:
    """A merged decoder is one If, around a graph for the prompt and one for later tokens."""
    if node.op_type != "If" or node.inputs[0] != BRANCH:
        return [node]
    branch: OnnxGraph = node.attributes["then_branch" if with_past else "else_branch"]
    results = zip(branch.outputs, node.outputs, strict=True)
    return [*branch.nodes, *(_node("Identity", [inner], outer) for inner, outer in results)]


def _untransposed(node: OnnxNode, producers: dict[str, OnnxNode]) -> list[OnnxNode]:
    """Look a tied embedding up in the output layer's weight, which then needs no turned copy."""
    if node.op_type != "Gather" or node.inputs[1] != IDS or node.attributes.get("axis", 0):
        return [node]
    turn = producers.get(node.inputs[0])
    if turn is None or turn.op_type != "Transpose" or turn.attributes.get("perm") != [1, 0]:
        return [node]
    columns = _added(node.outputs[0], "columns")
    return [
        replace(node, inputs=(turn.inputs[0], IDS), outputs=(columns,), attributes={"axis": 1}),
        _node("Transpose", [columns], node.outputs[0], perm=[1, 2, 0]),
    ]


def _unpadded(node: OnnxNode, last: str) -> OnnxNode:
    """With its last position known from sizes, attention only appends to its cache."""
    if node.op_type != "GroupQueryAttention":
        return node
    inputs = (*node.inputs[:5], last, *node.inputs[6:])
    return replace(node, inputs=inputs, attributes=node.attributes | {"sliding_window_cache": 0})


def with_roomy_cache(graph: OnnxGraph, pasts: Sequence[str]) -> OnnxGraph | None:
    """The graph for a cache with spare room, which takes a position in the place of its mask.

    None unless attention that can write into such a cache is all that reads it or the mask.
    """
    room, nodes, written = _added(POSITION, "room"), [], set[str]()
    for node in graph.nodes:
        if node.op_type == "GroupQueryAttention" and {*node.inputs[3:5]} <= {*pasts}:
            written.update(node.inputs[3:5])
            node = replace(node, inputs=(*node.inputs[:5], POSITION, room, *node.inputs[7:]))
        elif not {*pasts}.isdisjoint(node.needs):
            return None
        nodes.append(node)
    if not pasts or written != {*pasts}:
        return None
    inputs = [POSITION, *(name for name in graph.inputs if name != MASK)]
    size = _node("Shape", [pasts[0]], room, start=2, end=3)
    roomy = OnnxGraph([size, *nodes], inputs, graph.outputs).pruned()
    return None if any(MASK in node.needs for node in roomy.nodes) else roomy


def _from_data(graph: OnnxGraph) -> set[str]:
    names = set(graph.inputs)
    for node in graph.nodes:
        if not names.isdisjoint(node.needs):
            names.update(filter(None, node.outputs))
    return names


def _is_linear(node: OnnxNode, from_data: set[str]) -> bool:
    return node.op_type in _PRODUCTS and node.inputs[1] not in from_data


def in_parts(graph: OnnxGraph) -> list[OnnxGraph]:
    """Graphs to run in turn. Each ends at a linear layer, where no attention's scores are alive."""
    from_data = _from_data(graph)
    constant = [node for node in graph.nodes if from_data.isdisjoint(node.outputs)]
    nodes = [node for node in graph.nodes if not from_data.isdisjoint(node.outputs)]
    ends = [index + 1 for index, node in enumerate(nodes) if _is_linear(node, from_data)]
    # This many keep about as much between the parts as inside one.
    stride = max(math.isqrt(4 * len(ends)), 1)
    parts, needed = [], set(graph.outputs)
    for start, end in reversed(list(pairwise([0, *ends[stride::stride], len(nodes)]))):
        made = [name for node in nodes[start:end] for name in node.outputs if name in needed]
        part = OnnxGraph([*constant, *nodes[start:end]], [], made).pruned()
        parts.append(OnnxGraph(part.nodes, [n for n in part.captures if n in from_data], made))
        needed.update(parts[-1].inputs)
    return parts[::-1]


def split_head(graph: OnnxGraph) -> tuple[str, list[OnnxNode]]:
    """The hidden states, and the nodes that turn each position of them alone into its logits.

    Where those cannot be told apart, the hidden states are the logits themselves.
    """
    from_data = _from_data(graph)
    needed, head, has_product = {"logits"}, [], False
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        is_product = _is_linear(node, from_data)
        if not is_product and node.op_type not in _ELEMENTWISE:
            break
        head.append(node)
        needed = needed.difference(node.outputs) | from_data.intersection(node.inputs)
        has_product |= is_product
        if has_product and len(needed) == 1:
            constant = [node for node in graph.nodes if from_data.isdisjoint(node.outputs)]
            return needed.pop(), [*constant, *reversed(head)]
    return "logits", []


def last_position_only(graph: OnnxGraph, presents: Collection[str]) -> OnnxGraph:
    """The graph that gives the last position's logits, and then the cache."""
    hidden, head = split_head(graph)
    last = _added(hidden, "last")
    body = graph.pruned([hidden, *presents]).nodes
    known = set(body)
    head = [
        replace(node, inputs=tuple(last if name == hidden else name for name in node.inputs))
        for node in head
        if node not in known
    ]
    cut = _node("Slice", [hidden], last, starts=[-1], ends=[2**63 - 1], axes=[1])
    outputs = [last if hidden == "logits" else "logits", *presents]
    return OnnxGraph([*body, cut, *head], graph.inputs, outputs).pruned()


def without_cache(graph: OnnxGraph, pasts: Collection[str]) -> OnnxGraph:
    """The graph with these inputs left out of its attention nodes."""
    nodes = [
        replace(node, inputs=tuple("" if name in pasts else name for name in node.inputs))
        if node.op_type.endswith("Attention")
        else node
        for node in graph.nodes
    ]
    return OnnxGraph(nodes, graph.inputs, graph.outputs)


def rotary_tables(graph: OnnxGraph) -> list[str]:
    """The tables that have a row for each position."""
    places = {"GroupQueryAttention": 7, "RotaryEmbedding": 2, "MRotaryEmbedding": 2}
    return [
        name
        for node in graph.walk()
        if (place := places.get(node.op_type))
        for name in node.inputs[place : place + 1]
    ]


def table_limits(graph: OnnxGraph) -> list[str]:
    """The lengths that an If compares the sequence's with, to choose its rotary tables."""
    tables = set(rotary_tables(graph))
    conditions = {n.inputs[0] for n in graph.nodes if n.op_type == "If" and tables & {*n.outputs}}
    return [
        n.inputs[1] for n in graph.nodes if n.op_type == "Greater" and n.outputs[0] in conditions
    ]
