"""What any backend needs for graphs: a check of their wiring, and a replay node by node."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from tynx.backend import Backend, Buffer, Graph, Node

    _Watcher: TypeAlias = Callable[[Node, Sequence[Buffer]], None]


def name_the_source(error: Exception, label: str) -> None:
    """Put the label of the operation that failed into an error's message."""
    if label and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} (in {label})",)


def check_wiring(graph: Graph) -> None:
    """Raise a ValueError unless each value is defined once, and before its use."""
    defined: set[int] = set()
    first, last = ((), (*graph.inputs, *graph.constants)), (graph.outputs, ())
    for read, written in (first, *((node.inputs, node.outputs) for node in graph.nodes), last):
        if not defined.issuperset(read):
            raise ValueError(f"values {set(read) - defined} are used before they are defined")
        for index in written:
            if not isinstance(index, int) or not 0 <= index < len(graph.values):
                raise ValueError(f"value {index} is not among the graph's {len(graph.values)}")
            if index in defined:
                raise ValueError(f"value {index} is defined twice")
            defined.add(index)


class Interpreter:
    """An executable that calls a backend's `run` for each node, and drops what is no longer needed.

    Core uses it for a backend that has no `compile`.
    """

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph, self._backend = graph, backend
        last_use = {index: step for step, node in enumerate(graph.nodes) for index in node.inputs}
        self._dead: list[list[int]] = [[] for _ in graph.nodes]
        for index in last_use.keys() - set(graph.outputs):
            self._dead[last_use[index]].append(index)

    def run(self, inputs: Sequence[Buffer], donated: Sequence[int], /) -> list[Buffer]:
        """Compute the outputs. No input is overwritten."""
        return self.watch(inputs, None)

    def profile(self, inputs: Sequence[Buffer]) -> list[tuple[str, str, float, float]]:
        """Each node's time, laid out as `StepTiming`. It counts no operations."""
        self._backend.synchronize()
        times = [time.perf_counter()]

        def note(node: Node, results: Sequence[Buffer]) -> None:
            self._backend.synchronize()
            times.append(time.perf_counter())

        self.watch(inputs, note)
        spans = zip(self._graph.nodes, times, times[1:], strict=False)
        return [(node.primitive, node.label, end - start, 0) for node, start, end in spans]

    def watch(self, inputs: Sequence[Buffer], watcher: _Watcher | None) -> list[Buffer]:
        """Compute the outputs, and show `watcher` each node with its results."""
        graph, run = self._graph, self._backend.run
        live = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        for node, dead in zip(graph.nodes, self._dead, strict=True):
            try:
                result = run(node.primitive, [live[i] for i in node.inputs], node.settings)
            except Exception as error:
                name_the_source(error, node.label)
                raise
            results = result if len(node.outputs) > 1 else (result,)
            live.update(zip(node.outputs, results, strict=True))
            if watcher is not None:
                watcher(node, results)
            for index in dead:
                del live[index]
        return [live[index] for index in graph.outputs]
