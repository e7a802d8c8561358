"""The backend contract, on one adapter."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tynx.backend import Graph, Node, Settings, Spec

from . import _native
from . import _values as values
from ._dtypes import FORMS, words_of
from ._executable import Executable, Family
from ._kernels.reduce import MAX_ROW
from ._lowering import LOWERINGS
from ._lowering.layers import ROW_KERNELS
from ._plan import Buffer, Layout, Plan, lower
from ._planner import Adapter, Planner
from ._program import Kernels

_MAX_EAGER_PLANS = 4096
_MAX_BINDINGS = 24


class WgpuBackend:
    contract_version = 1

    def __init__(self, device: _native.Device, adapter: Adapter, kernels: Kernels) -> None:
        self.device, self.adapter, self.kernels = device, adapter, kernels
        self._eager_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_primitive)
        self._family = functools.lru_cache(_MAX_EAGER_PLANS)(lambda structure: Family())
        self._copy_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_copy)

    @property
    def dtypes(self) -> frozenset[str]:
        return frozenset(FORMS) - ({"float64"} - self.adapter.features)

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("float32", "float16") if "matrix units" in self.adapter.features else ("float32",)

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
            return dtype != "float64" and 1 < shape[settings.get("axis", -1)] <= MAX_ROW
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
        structure = hash(tuple([(node.primitive, node.inputs) for node in graph.nodes]))
        return Executable(self, graph, self._family(structure))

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
            "units": str(self.adapter.units),
            "largest buffer": f"{self.adapter.max_buffer_bytes} bytes",
            "memory": f"{in_use} bytes in use, {reserved} reserved",
        }


def open_adapter(index: int) -> WgpuBackend:
    mebibytes = os.environ.get("TYNX_WGPU_MEMORY_LIMIT") or str(2**40)
    if not mebibytes.isdecimal():
        raise ValueError(f"TYNX_WGPU_MEMORY_LIMIT: expected a number of MiB, got {mebibytes!r}")
    device = _native.Device(index, min(int(mebibytes), 2**40) << 20)
    largest, bindings, shared = device.limits
    kind, features = _native.adapters()[index][1], frozenset(device.features)
    # Where the driver does not say, guess high: splitting work too finely costs less than idling.
    units = device.units or {"discrete": 64, "software": 2}.get(kind, 16)
    adapter = Adapter(kind, features, largest, min(bindings, _MAX_BINDINGS), shared, units)
    return WgpuBackend(device, adapter, Kernels(device))
