"""Measures how much of the outputs' error each rounding causes.

The float model gets a gate for each rounded weight and activation, which at 1 would add that
rounding's error where it arises. With the gates at 0, one backward pass from a random direction
gives every gate's effect along it, and the mean of its squares estimates the squared error.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper

import tynx
from tynx import Tensor
from tynx_onnx._quantize.calibration import Calibration
from tynx_onnx._quantize.layers import Layer, Weight
from tynx_onnx._quantize.plan import Plan

Cause: TypeAlias = Weight | str
"""A weight, or an activation by its name."""

_PROBES = 32
_MAX_FEEDS = 16


class _Gated:
    """The float model's nodes with the gates among them."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.draft, self.placement = plan, plan.draft, plan.placement()
        self.gates = self.draft.fresh("gates")
        self.causes: dict[Cause, int] = {}
        self.nodes: list[NodeProto] = []
        self._noisy: dict[str, str] = {}
        layers = {
            id(layer.node): (weight, layer)
            for weight in plan.rounded
            if weight.array.dtype == np.float32
            for layer in weight.observable
        }
        for node in self.draft.graph.node:
            self._add(node, *layers.get(id(node), ()))

    def _emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.draft.fresh(f"gated_{len(self.nodes)}")
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any, dtype: str) -> str:
        return self.draft.store(f"gated_{len(self.draft.arrays)}", np.asarray(value, dtype))

    def _gated(self, cause: Cause, value: str, error: str) -> str:
        index = self._constant(self.causes.setdefault(cause, len(self.causes)), "int64")
        gate = self._emit("Gather", self.gates, index)
        return self._emit("Add", value, self._emit("Mul", error, gate))

    def _activation(self, name: str) -> str:
        if name not in self._noisy:
            root = self.placement.grids.get(name)
            if root is None:
                codes, *grid = (self.draft.fresh(f"{name}_{part}") for part in "qsz")
                self.nodes.append(helper.make_node("DynamicQuantizeLinear", [name], [codes, *grid]))
            elif root == name:
                scale, zero_point = self.plan.grids[name]
                grid = [self._constant(scale, "float32"), self._constant(zero_point, "uint8")]
                codes = self._emit("QuantizeLinear", name, *grid)
            else:  # Rounding it again changes nothing.
                return name
            error = self._emit("Sub", self._emit("DequantizeLinear", codes, *grid), name)
            self._noisy[name] = self._gated(name, name, error)
        return self._noisy[name]

    def _add(
        self, original: NodeProto, weight: Weight | None = None, layer: Layer | None = None
    ) -> None:
        node = NodeProto.FromString(original.SerializeToString())
        node.input[:] = [
            self._activation(name) if name in self.placement.carried else name
            for name in node.input
        ]
        if weight is None or layer is None:
            self.nodes.append(node)
            return
        if layer in self.placement.layers or self.plan.is_dynamic(weight, layer):
            node.input[0] = self._activation(layer.input)
        rounded = self.plan.rounded[weight]
        miss = weight.laid_out(rounded.values() - weight.matrix(), weight.axis_in(layer))
        bias = [] if layer.bias is None else [self._constant(rounded.drift, "float32")]
        error = self._emit(node.op_type, layer.input, self._constant(miss, "float32"), *bias)
        self.nodes[-1].attribute.extend(node.attribute)
        exact = self._emit(node.op_type, *node.input)
        self.nodes[-1].attribute.extend(node.attribute)
        self._gated(weight, exact, error)
        self.nodes[-1].output[0] = node.output[0]


def measure_harm(plan: Plan, calibration: Calibration) -> dict[Cause, float]:
    """Each cause's squared relative error in the outputs. Empty if no gradient reaches them."""
    draft, before = plan.draft, set(plan.draft.arrays)
    gated = _Gated(plan)
    shape = [len(gated.causes)]
    declared = helper.make_tensor_value_info(gated.gates, TensorProto.FLOAT, shape)
    session = draft.session(calibration.backend, (), gated.nodes, [declared])
    for name in draft.arrays.keys() - before:
        del draft.arrays[name]
    if not gated.causes:
        return {}

    feeds = calibration.feeds[:: -(-len(calibration.feeds) // _MAX_FEEDS)]
    random, effects = np.random.default_rng(0), []
    with tynx.enable_grad():
        for index, feed in enumerate(feeds):
            gates = tynx.zeros(shape, device=session.backend, requires_grad=True)
            results = session({**feed, gated.gates: gates})
            outputs = _measurable(results.values() if isinstance(results, dict) else [results])
            for _ in range(_PROBES // len(feeds) if outputs else 0):
                along = [_direction(y, random) / len(outputs) ** 0.5 for y in outputs]
                (effect,) = tynx.autograd.grad(outputs, [gates], along, retain_graph=True)
                effects.append(effect.numpy().astype(np.float64))
            calibration.progress("weighing the layers", index + 1, len(feeds))
    effects = [effect for effect in effects if np.isfinite(effect).all()]
    return dict(zip(gated.causes, np.square(effects).mean(0), strict=True)) if effects else {}


def _measurable(results: Iterable[Any]) -> list[Tensor]:
    tracked = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
    return [y for y in tracked if 0 < _norm(y) < np.inf]


def _norm(y: Tensor) -> float:
    return float(np.linalg.norm(y.detach().float().numpy().astype(np.float64)))


def _direction(y: Tensor, random: np.random.Generator) -> Tensor:
    signs = np.asarray(random.integers(0, 2, y.shape) * 2 - 1, np.float32)
    return tynx.from_numpy(signs, device=y.device).div(_norm(y)).to(y.dtype)
