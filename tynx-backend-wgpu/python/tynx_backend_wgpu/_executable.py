"""A compiled graph."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tynx.backend import Graph, Interpreter, Node, check_wiring

from . import _native
from . import _values as values
from ._bound import Bound
from ._eager import EagerBackend
from ._plan import Buffer, Layout, Plan, lower_graph
from ._planner import Planner
from ._rewrites import rewritten
from ._values import Shape, Term, Value

_MAX_PLANS = 8


@dataclass
class Family:
    """Graphs that differ only in their sizes."""

    members: int = 0

    @property
    def patience(self) -> int:
        """How often a member runs node by node before it is planned.

        A plan costs as much as about a hundred such runs, and is wasted on sizes that never recur,
        as in decoding with a growing cache.
        """
        return min(2 * (self.members - 2), 100)


@functools.lru_cache(4096)
def _is_whole(layout: Layout) -> bool:
    """Whether the elements fill the start of their storage, with the axes in any order."""
    load = layout.load()
    in_memory_order = values.permute(load, values.memory_order(load))
    return layout.offset == 0 and (values.is_row_major(in_memory_order) or 0 in layout.shape)


def _holders(buffer: Buffer) -> int:
    return sys.getrefcount(buffer.storage)


_ALONE = _holders(Buffer(cast(_native.Storage, object()), Layout((), "", 0, (), "")))
"""Measured, because it differs between Python versions."""


class Executable:
    """A graph, planned for the way in which its inputs are laid out.

    It waits for its checks before it returns, and overwrites a donated input only once they have
    all passed. So a run that fails changes nothing.
    """

    def __init__(
        self,
        backend: EagerBackend,
        graph: Graph,
        family: Family | None,
        flush: bool = True,
        specialise: bool = True,
    ) -> None:
        """Without a family it is never planned. Without `flush`, runs wait for a submission."""
        check_wiring(graph)
        self._backend, self._graph, self._family = backend, graph, family
        self._constants = {i: buffer for i, buffer in graph.constants.items() if not buffer.words}
        self._storages = [buffer.storage for buffer in self._constants.values()]
        self._plans: dict[tuple[tuple[Layout, ...], Shape], Plan] = {}
        """By the inputs' layouts, and the positions of those that may be overwritten."""
        self._half = graph.precision == "float16"
        self._plans_at_once = self._half or len(graph.nodes) == 1
        self._runs = 0
        self._flush, self._specialise = flush, specialise
        if family is not None:
            family.members += 1

    def _check(self, layouts: Sequence[Layout]) -> None:
        inputs = self._graph.inputs
        if len(layouts) != len(inputs):
            raise ValueError(f"the graph takes {len(inputs)} inputs, and got {len(layouts)}")
        for position, (index, layout) in enumerate(zip(inputs, layouts, strict=True)):
            self._check_declared(index, layout, position)

    def _check_declared(self, index: int, got: Value | Layout, position: int | None = None) -> None:
        shape, dtype = self._graph.values[index]
        if (got.shape, got.dtype) != (tuple(shape), dtype):
            what = f"value {index}" if position is None else f"input {position}"
            raise ValueError(
                f"the graph's {what} is {dtype}{list(shape)}, and got {got.dtype}{list(got.shape)}"
            )

    @functools.cached_property
    def _scatter_targets(self) -> set[int]:
        """The positions of the inputs that nothing reads but one scatter into them."""
        graph = self._graph
        uses = Counter([*graph.outputs, *(i for node in graph.nodes for i in node.inputs)])
        targets = {node.inputs[0] for node in graph.nodes if node.primitive == "scatter"}
        return {
            at for at, index in enumerate(graph.inputs) if index in targets and uses[index] == 1
        }

    def plan(self, layouts: Sequence[Layout], spent: Shape, checked: bool = False) -> Plan:
        """With `checked`, the nodes are known to give the results that the graph declares."""
        self._check(layouts)
        adapter = self._backend.adapter
        graph, planner = self._graph, Planner(adapter, self._half)
        indices = [*graph.inputs, *self._constants]
        loads = [x.load() for x in (*layouts, *(c.layout for c in self._constants.values()))]
        known: dict[int, Value] = {
            index: Term(buffer.layout.shape, buffer.layout.dtype, "", words=buffer.words)
            for index, buffer in graph.constants.items()
            if buffer.words
        }
        known.update(zip(indices, loads, strict=True))
        planner.spent = {loads[position] for position in spent}
        graph = rewritten(graph, adapter.max_buffer_bytes // 8)
        results = lower_graph(planner, known, graph, checked)
        if planner.checks_after_overwriting():
            return self.plan(layouts, (), checked)
        for index in known.keys() & range(len(self._graph.values)):
            self._check_declared(index, known[index])
        planner.primitive, planner.label = "pointwise", ""
        steady = {*graph.stable, *self._constants}
        stable = [position for position, index in enumerate(indices) if index in steady]
        return Plan(
            self._backend.kernels, planner, loads, results, stable, self._specialise, self._flush
        )

    def _ready(
        self, inputs: Sequence[Buffer], donated: Sequence[int] = ()
    ) -> tuple[Plan, list[_native.Storage]]:
        spent = tuple(
            [i for i in donated if i in self._scatter_targets and _holders(inputs[i]) == _ALONE]
        )
        plan = self._plans.get((tuple([x.layout for x in inputs]), spent))
        if plan is None:
            # Slices are copied, or each minibatch cut from a data set would need its own plan.
            if self._specialise:
                inputs = [x if _is_whole(x.layout) else self._backend.copy(x) for x in inputs]
            key = tuple(x.layout for x in inputs), spent
            plan = self._plans.get(key)
            if plan is None:
                plan = self.plan(*key)
                recent = list(self._plans.items())[1 - _MAX_PLANS :]
                self._plans = dict([*recent, (key, plan)])
        return plan, [x.storage for x in inputs] + self._storages

    def _node_by_node(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Eager kernels take their sizes as parameters, so new sizes compile nothing."""
        self._check([x.layout for x in inputs])

        def check(node: Node, results: Sequence[Buffer]) -> None:
            for index, buffer in zip(node.outputs, results, strict=True):
                self._check_declared(index, buffer.layout)

        return Interpreter(self._graph, self._backend).watch(inputs, check)

    def run(
        self,
        inputs: Sequence[Buffer],
        donated: Sequence[int],
        /,
        report: _native.Storage | None = None,
    ) -> Sequence[Buffer]:
        self._runs += 1
        if not (self._plans or self._plans_at_once) and (
            self._family is None or self._runs <= self._family.patience
        ):
            return self._node_by_node(inputs)
        plan, storages = self._ready(inputs, donated)
        return plan.run(storages, report)

    def bind(self, last_inputs: Sequence[Buffer]) -> Bound:
        graph = self._graph
        specs = [graph.values[i] for i in graph.inputs[: len(graph.inputs) - len(last_inputs)]]
        return Bound(self._backend, self.run, specs, last_inputs)

    def resized(self, sizes: Sequence[int]) -> Executable | None:
        """A graph without sizes has only itself to give."""
        return None if sizes else self

    def profile(self, inputs: Sequence[Buffer]) -> list[tuple[str, str, float, float]]:
        plan, storages = self._ready(inputs)
        return plan.profile(storages)
