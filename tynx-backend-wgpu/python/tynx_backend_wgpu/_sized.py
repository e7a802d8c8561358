"""Graphs with sizes: filling those in, and plans that serve a whole range of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tynx.backend import Graph, Size, Spec

from . import _native
from ._eager import EagerBackend
from ._executable import Executable
from ._plan import Buffer, Layout, Plan
from ._tape import Tape

_MAX_TAPES = 16


def varies(item: Any) -> bool:
    return any(map(varies, item)) if isinstance(item, tuple) else isinstance(item, Size)


def _filled(item: Any, sizes: Sequence[Any]) -> Any:
    if isinstance(item, tuple):
        return tuple([_filled(each, sizes) for each in item])
    return sizes[item.position] if isinstance(item, Size) else item


def spec_at(spec: Spec, sizes: Sequence[Any]) -> Spec:
    return Spec(_filled(tuple(spec.shape), sizes), spec.dtype)


def graph_at(graph: Graph, sizes: Sequence[Any]) -> Graph:
    """The graph with each `Size` replaced."""
    specs = [spec_at(spec, sizes) for spec in graph.values]
    nodes = [
        node._replace(settings={name: _filled(x, sizes) for name, x in node.settings.items()})
        for node in graph.nodes
    ]
    return graph._replace(values=specs, nodes=nodes, sizes=())


class Template:
    """Plans of a graph that were made with taped sizes. Binding others replays only arithmetic.

    The caller checks the nodes at each set of sizes.
    """

    def __init__(self, backend: EagerBackend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._sized = [varies(tuple(graph.values[index].shape)) for index in graph.inputs]
        self._tapes: list[tuple[list[Any], Tape, Plan]] = []
        """Each after what it takes as fixed about the inputs."""

    def plan(self, sizes: Sequence[int], layouts: Sequence[Layout]) -> Plan:
        marked = list(zip(layouts, self._sized, strict=True))
        fixed = [(x.dtype, x.packing, len(x.shape)) if sized else x for x, sized in marked]
        moving = (n for x, sized in marked if sized for n in (*x.shape, x.offset, *x.strides))
        inputs = [*sizes, *moving]
        for known, tape, plan in self._tapes:
            if known == fixed and (numbers := tape.replay(inputs)):
                return plan.replayed(numbers)

        tape = Tape(inputs)
        rest = iter(tape.inputs[len(sizes) :])

        def taped(layout: Layout) -> Layout:
            shape, offset = tuple([next(rest) for _ in layout.shape]), next(rest)
            strides = tuple([next(rest) for _ in shape])
            return layout._replace(shape=shape, offset=offset, strides=strides)

        graph = graph_at(self._graph, tape.inputs)
        executable = Executable(self._backend, graph, None, flush=False, specialise=False)
        plan = executable.plan([taped(x) if sized else x for x, sized in marked], (), checked=True)
        self._tapes = [(fixed, tape, plan), *self._tapes[: _MAX_TAPES - 1]]
        return plan.replayed(tape.replay(inputs) or ())


class Instance:
    """A template at one set of sizes."""

    def __init__(self, template: Template, sizes: Sequence[int]) -> None:
        self._template, self._sizes = template, sizes
        self._plans: dict[tuple[Layout, ...], Plan] = {}

    def run(
        self, inputs: Sequence[Buffer], donated: Sequence[int], /, report: _native.Storage | None
    ) -> list[Buffer]:
        layouts = tuple([x.layout for x in inputs])
        if (plan := self._plans.get(layouts)) is None:
            plan = self._plans[layouts] = self._template.plan(self._sizes, layouts)
        return plan.run([x.storage for x in inputs], report)
