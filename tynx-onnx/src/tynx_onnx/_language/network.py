"""A decoder's graph and weights, with the runners that generation and training need of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.graph import outside_trace
from tynx.utils.checkpoint import checkpoint
from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.interface import Interface
from tynx_onnx._ir.values import Known, Value, as_number, as_tensor
from tynx_onnx._language import graphs
from tynx_onnx._language.wiring import BRANCH, IDS, LOGITS_TO_KEEP, MASK, POSITIONS, Slot, Wiring
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._runtime.runner import Runner, plan


class Network:
    """`with_past` chooses the graph for later tokens, of a decoder that has two."""

    def __init__(
        self,
        graph: OnnxGraph,
        weights: Weights,
        interface: Interface,
        simplify: bool,
        precision: str = "float32",
        with_past: bool = False,
    ) -> None:
        self.wiring, self.device = Wiring(interface), weights.device
        self._source = graph, weights, interface, simplify, precision
        self._simplify, self._precision = simplify, precision
        fixed = {BRANCH: np.array([with_past])} | dict.fromkeys(LOGITS_TO_KEEP, np.array(0))
        constants = {name: Known(value) for name, value in fixed.items() if name in graph.inputs}
        constants[graphs.ONE] = Known(np.array(1))
        self._weights = Weights({**weights.values, **constants}, weights.device, weights.computed)
        self.leading = [name for name in (IDS, MASK, *POSITIONS) if name in graph.inputs]
        """The inputs that come before the cache."""
        pasts = [slot.past.name for slot in self.wiring.slots.values()]
        nodes = graphs.prepared(graph, with_past).nodes
        self._graph = OnnxGraph(nodes, [*self.leading, *pasts], graph.outputs)

    def merged_continuation(self) -> Network | None:
        return Network(*self._source, with_past=True) if BRANCH in self.wiring.inputs else None

    @property
    def position_count(self) -> int | None:
        """How many positions its rotary tables have."""
        tables = [self._weights.values.get(name) for name in graphs.rotary_tables(self._graph)]
        return min((t.shape[0] for t in tables if isinstance(t, Tensor | Known)), default=None)

    @cached_property
    def switch_length(self) -> float:
        """Sequences longer than this take other rotary tables, at their early positions too."""
        limits = [self._weights.values.get(name) for name in graphs.table_limits(self._graph)]
        return min((as_number(n) for n in limits if isinstance(n, Known)), default=math.inf)

    def _plan(self, graph: OnnxGraph, axes: Mapping[str, Mapping[int, str]]) -> Runner:
        return plan(graph, self._weights, self._simplify, axes, self._precision)

    def _rank(self, name: str) -> int:
        return len(self.wiring.inputs[name].shape) or 2

    def leading_shapes(self, batch: int, count: int, total: int) -> list[tuple[int, ...]]:
        """Multimodal models have three positions for a token, which are equal for text."""
        return [
            (3, batch, total if name == MASK else count)[-self._rank(name) :]
            for name in self.leading
        ]

    def leading_dtypes(self) -> list[str]:
        return [self.wiring.inputs[name].dtype or "int64" for name in self.leading]

    # Generating

    def stepper(self, cache_keys: Sequence[str]) -> Runner:
        """From the leading inputs and the cache to the last logits and these parts of the cache."""
        presents = [self.wiring.presents[key] for key in cache_keys]
        axes = {
            name: {self._rank(name) - 1: "total" if name == MASK else "new"}
            for name in self.leading
        }
        for slot in self.wiring.slots.values():
            axes[slot.past.name] = {} if slot.axis is None else {slot.axis: "past"}
        return self._plan(graphs.last_position_only(self._graph, presents), axes)

    def roomy_stepper(self) -> Runner | None:
        """From a position, one token and a cache with spare room, so that no size changes."""
        slots = self.wiring.slots.values()
        graph = graphs.last_position_only(self._graph, [slot.present for slot in slots])
        roomy = graphs.with_roomy_cache(graph, [slot.past.name for slot in slots])
        axes = {slot.past.name: {2: "room"} for slot in slots}
        return None if roomy is None else self._plan(roomy, axes)

    def empty_cache(self, batch: int) -> list[Tensor]:
        return [
            self._zeros(slot, (batch, *self._cache_shapes[slot.present][1:]))
            for slot in self.wiring.slots.values()
        ]

    def _zeros(self, slot: Slot, shape: Sequence[Any]) -> Tensor:
        sizes = [0 if axis == slot.axis else size for axis, size in enumerate(shape)]
        return tynx.zeros(sizes, dtype=slot.past.dtype, device=self.device)

    @cached_property
    def _cache_shapes(self) -> dict[str, Sequence[Any]]:
        """A size that the file only names is the one that attention gives without a past."""
        slots = self.wiring.slots.values()
        shapes: dict[str, Sequence[Any]] = {slot.present: slot.past.shape for slot in slots}
        unknown = {slot.past.name: slot.present for slot in slots if not slot.has_known_shape}
        if not unknown:
            return shapes
        graph = graphs.without_cache(self._graph, unknown).pruned(unknown.values())
        for name in unknown.keys() & {name for node in graph.nodes for name in node.needs}:
            raise ValueError(
                f"cannot tell the shape of an empty cache from {self.wiring.inputs[name]}"
            )
        with outside_trace(), tynx.no_grad():
            given: list[Value] = [*self._whole(tynx.zeros((1, 1), device=self.device))]
            for slot in slots:
                given.append(
                    self._zeros(slot, (1, *slot.past.shape[1:])) if slot.has_known_shape else None
                )
            results = self._plan(graph, {})(given)
        found = [as_tensor(result, self.device).shape for result in results]
        return shapes | dict(zip(unknown.values(), found, strict=True))

    # Whole sequences

    def _whole(self, ids: Tensor) -> list[Tensor]:
        """The leading inputs for sequences that start here and have no padding."""
        batch, length = ids.shape
        sources = {IDS: ids, MASK: tynx.ones_like(ids)}
        counting = tynx.arange(length, device=ids.device)
        shapes, dtypes = self.leading_shapes(batch, length, length), self.leading_dtypes()
        return [
            sources.get(name, counting).to(dtype).expand(shape)
            for name, shape, dtype in zip(self.leading, shapes, dtypes, strict=True)
        ]

    @cached_property
    def _halves(self) -> tuple[Runner, Runner]:
        hidden, head = graphs.split_head(self._graph)
        axes: dict[str, dict[int, str]] = {
            name: dict(zip(range(self._rank(name))[::-1], ("new", "batch"), strict=False))
            for name in self.leading
        }
        axes |= {slot.past.name: {0: "batch"} for slot in self.wiring.slots.values()}
        head_graph = OnnxGraph(head, [hidden], ["logits"]).pruned()
        return (
            self._plan(self._graph.pruned([hidden]), axes),
            self._plan(head_graph, {hidden: {0: "batch", 1: "new"}}),
        )

    @cached_property
    def _parts(self) -> list[Runner]:
        return [self._plan(part, {}) for part in graphs.in_parts(self._halves[0].graph)]

    def _recomputing(self, given: Sequence[Value]) -> list[Value]:
        graph = self._halves[0].graph
        values = dict(zip(graph.inputs, given, strict=True))
        for part in self._parts:
            results = checkpoint(part, [values[name] for name in part.graph.inputs])
            values.update(zip(part.graph.outputs, results, strict=True))
        return [values[name] for name in graph.outputs]

    def hidden_states(self, ids: Tensor, recomputes: bool) -> Tensor:
        """What the output layer reads at each position. `recomputes` trades time for memory."""
        given = [*self._whole(ids), *self.empty_cache(ids.shape[0])]
        run = self._recomputing if recomputes else self._halves[0]
        states = as_tensor(run(given)[0], self.device)
        if states.ndim != 3 or states.shape[1] != ids.shape[1]:
            raise ValueError(
                f"expected logits for each of {ids.shape[1]} positions, but the model computes "
                f"them from shape {list(states.shape)}; export it without prune_lm_head"
            )
        return states

    def logits(self, hidden_states: Tensor) -> Tensor:
        return as_tensor(self._halves[1]([hidden_states])[0], self.device)
