"""LoRA for an imported model: each adapter is a branch of the graph, beside its layer's product."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

import tynx
from tynx import Tensor
from tynx.extend.lora import Adapter, Target, adapter_names
from tynx.nn import Parameter
from tynx_onnx._editing.dequantise import dequantise_products, rewrite_product
from tynx_onnx._ir.dtypes import FLOATS, numpy_dtype
from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.protos import all_nodes, copy_of, subgraphs
from tynx_onnx._ir.values import Value, as_tensor
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._runtime.runner import plan
from tynx_onnx._training.roles import is_generated

if TYPE_CHECKING:
    from tynx_onnx._training.model import Model

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")
_MOVES = ("Identity", "Transpose")
_CONVERSIONS = ("Cast", "DequantizeLinear", "Mul", "QuantizeLinear", "Sub")
# Saved adapters name their weights by this.
_QUANTISED_SUFFIX = re.compile(r"(_transposed|_quantized|_Q\d)+$")


class _Site(NamedTuple):
    """A product of data with a stored weight."""

    node: NodeProto
    key: str
    target: Target
    stored_as_out_in: bool
    is_private: bool
    """Whether the stored floats reach this node as they are, and reach no other."""
    editor: Editor
    """That of the graph which holds the node."""


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


class _Finder:
    def __init__(self, editor: Editor, imported: Imported, names: Mapping[str, str]) -> None:
        self._editor, self._imported, self._names = editor, imported, names
        self.readers: dict[str, list[NodeProto]] = {}
        for node in all_nodes(editor.model.graph.node):
            for name in node.input:
                self.readers.setdefault(name, []).append(node)
        self._from_data = set(imported.graph.inputs)
        for step in imported.graph.nodes:
            if not self._from_data.isdisjoint(step.needs):
                self._from_data.update(step.outputs)
        self._local: set[str] = set()
        """A branch's own tensors, whose names may mean others in the model's table."""
        if editor.graph is not editor.model.graph:
            self._local.update(tensor.name for tensor in editor.graph.initializer)
            for node in editor.graph.node:
                self._local.update(node.output)
                if not self._from_data.isdisjoint(node.input):
                    self._from_data.update(node.output)

    def sites(self) -> dict[str, list[_Site]]:
        """The products of each linear weight, by the weight's name."""
        found: dict[tuple[str, bool], list[_Site]] = {}
        for node in self._editor.graph.node:
            if node.op_type in _PRODUCTS and (site := self._site(node)) is not None:
                found.setdefault((site.key, site.stored_as_out_in), []).append(site)
        named: dict[str, list[_Site]] = {}
        for sites in found.values():
            name = self._name(sites[0])
            while name in named:
                name += "'"
            named[name] = sites
        return named

    def _site(self, node: NodeProto) -> _Site | None:
        stored, name = self._imported.stored, node.input[1]
        if node.input[0] not in self._from_data or _attribute(node, "transA", 0):
            return None
        turned, dtype = bool(_attribute(node, "transB", 0)), ""
        is_private = node.op_type != "MatMulNBits"
        while True:
            is_private = is_private and len(self.readers[name]) == 1
            if name in stored and name not in self._local:
                break
            source = self._editor.producers.get(name)
            if source is None or name in self._from_data:
                return None
            if source.op_type not in (*_MOVES, *_CONVERSIONS):
                return None
            is_private = is_private and source.op_type in _MOVES
            turned ^= source.op_type == "Transpose" and _attribute(source, "perm", []) != [0, 1]
            dtype = dtype or self._result_dtype(source)
            name = source.input[0]
        if node.op_type == "MatMulNBits":
            shape = _attribute(node, "K", 0), _attribute(node, "N", 0)
            dtype = stored[node.input[2]].dtype if node.input[2] in stored else ""
        elif len(stored[name].shape) == 2:
            rows, columns = stored[name].shape
            shape, dtype = (
                (columns, rows) if turned else (rows, columns),
                dtype or stored[name].dtype,
            )
        else:
            return None
        if dtype not in FLOATS or name.endswith(("lora_A", "lora_B")):
            return None
        target = Target(shape[1], shape[0], dtype, self._imported.device, name)
        return _Site(node, name, target, turned, is_private, self._editor)

    def _result_dtype(self, node: NodeProto) -> str:
        if node.op_type == "Cast":
            return str(helper.tensor_dtype_to_np_dtype(_attribute(node, "to", 0)).name)
        scale = self._imported.stored.get(node.input[1]) if len(node.input) > 1 else None
        return scale.dtype if scale is not None and scale.dtype in FLOATS else ""

    def _name(self, site: _Site) -> str:
        """The model's name for the weight; for a quantised one, what the float one had."""
        name = self._names[site.key]
        if self._imported.stored[site.key].dtype in FLOATS:
            return name
        name = _QUANTISED_SUFFIX.sub("", name)
        if not is_generated(name):
            return name
        for node in (site.node, *self._followers(site.node.output[0], depth=3)):
            for other in node.input:
                other = _QUANTISED_SUFFIX.sub("", other)
                if other.endswith(".bias"):
                    return other.removesuffix("bias") + "weight"
        scope = site.node.name.split("/")[1:-1] if site.node.name.startswith("/") else []
        return ".".join([*scope, "weight"]) if scope else name

    def _followers(self, name: str, depth: int) -> list[NodeProto]:
        """The additions that follow a product: its adapter's, and its bias's."""
        readers = self.readers.get(name, []) if depth else []
        adds = [node for node in readers if node.op_type == "Add"]
        return adds + [n for add in adds for n in self._followers(add.output[0], depth - 1)]


