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
from tynx_onnx._training import uses
from tynx_onnx._training.encodings import Encoding
from tynx_onnx._training.flow import Edge, Flow

_GENERATED_NAME = re.compile(
    r"\d+|onnx::.*|(val|_v|_val|const|Constant|const_fold_opt|ortshared)_[\w#]*|.*_output_\d+(#\d+)?"
)
_BUFFER_NAME = re.compile(r".*(running_mean|running_var|inv_freq|[._]buffer)")
_NORMALISER_NAME = re.compile(r"(.*[._/])?(mean|std)", re.IGNORECASE)
_DYNAMICALLY_QUANTISED = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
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
        self._after_layers = flow.downstream(name for node in layers for name in node.outputs)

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
        if _BUFFER_NAME.fullmatch(entry.name):
            return Role("buffer", "named as a buffer", edges[0])
        roles = [self._role_in(entry, use) for use in found]
        chosen = [role for role in roles if role.kind == "parameter"]
        return next(iter(chosen or roles), Role("constant", "a scalar" if size == 1 else "fixed"))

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
        if (
            weight not in (None, "bias")
            and use.direct
            and not is_vector
            and node.op_type != "Gather"
        ):
            return Role("parameter", f"the {weight} of {node}", use.edge)

        values = self._read(entry.name)
        generated = is_generated(entry.name)
        if is_vector and (self._has_sines or generated) and _is_geometric(values):
            return Role("constant", "a table of frequencies")
        # Exporters write group norm as an instance norm that changes nothing, then the real scale.
        if node.op_type == "InstanceNormalization" and generated and _is_uniform(values):
            return Role("constant", "a placeholder that leaves the normalised values as they are")
        if weight in (None, "bias") or node.op_type == "Gather" or not use.direct:
            if _is_mask(values, entry.name, is_certain=weight == "bias" and is_vector):
                return Role("constant", "a mask")
            if _is_sinusoid(values):
                return Role("constant", "a table of sines and cosines")
        if weight is not None:
            return Role("parameter", f"the {weight} of {node}", use.edge)

        if self._normalises_input(entry, use):
            return Role("constant", "normalises the input")
        if generated and _is_round(values) and (entry.attribute or not _is_uniform(values)):
            return Role("constant", "a table of round numbers that the exporter computed")
        return Role("parameter", f"an operand of {node}", use.edge)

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
        return (
            (node.op_type in ("Sub", "Div") and use.position == 1)
            or _NORMALISER_NAME.fullmatch(entry.name) is not None
            or (is_generated(entry.name) and math.prod(entry.shape) <= 4)
        )


def _is_uniform(values: NDArray[Any]) -> bool:
    return bool((values == values.flat[0]).all())


def _is_mask(values: NDArray[Any], name: str, is_certain: bool) -> bool:
    """`is_certain` asks for more proof, where the tensor stands in the place of a bias."""
    # The first elements rule out nearly every real weight, without a pass over all of it.
    if len(np.unique(values.reshape(-1)[:64])) > 3:
        return False
    distinct = np.unique(values).astype(np.float64)
    if len(distinct) > 3:
        return False
    if distinct[0] <= -1e4 or "mask" in name.lower().replace("mask_token", ""):
        return True
    is_matrix = max(values.shape, default=1) < values.size
    two_valued = len(distinct) == 2 and 0 in distinct
    return not is_certain and two_valued and (is_matrix or distinct[1] == 1)


def _is_sinusoid(values: NDArray[Any]) -> bool:
    """A table whose first row is sin 0 and cos 0, and whose next holds sin 1 or cos 1."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    if min(rows.shape) < 2 or not np.isin(rows[0], (0, 1)).all():
        return False
    second = rows[1].astype(np.float64)
    has_landmark = any((np.abs(second - x) < 2e-3).any() for x in (math.sin(1), math.cos(1)))
    return has_landmark and bool((np.abs(rows) <= 1).all())


def _is_geometric(values: NDArray[Any]) -> bool:
    series = values.reshape(-1).astype(np.float64)
    if series.size < 4 or not ((series > 0) & (series <= 1)).all():
        return False
    ratios = series[1:] / series[:-1]
    return bool(ratios[0] < 0.99 and np.allclose(ratios, ratios[0], rtol=1e-2))


def _is_round(values: NDArray[Any]) -> bool:
    eighths = values.astype(np.float64) * 8
    return bool((eighths == np.round(eighths)).all())
