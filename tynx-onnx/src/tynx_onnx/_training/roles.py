"""Decides which of a file's tensors are parameters, which are buffers, and which stay constant.

ONNX doesn't record this. The evidence is where a tensor is used and, where that leaves doubt, what
its values look like: nobody trains a triangle of zeros and ones.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.graph import OnnxNode, Stored
from tynx_onnx._training import tables, uses
from tynx_onnx._training.encodings import Encoding
from tynx_onnx._training.flow import Edge, Flow

_GENERATED_NAME = re.compile(
    r"\d+|onnx::.*|(val|_v|_val|const|Constant|const_fold_opt|ortshared)_[\w#]*|.*_output_\d+(#\d+)?"
)
UNTIED = "val_untied"
"""Starts the name of a copy of a real weight, though that looks made up."""

_DYNAMICALLY_QUANTISED = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
_ONCE_WEIGHTS = ("a placeholder", "the values of the bins", "a table of sines")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "FusedMatMul")


class Role(NamedTuple):
    kind: Literal["parameter", "buffer", "constant"]
    reason: str
    use: Edge | None = None
    """The use that decided it."""
    held: bool = False
    """Whether it is a weight that is kept constant: quantised, or left out by the user."""


class _Use(NamedTuple):
    edge: Edge
    position: int
    direct: bool
    """Whether the tensor was only moved about on its way here."""


def is_generated(name: str) -> bool:
    """Whether an exporter made the name up."""
    return _GENERATED_NAME.fullmatch(name) is not None


def assign_roles(
    flow: Flow,
    stored: Mapping[str, Stored],
    read: Callable[[str], NDArray[Any]],
    encodings: Mapping[str, Encoding],
) -> dict[str, Role]:
    """A tensor that has an encoding is judged by the floats that it stands for."""
    codes = {
        name for name, e in stored.items() if e.dtype.endswith(("int8", "int4")) and e.shape[1:]
    }
    stored = dict(stored)
    for name, encoding in encodings.items():
        stored[name] = replace(stored[name], shape=encoding.shape, dtype="float32")

    def floats(name: str) -> NDArray[Any]:
        return encodings[name].decoded(read(name)) if name in encodings else read(name)

    judge = _Judge(flow, stored, floats, codes)
    return {name: judge.role(entry) for name, entry in stored.items()}


class _Judge:
    def __init__(
        self,
        flow: Flow,
        stored: Mapping[str, Stored],
        read: Callable[[str], NDArray[Any]],
        codes: set[str],
    ) -> None:
        self._flow, self._stored, self._read, self._codes = flow, stored, read, codes
        self._from_data = flow.downstream(flow.graph.inputs)
        nodes = list(flow.graph.walk())
        self._has_sines = any(node.op_type in ("Sin", "Cos") for node in nodes)
        layers = [
            node
            for node in nodes
            if any(
                name and name not in self._from_data and uses.weight_name(node, position)
                for position, name in enumerate(node.inputs)
            )
            and self._from_data.issuperset(node.outputs[:1])
        ]
        self._has_layers = bool(layers)
        self._weights = [
            stored[name]
            for node in layers
            for position, name in enumerate(node.inputs)
            if name in stored
            and (uses.weight_name(node, position) or uses.statistic_name(node, position))
        ]
        self._after_layers = flow.downstream(name for node in layers for name in node.outputs)
        self._statistics = self._spelled_out_statistics()

    def _sources(self, name: str, *through: str) -> list[str]:
        """The value, and those that it was moved from."""
        found = [name]
        for each in found:
            found += [
                edge.source
                for edge in self._flow.entering[each]
                if edge.node.op_type in (*uses.MOVES, *through) and edge.position == 0
            ]
        return found

    def _spelled_out_statistics(self) -> set[str]:
        """The mean and variance of `(x - mean) / sqrt(variance + epsilon)`, in any grouping."""
        flow, found = self._flow, set()
        for root in flow.graph.walk():
            if root.op_type != "Sqrt" or root.inputs[0] in self._from_data:
                continue
            sums = [e for e in flow.entering[root.inputs[0]] if e.node.op_type == "Add"]
            scaled, means = [root.outputs[0]], []
            for name in scaled:
                for edge in flow.leaving[name]:
                    others = [other for other in edge.node.inputs if other != name]
                    if edge.target in self._from_data:
                        before = [e for other in others for e in flow.entering[other]]
                        means += [e.source for e in before if e[2].op_type == "Sub" and e.position]
                    elif edge.node.op_type in (*uses.MOVES, "Div", "Mul", "Reciprocal"):
                        scaled.append(edge.target)
                        if any(e[2].op_type == "Sub" and e.position for e in flow.leaving[edge[1]]):
                            means += others
            if (
                sums
                and means
                and not self._after_layers.isdisjoint(
                    name
                    for each in scaled
                    for edge in flow.leaving[each]
                    for name in edge.node.inputs
                )
            ):
                for name in (*means, *(edge.source for edge in sums)):
                    found.update(self._sources(name))
        return found

    def role(self, entry: Stored) -> Role:
        edges = self._flow.leaving[entry.name]
        size = math.prod(entry.shape)
        if not edges:
            return Role("constant", "no output depends on its values")
        if entry.dtype not in FLOATS:
            # A quantised embedding is gathered first, and then dequantised.
            passed = (
                e for e in edges if e.position == 0 and e.node.op_type in ("Gather", "Transpose")
            )
            for edge in (
                *edges,
                *(after for e in passed for after in self._flow.leaving[e.target]),
            ):
                if size > 1 and uses.takes_quantised_weight(edge.node, edge.position or 0):
                    return Role("constant", f"quantised weights, in {entry.dtype}", edge, True)
            return Role("constant", f"not a float: {entry.dtype}")
        if size == 0:
            return Role("constant", "empty")

        if any(self._scales_stored_integers(edge.node) for edge in edges):
            return Role("constant", uses.SCALE)
        found = self._uses(entry.name, only_direct=size == 1)
        for edge, position, direct in found:
            if direct and uses.statistic_name(edge.node, position):
                return Role("buffer", f"a running statistic of {edge.node}", edge)
        if entry.name in self._statistics and size > 1:
            return Role("buffer", "a running statistic of a batch norm that is spelled out")
        roles = [self._role_in(entry, use) for use in found]
        # One that looks like a weight is named like one, as it was when it was taken for one.
        roles = [
            role._replace(use=use.edge)
            if role.reason.startswith(_ONCE_WEIGHTS)
            and use.edge.node.op_type != "InstanceNormalization"
            else role
            for role, use in zip(roles, found, strict=True)
        ]
        chosen = [role for role in roles if role.kind == "parameter"]
        if size == 1 and not chosen and self._is_log_deviation(entry):
            return Role("parameter", "the logarithm of a scale", edges[0])
        return next(iter(chosen or roles), Role("constant", "a scalar" if size == 1 else "fixed"))

    def _is_log_deviation(self, entry: Stored) -> bool:
        """A policy with one action has a single `log_std`. A constant's Exp would be folded."""
        names = [entry.name] if entry.shape and entry.attribute is None else []
        for name in names:
            for edge in self._flow.leaving[name]:
                if edge.node.op_type == "Exp":
                    return True
                names += [edge.target] * (edge.node.op_type in uses.MOVES and edge.position == 0)
        return False

    def _uses(self, name: str, only_direct: bool) -> list[_Use]:
        """Follow a tensor to the nodes at which it serves as a weight, or meets the data."""
        found, seen, pending = [], {name}, [(name, True)]
        for source, direct in pending:
            for edge in self._flow.leaving[source]:
                node, position = edge.node, edge.position
                if position is not None and (
                    edge.target in self._from_data
                    or not edge.differentiable
                    or uses.weight_name(node, position)
                    or uses.fixed_purpose(node, position)
                ):
                    found.append(_Use(edge, position, direct))
                elif edge.target not in seen:
                    moved = position is None or node.op_type in uses.MOVES
                    if position is None and self._is_loop_state(edge):
                        found.append(_Use(edge, -1, direct))
                    elif moved or not only_direct:
                        seen.add(edge.target)
                        pending.append((edge.target, direct and moved))
        return found

    def _is_loop_state(self, edge: Edge) -> bool:
        """Whether the edge starts a value that a loop then changes."""
        if edge.node.op_type == "If":
            return False
        updates = [other.source for other in self._flow.entering[edge.target] if other is not edge]
        return any(
            (step.node.op_type, step.source) != ("Identity", edge.target)
            for update in updates
            if update != edge.target
            for step in self._flow.entering[update]
        )

    def _role_in(self, entry: Stored, use: _Use) -> Role:
        node, size = use.edge.node, math.prod(entry.shape)
        if use.position < 0:
            return Role("constant", f"the initial state of {node}")
        if purpose := uses.fixed_purpose(node, use.position):
            return Role("constant", purpose)
        if node.op_type == "Mul" and self._rescales_integers(node):
            return Role("constant", uses.SCALE)
        weight = uses.weight_name(node, use.position)
        if weight is None and not use.edge.differentiable:
            return Role("constant", f"a setting of {node}")
        if weight is None and node.op_type == "Add" and self._follows_product(use, size):
            weight = "bias"
        if size == 1 and (weight is None or node.op_type == "Gather"):
            return Role("constant", "a scalar")

        is_vector = max(entry.shape, default=1) == size
        if self._weighs_probabilities(use) and tables.is_scale_of_bins(
            self._read(entry.name), is_vector
        ):
            return Role("constant", "the values of the bins that a softmax chooses between")
        is_layers_own = weight is not None and use.direct and node.op_type not in ("Add", "Gather")
        if is_layers_own and weight != "bias" and not is_vector:
            return Role("parameter", f"the {weight} of {node}", use.edge)

        values = self._read(entry.name)
        generated = is_generated(entry.name) and not entry.name.startswith(UNTIED)
        if is_vector and (
            ((self._has_sines or generated) and tables.is_geometric(values))
            or (self._has_sines and self._gives_angles(use) and tables.is_decaying(values))
        ):
            return Role("constant", "a table of frequencies")
        if is_layers_own and self._is_placeholder(entry, node, values):
            return Role("constant", "a placeholder that leaves the normalised values as they are")
        if not (is_layers_own and is_vector):
            if tables.is_mask(values, is_bias=weight == "bias" and is_vector):
                return Role("constant", "a mask")
            if tables.is_sinusoid(values) or self._has_a_complement(entry, values):
                return Role("constant", "a table of sines and cosines")
        if weight is not None:
            return Role("parameter", f"the {weight} of {node}", use.edge)

        if self._normalises_input(entry, use):
            return Role("constant", "normalises the input")
        if (
            generated
            and tables.is_round(values)
            and (entry.attribute or not tables.is_uniform(values))
        ):
            return Role("constant", "a table of round numbers that the exporter computed")
        return Role("parameter", f"an operand of {node}", use.edge)

    def _weighs_probabilities(self, use: _Use) -> bool:
        node = use.edge.node
        return node.op_type in (*_PRODUCTS, "Mul", "QLinearConv") and any(
            edge.node.op_type in ("Softmax", "QLinearSoftmax")
            for name in node.inputs
            for source in self._sources(name)
            for edge in self._flow.entering[source]
        )

    def _gives_angles(self, use: _Use) -> bool:
        names = {use.edge.target}
        for _ in range(6):
            edges = [edge for name in names for edge in self._flow.leaving[name]]
            if any(edge.node.op_type in ("Sin", "Cos") for edge in edges):
                return True
            names = {e.target for e in edges if e.node.op_type in (*uses.MOVES, "Mul", "MatMul")}
        return False

    def _is_placeholder(self, entry: Stored, node: OnnxNode, values: NDArray[Any]) -> bool:
        """A norm without weights is given ones and zeros, stored unlike the file's real weights."""
        if not node.op_type.endswith("Normalization") or entry.name.startswith(UNTIED):
            return False
        if not tables.is_uniform(values) or values.flat[0] not in (0, 1):
            return False
        if entry.attribute is not None and any(w.attribute is None for w in self._weights):
            return True
        # Exporters write group norm as an instance norm that changes nothing, then the real scale.
        is_alone = node.op_type == "InstanceNormalization"
        return is_generated(entry.name) and (
            is_alone or not all(is_generated(weight.name) for weight in self._weights)
        )

    def _has_a_complement(self, entry: Stored, values: NDArray[Any]) -> bool:
        """Whether it holds cosines whose sines are another tensor, or the other way round."""
        ends = values.reshape(-1)[-4096:]
        if not (values.squeeze().ndim > 1 and 0.9 < np.abs(ends).max() <= 1):
            return False
        return any(
            tables.are_cosine_and_sine(values, self._read(other.name))
            for other in self._stored.values()
            if other is not entry and (other.shape, other.dtype) == (entry.shape, entry.dtype)
        )

    def _rescales_integers(self, node: OnnxNode) -> bool:
        """Dynamic quantisation multiplies an integer product by its operands' scales."""
        sources = [edge for name in node.inputs for edge in self._flow.entering[name]]
        casts = [edge.source for edge in sources if edge.node.op_type == "Cast"]
        sources += [edge for name in casts for edge in self._flow.entering[name]]
        return any(edge.node.op_type in _DYNAMICALLY_QUANTISED for edge in sources)

    def _scales_stored_integers(self, node: OnnxNode) -> bool:
        """Whether it is a step of `(Cast(codes) - zero) * scale`."""
        if node.op_type not in ("Mul", "Sub"):
            return False
        pending = [(name, False) for name in node.inputs]
        for name, is_cast in pending:
            if is_cast and name in self._codes:
                return True
            pending += [
                (edge.source, is_cast or edge.node.op_type == "Cast")
                for edge in self._flow.entering[name]
                if edge.position == 0 and edge.node.op_type in ("Cast", "Gather", "Sub")
            ]
        return False

    def _follows_product(self, use: _Use, size: int) -> bool:
        other = use.edge.node.inputs[1 - min(use.position, 1)]
        for edge in self._flow.entering[other]:
            if edge.node.op_type in _PRODUCTS and edge.source not in self._from_data:
                weight = self._stored.get(edge.source)
                channels = 0 if edge.node.op_type == "Conv" else -1
                is_single = weight is not None and (
                    len(weight.shape) < 2 or weight.shape[channels] == 1
                )
                return size > 1 or (is_single and len(edge.node.inputs) == 2)
        return False

    def _normalises_input(self, entry: Stored, use: _Use) -> bool:
        node = use.edge.node
        if not self._has_layers or use.edge.target in self._after_layers:
            return False
        before = [edge for name in node.inputs for edge in self._flow.entering[name]]
        is_centred = any(e.node.op_type == "Sub" and e.source in self._stored for e in before)
        is_for_colours = len(entry.shape) > 2 and entry.shape[-1] == 1
        return (
            (node.op_type in ("Sub", "Div") and use.position == 1)
            or (node.op_type == "Mul" and is_centred)
            or ((is_for_colours or is_generated(entry.name)) and math.prod(entry.shape) <= 4)
        )