class ModelHost:
    """What `tynx.lora` needs of a `Model`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def _sites(self, draft: Imported, proto: ModelProto) -> tuple[Editor, dict[str, list[_Site]]]:
        editor = Editor(proto)
        dequantise_products(editor)
        sites = _Finder(editor, draft, self._model._names).sites()
        # A merged decoder has all its products inside the two branches of one If.
        for branch in () if sites else _branches(editor):
            dequantise_products(branch)
            for name, group in _Finder(branch, draft, self._model._names).sites().items():
                same = (n for n, other in sites.items() if other[0].key == group[0].key)
                sites.setdefault(next(same, name), []).extend(group)
        return editor, sites

    def targets(self) -> dict[str, Target]:
        self._model._bound()
        imported = self._model._imported
        _, sites = self._sites(imported, copy_of(imported.proto))
        return {name: group[0].target for name, group in sites.items()}

    def attach(self, adapters: Mapping[str, Adapter]) -> None:
        def change(draft: Imported) -> dict[str, Value]:
            editor, sites = self._sites(draft, draft.proto)
            added: dict[str, Value] = {}
            for name, adapter in adapters.items():
                dtype = sites[name][0].target.dtype
                for factor, parameter in zip(adapter_names(name), adapter[:2], strict=True):
                    if editor.fresh(factor) != factor:
                        raise ValueError(
                            f"lora: the file has a tensor {factor!r} already; it was saved with "
                            "adapters, which train as they are, so merge them before saving"
                        )
                    editor.declare(factor, parameter.shape, dtype)
                    added[factor] = parameter
                for site in sites[name]:
                    _add_branch(site.editor, site, name, adapter.scale)
            _prune(editor, sites)
            return added

        self._model._edit(change)

    def detach(self, adapters: Mapping[str, Adapter], merge: bool) -> None:
        model = self._model
        in_place: list[tuple[Tensor, Tensor]] = []
        created: list[Parameter] = []

        def change(draft: Imported) -> dict[str, Value]:
            editor, sites = self._sites(draft, draft.proto)
            added: dict[str, Value] = {}
            for name, adapter in adapters.items():
                site = sites[name][0]
                for holder in {each.editor for each in sites[name]}:
                    _remove_branches(holder, name)
                if not merge:
                    continue
                delta, weight = adapter.delta(), draft.values[site.key]
                if site.is_private and isinstance(weight, Parameter):
                    in_place.append((weight, delta if site.stored_as_out_in else delta.t()))
                    continue
                merged = _effective_weight(draft, model._bound().weights, site) + delta.t()
                merged = merged.t() if _attribute(site.node, "transB", 0) else merged
                key = editor.fresh(name if name not in model._names.values() else f"{name}_merged")
                editor.declare(key, merged.shape, site.target.dtype)
                added[key] = parameter = Parameter(merged)
                created.append(parameter)
                for each in sites[name]:
                    _use_weight(each.editor, each.node, key, site.node)
            _prune(editor, sites)
            return added

        model._edit(change)
        with tynx.no_grad():
            for weight, delta in in_place:
                weight.add_(delta.to(weight.dtype))
        for parameter in created:
            parameter.requires_grad_(False)


def _branches(editor: Editor) -> list[Editor]:
    """An editor for each branch of the main graph's Ifs. They share its fresh names."""
    editors = []
    for graph in (g for node in editor.graph.node if node.op_type == "If" for g in subgraphs(node)):
        branch = copy.copy(editor)
        branch.graph, branch.producers = graph, editor.producers | _producers(graph)
        editors.append(branch)
    return editors


