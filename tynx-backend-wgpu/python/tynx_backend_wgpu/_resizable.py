"""A graph whose sizes change from run to run, as a decoder's do with every token.

It is cut into parts. Those that no size reaches are planned once, for good. The others are alike
from layer to layer, and share a template to which each new size is bound.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tynx.backend import Graph, Node, Size, check_wiring
from tynx.extend.primitives import PRIMITIVES

from . import _native
from ._bound import Bound
from ._eager import EagerBackend
from ._executable import Executable, Family
from ._plan import Buffer, result_specs
from ._sized import Instance, Template, graph_at, spec_at, varies

_MAX_TAPED_NODES = 24
"""A larger form runs node by node: its choices seldom hold from one size to the next."""
_MAX_CUTS = 4
_HUGE = 1 << 26
"""Elements. A graph with such a value is planned whole, which may never store it."""


def _size(position: int, number: int) -> Size:
    size = Size(number)
    size.position = position
    return size


class _Part(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    work: Executable | int
    """Its executable, or if it has sizes its number among the forms."""


def _stages(graph: Graph) -> list[tuple[bool, list[Node]]]:
    """The nodes in as few runs as can be, each with whether they have sizes."""
    sized = [varies(tuple(spec.shape)) for spec in graph.values]
    made: dict[int, int] = {}
    earliest = []
    for node in graph.nodes:
        is_sized = any(sized[i] for i in (*node.inputs, *node.outputs))
        is_sized = is_sized or varies(tuple(node.settings.values()))
        stage = max((made.get(index, 0) for index in node.inputs), default=0)
        stage += stage % 2 != is_sized
        earliest.append(stage)
        made.update(dict.fromkeys(node.outputs, stage))
    # A node with sizes joins its first reader, so that the first layer is cut like the others.
    needed: dict[int, int] = {}
    stages: defaultdict[int, list[Node]] = defaultdict(list)
    for node, stage in zip(reversed(graph.nodes), reversed(earliest), strict=True):
        first = min((needed[index] for index in node.outputs if index in needed), default=stage)
        stage = first if stage % 2 and first % 2 else stage
        stages[stage].append(node)
        needed.update({index: min(needed.get(index, stage), stage) for index in node.inputs})
    return [(bool(stage % 2), stages[stage][::-1]) for stage in sorted(stages)]


class _Cut:
    """A graph's parts, and the distinct forms of those with sizes."""

    def __init__(self, backend: EagerBackend, graph: Graph) -> None:
        self.parts: list[_Part] = []
        self.forms: list[Graph] = []
        self.dead: list[set[int]] = []
        numbers: dict[str, int] = {}
        needed, names = set(graph.outputs), [f"size {i}" for i in range(len(graph.sizes))]
        for is_sized, nodes in reversed(_stages(graph)):
            made = [index for node in nodes for index in node.outputs]
            own = set(made)
            read = list(dict.fromkeys(i for node in nodes for i in node.inputs if i not in own))
            outputs = [index for index in made if index in needed]
            constants = {
                i: graph.constants[i] for i in read if i in graph.constants and not is_sized
            }
            inputs = [index for index in read if index not in constants]
            local = {index: at for at, index in enumerate([*inputs, *constants, *made])}.__getitem__
            part = Graph(
                [graph.values[index] for index in (*inputs, *constants, *made)],
                range(len(inputs)),
                [
                    n._replace(
                        inputs=tuple(map(local, n.inputs)), outputs=tuple(map(local, n.outputs))
                    )
                    for n in nodes
                ],
                list(map(local, outputs)),
                {local(index): buffer for index, buffer in constants.items()},
                [local(index) for index in inputs if index in graph.stable and not is_sized],
                graph.precision,
            )
            work: Executable | int
            if is_sized:
                named = graph_at(part, names)
                # Forms that are shared name the last of their layers in errors.
                key = repr((named.values, [node[:4] for node in named.nodes], named.outputs))
                if (work := numbers.setdefault(key, len(numbers))) == len(self.forms):
                    self.forms.append(part)
            else:
                work = Executable(backend, part, Family(), flush=False)
            self.parts.insert(0, _Part(inputs, outputs, work))
            self.dead.insert(0, set(inputs) - needed)
            needed.update(inputs)
        self.templates = [Template(backend, form) for form in self.forms]


class _Shared:
    """What all the sizes of a graph have in common."""

    def __init__(self, backend: EagerBackend, graph: Graph, family: Family) -> None:
        check_wiring(graph)
        self.backend, self.graph, self.family = backend, graph, family
        self._recent: list[list[int]] = []
        self._cuts: list[tuple[dict[int, int], _Cut]] = []
        """Each with the sizes that it takes as fixed, by position."""

    def note(self, sizes: list[int]) -> None:
        self._recent = [*self._recent[-1:], sizes]

    def cut_for(self, sizes: list[int]) -> _Cut:
        """A size that has been the same three times, as a decoder's one token is, counts as fixed.

        The nodes that only such sizes reach have been checked at them by then.
        """
        steady = {}
        if len(self._recent) == 2:
            steady = {i: n for i, n in enumerate(sizes) if all(old[i] == n for old in self._recent)}
        fitting = [(f, cut) for f, cut in self._cuts if all(sizes[i] == n for i, n in f.items())]
        best = max(fitting, key=lambda pair: len(pair[0]), default=None)
        if best is None or len(best[0]) < len(steady):
            kept = [steady.get(i, _size(i, n)) for i, n in enumerate(sizes)]
            best = steady, _Cut(self.backend, graph_at(self.graph, kept)._replace(sizes=sizes))
            self._cuts = [*self._cuts[1 - _MAX_CUTS :], best]
        return best[1]


