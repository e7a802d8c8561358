"""The backend contract, on one adapter."""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tynx.backend import Graph, Node, Settings, Spec

from . import _native
from . import _values as values
from ._dtypes import FORMS, words_of
from ._kernels.reduce import MAX_ROW
from ._lowering import LOWERINGS
from ._lowering.layers import ROW_KERNELS
from ._plan import Buffer, Layout, Plan, lower, lower_graph
from ._planner import Adapter, Planner
from ._program import Kernels
from ._values import Term, Value

_MAX_EAGER_PLANS = 4096
_MAX_GRAPH_PLANS = 8
_MAX_BINDINGS = 24


class WgpuBackend:
    contract_version = 1

    def __init__(self, index: int, memory_limit: int = 2**63) -> None:
        self._index = index
        self.device = _native.Device(index, memory_limit)
        largest, bindings, shared = self.device.limits
        kind, features = _native.adapters()[index][1], frozenset(self.device.features)
        self.adapter = Adapter(kind, features, largest, min(bindings, _MAX_BINDINGS), shared)
        self.kernels = Kernels(self.device)
        self._eager_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_primitive)
        self._copy_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_copy)
        atexit.register(self._drain)

    @property
    def dtypes(self) -> frozenset[str]:
        return frozenset(FORMS) - ({"float64"} - self.adapter.features)

    def _drain(self) -> None:
        """Some drivers crash if the process exits while they work."""
        with contextlib.suppress(RuntimeError):
            self.device.synchronize()

    def from_numpy(self, array: NDArray[Any]) -> Buffer:
        dtype = array.dtype.name
        if dtype not in self.dtypes:
            raise TypeError(f"from_numpy: this adapter has no {dtype}")
        storage = self.device.upload(array.astype(FORMS[dtype].held_as, copy=False))
        layout = Layout(array.shape, dtype, 0, values.dense_strides(array.shape))
        return Buffer(storage, layout, words_of(array.item(), dtype) if array.size == 1 else ())

    def to_numpy(self, buffer: Buffer) -> NDArray[Any]:
        shape, dtype, _, strides = buffer.layout
        if strides != values.dense_strides(shape):
            buffer = self.copy(buffer)
        spec = (shape, FORMS[dtype].held_as)
        array = self.device.download(buffer.storage, buffer.layout.offset, spec)
        return array.astype(dtype, copy=False)

    def _plan_copy(self, layout: Layout) -> Plan:
        planner, load = Planner(self.adapter), layout.load()
        planner.primitive = "copy"
        target = planner.fresh(layout.shape, layout.dtype)
        planner.store((target, load))
        return Plan(self.kernels, planner, [load], [target])

    def copy(self, buffer: Buffer) -> Buffer:
        """A row-major copy, in storage of its own."""
        return self._copy_plan(buffer.layout).run([buffer.storage])[0]

    def accepts(self, primitive: str, inputs: Sequence[Spec], settings: Settings) -> bool:
        if primitive in ROW_KERNELS:
            shape, dtype = inputs[0]
            return dtype != "float64" and 0 < shape[settings.get("axis", -1)] <= MAX_ROW
        return primitive in LOWERINGS

    def _plan_primitive(self, primitive: str, settings: Any, _value: str, *layouts: Layout) -> Plan:
        planner, loads = Planner(self.adapter), [layout.load() for layout in layouts]
        results = lower(planner, Node(primitive, (), (), dict(settings), ""), loads)
        return Plan(self.kernels, planner, loads, results)

    def run(self, primitive: str, inputs: Sequence[Buffer], settings: Settings) -> Any:
        # 0.0 and -0.0 are equal as keys, but their reprs are not.
        value = repr(settings["value"]) if "value" in settings else ""
        plan = self._eager_plan(
            primitive, tuple(settings.items()), value, *[x.layout for x in inputs]
        )
        results = plan.run([x.storage for x in inputs])
        return results[0] if len(results) == 1 else results

    def compile(self, graph: Graph) -> Executable:
        return Executable(self, graph)

    def synchronize(self) -> None:
        self.device.synchronize()

    def describe(self) -> Mapping[str, str]:
        facts = {
            f"wgpu:{index}": f"{name} ({kind}, {api}, {driver.strip()})"
            for index, (name, kind, api, driver) in enumerate(_native.adapters())
        }
        in_use, reserved = self.device.memory()
        return facts | {
            "features": ", ".join(sorted(self.adapter.features)) or "none",
            "largest buffer": f"{self.adapter.max_buffer_bytes} bytes",
            "memory": f"{in_use} bytes in use, {reserved} reserved",
        }


@functools.lru_cache(_MAX_EAGER_PLANS)
def _is_whole(layout: Layout) -> bool:
    """Whether the elements fill the start of their storage, with the axes in any order."""
    load = layout.load()
    in_memory_order = values.permute(load, values.memory_order(load))
    return layout.offset == 0 and (values.is_row_major(in_memory_order) or 0 in layout.shape)


class Executable:
    """A graph, planned on first use for the way in which its inputs are laid out.

    It never overwrites an input, and waits for its checks before it returns. So a run that fails
    changes nothing.
    """

    def __init__(self, backend: WgpuBackend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._constants = {i: buffer for i, buffer in graph.constants.items() if not buffer.words}
        self._storages = [buffer.storage for buffer in self._constants.values()]
        self._plans: dict[tuple[Layout, ...], Plan] = {}

    def _plan(self, layouts: Sequence[Layout]) -> Plan:
        graph, planner = self._graph, Planner(self._backend.adapter)
        expected = [(tuple(graph.values[i].shape), graph.values[i].dtype) for i in graph.inputs]
        if (got := [layout[:2] for layout in layouts]) != expected:
            raise ValueError(f"the graph expects inputs of {expected}, and got {got}")
        indices = [*graph.inputs, *self._constants]
        loads = [x.load() for x in (*layouts, *(c.layout for c in self._constants.values()))]
        known: dict[int, Value] = {
            index: Term(*buffer.layout[:2], "", words=buffer.words)
            for index, buffer in graph.constants.items()
            if buffer.words
        }
        known.update(zip(indices, loads, strict=True))
        results = lower_graph(planner, known, graph.nodes, graph.outputs)
        planner.primitive, planner.label = "outputs", ""
        steady = {*graph.stable, *self._constants}
        stable = [position for position, index in enumerate(indices) if index in steady]
        return Plan(self._backend.kernels, planner, loads, results, stable, specialise=True)

    def _ready(self, inputs: Sequence[Buffer]) -> tuple[Plan, list[_native.Storage]]:
        plan = self._plans.get(tuple([x.layout for x in inputs]))
        if plan is None:
            # Slices are copied, or each minibatch cut from a data set would need its own plan.
            inputs = [x if _is_whole(x.layout) else self._backend.copy(x) for x in inputs]
            layouts = tuple(x.layout for x in inputs)
            plan = self._plans.get(layouts)
            if plan is None:
                plan = self._plan(layouts)
                recent = list(self._plans.items())[1 - _MAX_GRAPH_PLANS :]
                self._plans = dict([*recent, (layouts, plan)])
        return plan, [x.storage for x in inputs] + self._storages

    def run(self, inputs: Sequence[Buffer], donated: Sequence[int], /) -> Sequence[Buffer]:
        plan, storages = self._ready(inputs)
        return plan.run(storages)

    def profile(self, inputs: Sequence[Buffer]) -> list[tuple[str, str, float, float]]:
        plan, storages = self._ready(inputs)
        return plan.profile(storages)
