"""Parts the weights that an exporter stored once because they were equal.

Untrained biases are all zero, and layers that were made by copying are alike throughout. Training
them as one would tie layers that have nothing to do with each other. A layer that is applied
twice, and a weight that was tied on purpose, stay one.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.protos import set_payload
from tynx_onnx._ir.values import as_array
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._training import names, tables, uses
from tynx_onnx._training.choice import judged
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.roles import UNTIED, is_generated


class _Use(NamedTuple):
    node: OnnxNode
    position: int
    name: str
    """What the node calls the tensor: PyTorch gives each merged one an Identity of its name."""


def parted(imported: Imported) -> tuple[Imported, dict[str, str]]:
    """The model with a copy for each unrelated use, and the tensor that each copy came from."""
    groups = _Finder(imported).groups()
    if not groups:
        return imported, {}
    sources: dict[str, str] = {}
    places = {id(node): index for index, node in enumerate(imported.proto.graph.node)}

    def change(draft: Imported) -> None:
        editor, nodes = Editor(draft.proto), draft.proto.graph.node
        for key, (_, *others) in groups.items():
            for group in others:
                name = group[0].name
                if name == key or name in sources:
                    stem = "val_copy" if is_generated(key) else f"{UNTIED}_later"
                    name = editor.fresh(f"{stem}_{len(editor.graph.initializer)}")
                editor.declare(name, draft.stored[key].shape, draft.stored[key].dtype)
                sources[name] = key
                for use in group:
                    nodes[places[id(use.node.proto)]].input[use.position] = name
            for use in groups[key][0]:
                nodes[places[id(use.node.proto)]].input[use.position] = key
        retain(nodes, lambda node: sources.keys().isdisjoint(node.output))
        for tensor in editor.graph.initializer:
            if tensor.name in sources:
                set_payload(tensor, as_array(draft.values[sources[tensor.name]]))

    return imported.edited(change), sources


class Site(NamedTuple):
    """Where a second call of a layer reads the tensor that it shares with the first."""

    result: str
    position: int


def rejoined(imported: Imported) -> tuple[Imported, dict[str, Site]]:
    """Undoes reading's copies for one layer's calls, and gives their places by their names."""
    copies = {key for key in imported.stored if key.startswith(UNTIED)}
    readers = [node for node in imported.graph.nodes if not copies.isdisjoint(node.inputs)]
    flow, joins = Flow(imported.graph) if copies else None, dict[str, tuple[Site, str]]()
    for node in readers:
        assert flow is not None
        earlier = imported.graph.nodes[: imported.graph.nodes.index(node)]
        first = next((each for each in earlier if _is_recalled(imported, flow, each, node)), None)
        for position, key in enumerate(node.inputs):
            if first is not None and key in copies:
                joins[key] = Site(node.outputs[0], position), first.inputs[position]
    if flow is None or not joins:
        return imported, {}
    readable = names.readable_names(flow, judged(imported, flow, {}))

    def change(draft: Imported) -> None:
        editor = Editor(draft.proto)
        for site, source in joins.values():
            while source in joins:
                source = joins[source][1]
            editor.producers[site.result].input[site.position] = source
        retain(editor.graph.initializer, lambda tensor: tensor.name not in joins)
        retain(editor.graph.input, lambda value: value.name not in joins)

    return imported.edited(change), {readable[key]: site for key, (site, _) in joins.items()}


def _is_recalled(imported: Imported, flow: Flow, first: OnnxNode, later: OnnxNode) -> bool:
    """Whether `later` is another call of the layer that `first` is."""
    stored = imported.stored
    if (first.op_type, len(first.inputs)) != (later.op_type, len(later.inputs)):
        return False
    pairs = [pair for pair in zip(first.inputs, later.inputs, strict=True) if pair[1] in stored]
    for ours, theirs in pairs:
        if ours != theirs and not (theirs.startswith(UNTIED) and ours in stored):
            return False
    arrays = [[as_array(imported.values[name]) for name in pair] for pair in pairs]
    if not all(np.array_equal(ours, theirs) for ours, theirs in arrays):
        return False
    # PyTorch records the second call of "/block/norm" as "/block/norm_1" or "/block_1/norm".
    numbered = "".join(rf"/{re.escape(part)}(_\d+)?" for part in first.name.split("/")[1:])
    if first.name.startswith("/") and re.fullmatch(numbered, later.name):
        return True
    if (scope := names.scope_of(first)) is not None:
        return scope == names.scope_of(later)
    # Unrelated layers share no learnt weight, nor two equal ones that the file keeps apart.
    fills = [array.flat[0] for array, _ in arrays if array.size and tables.is_uniform(array)]
    own = {name for name, _ in pairs if not name.startswith(UNTIED)}
    products = [_product_weights(flow, node) & stored.keys() for node in (first, later)]
    return len(fills) < len(arrays) or len(set(fills)) < len(own) or bool(products[0] & products[1])


def _product_weights(flow: Flow, node: OnnxNode) -> set[str]:
    edges = [edge for name in node.inputs for edge in flow.entering[name]]
    return {e.source for e in edges if (node.op_type, e.node.op_type) == ("Add", "MatMul")}


class _Finder:
    def __init__(self, imported: Imported) -> None:
        self._imported, self._flow = imported, Flow(imported.graph)
        self._protos: list[NodeProto] = list(imported.proto.graph.node)
        self._top = {id(node) for node in self._protos}
        self._is_pytorch = imported.proto.producer_name == "pytorch"
        self._is_uniform = cache(lambda key: tables.is_uniform(as_array(imported.values[key])))

    def groups(self) -> dict[str, list[list[_Use]]]:
        shared = {}
        for key, entry in self._imported.stored.items():
            if entry.dtype in FLOATS and entry.shape and 0 not in entry.shape:
                found = self._uses(key)
                if len(found) > 1 and all(id(use.node.proto) in self._top for use in found):
                    shared[key] = sorted(found, key=lambda use: use.name != key)
        roles = judged(self._imported, self._flow, {}) if shared else {}
        shared = {key: found for key, found in shared.items() if roles[key].kind != "constant"}
        uniform = {key for key in shared if self._is_uniform(key)}
        has_copies = any(
            self._is_namesake(key, use) for key in shared.keys() - uniform for use in shared[key]
        )
        merges = bool(uniform) and not self._keeps_equal_tensors_apart(uniform)
        result = {}
        for key, found in shared.items():
            groups: dict[Hashable, list[_Use]] = defaultdict(list)
            for use in found:
                if self._is_namesake(key, use):
                    groups[use.name].append(use)
                elif key in uniform and (merges or any(each.name != key for each in found)):
                    groups[self._owner(use, found)].append(use)
                else:
                    is_copy = has_copies and any(each.name != key for each in found)
                    groups[is_copy and self._module(use, found)].append(use)
            if len(groups) > 1:
                result[key] = list(groups.values())
        return result

    def _uses(self, name: str) -> list[_Use]:
        found: dict[_Use, None] = {}
        for edge in self._flow.leaving[name]:
            if edge.node.op_type == "Identity" and self._flow.leaving[edge.target]:
                found.update(dict.fromkeys(self._uses(edge.target)))
            elif edge.position is not None:
                found[_Use(edge.node, edge.position, name)] = None
        return list(found)

    def _is_namesake(self, key: str, use: _Use) -> bool:
        """Whether PyTorch knew it as the same parameter of another layer, in the same stack."""
        if not self._is_pytorch or use.name == key or is_generated(use.name):
            return False
        return re.sub(r"\d+", "", use.name) == re.sub(r"\d+", "", key)

    def _keeps_equal_tensors_apart(self, shared: set[str]) -> bool:
        """Then nothing merged the file's tensors, and what is shared is meant to be."""
        stored = self._imported.stored
        shapes = {stored[key].shape for key in shared}
        kinds = Counter(
            (entry.shape, entry.dtype, as_array(self._imported.values[key]).flat[0])
            for key, entry in stored.items()
            if entry.shape in shapes and entry.dtype in FLOATS and entry.attribute is None
            if not is_generated(key) and self._is_uniform(key)
        )
        return max(kinds.values(), default=0) > 1

    def _module(self, use: _Use, found: list[_Use]) -> str | None:
        """The second call of a module `norm` is recorded as `norm_1`."""
        scope = names.scope_of(use.node)
        for first in sorted(filter(None, (names.scope_of(each.node) for each in found)), key=len):
            numbered = r"\.".join(rf"{re.escape(part)}(_\d+)?" for part in first.split("."))
            if scope and re.fullmatch(numbered, scope):
                return first
        return scope

    def _owner(self, use: _Use, found: list[_Use]) -> Hashable:
        """What is the same for the uses of a uniform tensor by one layer."""
        node, stored = use.node, self._imported.stored
        operands = list(node.inputs)
        if node.op_type == "Add":  # A bias, perhaps: its layer is the product before it.
            before = [edge for name in operands for edge in self._flow.entering[name]]
            operands += [edge.source for edge in before if edge.node.op_type == "MatMul"]
        weights = frozenset(
            root
            for root in map(self._root, operands)
            if root in stored and stored[root].dtype in FLOATS and 0 not in stored[root].shape
            if not self._is_uniform(root)
        )
        leaf = uses.weight_name(node, use.position) or uses.statistic_name(node, use.position)
        if weights and (leaf or node.op_type == "Add"):
            return leaf, weights
        if leaf:
            return leaf, self._module(use, found) or node
        # Such as a policy's log_std, which the formula for a probability reads twice.
        return use.name

    def _root(self, name: str) -> str:
        edges = self._flow.entering[name]
        is_moved = edges and edges[0].node.op_type in ("Identity", "Transpose", "Cast")
        return self._root(edges[0].source) if is_moved else name