def _suits(backend: EagerBackend, graph: Graph) -> bool:
    """Whether the backend takes each node, and its results are as declared."""
    for node in graph.nodes:
        specs = [graph.values[index] for index in node.inputs]
        optional = PRIMITIVES[node.primitive].decomposition is not None
        if optional and not backend.accepts(node.primitive, specs, node.settings):
            return False
        try:
            results = [(tuple(shape), dtype) for shape, dtype in result_specs(node, specs)]
        except (ValueError, IndexError, RuntimeError):
            return False
        if results != [graph.values[index] for index in node.outputs]:
            return False
    return True


class Resizable:
    """The graph at one set of sizes. If they recur, it is planned whole like any other."""

    def __init__(
        self,
        shared: _Shared,
        sizes: list[int],
        cut: _Cut | None = None,
        forms: Sequence[Graph] = (),
    ) -> None:
        self._shared, self._sizes, self._runs, self._is_first = shared, sizes, 0, cut is None
        made = (f.values[i].shape for f in forms for node in f.nodes for i in node.outputs)
        self._cut = cut if max(map(math.prod, made), default=0) < _HUGE else None
        self._forms: list[Executable | Instance] = []
        if cut is not None:
            self._forms = list(map(self._runner, forms, cut.templates))
            shared.family.members += 1
        shared.note(sizes)

    @classmethod
    def of(cls, backend: EagerBackend, graph: Graph, family: Family) -> Resizable:
        return cls(_Shared(backend, graph, family), list(map(int, graph.sizes)))

    def _runner(self, form: Graph, template: Template) -> Executable | Instance:
        if len(form.nodes) <= _MAX_TAPED_NODES:
            return Instance(template, self._sizes)
        # Node by node, products would not round their operands.
        family = Family() if form.precision == "float16" else None
        return Executable(self._shared.backend, form, family, flush=False, specialise=False)

    @functools.cached_property
    def _whole(self) -> Executable:
        shared = self._shared
        return Executable(
            shared.backend,
            graph_at(shared.graph, self._sizes),
            shared.family if self._is_first else Family(),
        )

    def resized(self, sizes: Sequence[int]) -> Resizable | None:
        shared = self._shared
        if len(sizes) != len(self._sizes):
            raise ValueError(f"the graph has {len(self._sizes)} sizes, and got {len(sizes)}")
        sizes = list(map(int, sizes))
        cut = shared.cut_for(sizes)
        forms = [graph_at(form, sizes) for form in cut.forms]
        suits = all(_suits(shared.backend, form) for form in forms)
        return Resizable(shared, sizes, cut, forms) if suits else None

    def run(self, inputs: Sequence[Buffer], donated: Sequence[int], /) -> Sequence[Buffer]:
        self._runs += 1
        graph, cut = self._shared.graph, self._cut
        if cut is None or self._runs > self._shared.family.patience:
            self._cut = None
            return self._whole.run(inputs, donated)
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"the graph takes {len(graph.inputs)} inputs, and got {len(inputs)}")
        # One wait serves all the parts. It cannot tell which of them failed, but running again can.
        report = self._shared.backend.from_numpy(np.zeros(4, np.uint32))
        results = self._in_parts(cut, inputs, report.storage)
        has_failed = self._shared.backend.to_numpy(report)[0]
        return self._in_parts(cut, inputs, None) if has_failed else results

    def _in_parts(
        self, cut: _Cut, inputs: Sequence[Buffer], report: _native.Storage | None
    ) -> list[Buffer]:
        graph = self._shared.graph
        live = dict(zip(graph.inputs, inputs, strict=True))
        live.update(graph.constants)
        for (read, written, work), dead in zip(cut.parts, cut.dead, strict=True):
            operands = [live[index] for index in read]
            runner = self._forms[work] if isinstance(work, int) else work
            live.update(zip(written, runner.run(operands, (), report), strict=True))
            for index in dead:
                del live[index]
        return [live[index] for index in graph.outputs]

    def bind(self, last_inputs: Sequence[Buffer]) -> Bound:
        graph = self._shared.graph
        given = graph.inputs[: len(graph.inputs) - len(last_inputs)]
        specs = [spec_at(graph.values[index], self._sizes) for index in given]
        return Bound(self._shared.backend, self.run, specs, last_inputs)

    def profile(self, inputs: Sequence[Buffer]) -> list[tuple[str, str, float, float]]:
        return self._whole.profile(inputs)