def _producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def _prune(main: Editor, sites: Mapping[str, list[_Site]]) -> None:
    branches = {site.editor for group in sites.values() for site in group} - {main}
    for editor in (*branches, main):
        editor.producers = _producers(editor.graph)
        editor.prune()


def _add_branch(editor: Editor, site: _Site, name: str, scale: float) -> None:
    node, result = site.node, site.node.output[0]
    a, b = adapter_names(name)
    factor = np.array(scale * _attribute(node, "alpha", 1.0)).astype(numpy_dtype(site.target.dtype))

    def product(x: str, weight: str) -> str:
        return editor.insert(
            node, "MatMul", [x, editor.insert(node, "Transpose", [weight], perm=[1, 0])]
        )

    narrow = product(node.input[0], a)
    change = product(editor.insert(node, "Mul", [narrow, editor.constant("lora_scale", factor)]), b)
    # The sum takes the product's name, so that its readers and the graph's outputs need no change.
    node.output[0] = editor.fresh(f"{result}_frozen")
    index = next(i for i, other in enumerate(editor.graph.node) if other is node)
    total = helper.make_node("Add", [node.output[0], change], [result], editor.fresh(f"{b}_sum"))
    editor.graph.node.insert(index + 1, total)
    editor.producers |= {node.output[0]: node, result: editor.graph.node[index + 1]}


def _remove_branches(editor: Editor, name: str) -> None:
    b = adapter_names(name)[1]

    def readers(names: set[str]) -> list[NodeProto]:
        return [node for node in editor.graph.node if not names.isdisjoint(node.input)]

    nodes = readers({b})
    for _ in ("MatMul", "Add"):
        nodes = readers({node.output[0] for node in nodes})
    for total in nodes:
        editor.producers[total.input[0]].output[0] = total.output[0]
    retain(editor.graph.node, lambda node: not any(node is total for total in nodes))


def _effective_weight(draft: Imported, weights: Weights, site: _Site) -> Tensor:
    """The `[in, out]` floats that the node multiplies by, however the file encodes them."""
    node, dtype = site.node, site.target.dtype
    if node.op_type == "MatMulNBits":
        step = next(n for n in draft.graph.walk() if n.proto is node)
        lone = replace(step, inputs=("identity matrix", *step.inputs[1:5]))
        graph = OnnxGraph([lone], ["identity matrix"], [lone.outputs[0]])
        identity = tynx.eye(site.target.in_features, dtype=dtype, device=draft.device)
        weight = as_tensor(plan(graph, weights)([identity])[0], draft.device)
    else:
        name = node.input[1]
        if site.editor.graph is not site.editor.model.graph:  # Its names may have been numbered.
            name = next(n for n in draft.graph.walk() if n.proto is node).inputs[1]
        graph = OnnxGraph(list(draft.graph.walk()), draft.graph.inputs, [name]).pruned()
        weight = as_tensor(plan(graph, weights)([None] * len(graph.inputs))[0], draft.device)
    weight = weight.t() if _attribute(node, "transB", 0) else weight
    return weight if dtype == "float64" else weight.float()


def _use_weight(editor: Editor, node: NodeProto, key: str, first: NodeProto) -> None:
    """`key` is laid out as `first` takes it."""
    if _attribute(node, "transB", 0) != _attribute(first, "transB", 0):
        key = editor.insert(node, "Transpose", [key], perm=[1, 0])
    if node.op_type == "MatMulNBits":
        rewrite_product(editor, node, node.input[0], key, "".join(node.input[5:6]))
    else:
        node.input[1] = key
