"""The whole backend contract, and opening an adapter for it."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping

import numpy as np

from tynx.backend import Graph

from . import _native
from ._adapter import Adapter
from ._eager import EagerBackend
from ._executable import Executable, Family
from ._resizable import Resizable
from ._schedule import Kernels

_MAX_FAMILIES = 4096
_MAX_BINDINGS = 24
_UNIT_RATE = 1e11
"""Operations a second of one multiprocessor. A slow one does twice as many."""


class WgpuBackend(EagerBackend):
    binds_sizes = True

    def __init__(self, device: _native.Device, adapter: Adapter, kernels: Kernels) -> None:
        super().__init__(device, adapter, kernels)
        self._family = functools.lru_cache(_MAX_FAMILIES)(lambda structure: Family())

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("float32", "float16") if "matrix units" in self.adapter.features else ("float32",)

    def compile(self, graph: Graph) -> Executable | Resizable:
        structure = hash(tuple([(node.primitive, node.inputs) for node in graph.nodes]))
        return (Resizable.of if graph.sizes else Executable)(self, graph, self._family(structure))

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


def matrix_units_work(backend: WgpuBackend) -> bool:
    """Whether the driver compiles the kernel for matrix units, and it gives an exact product."""
    a, b = (np.arange(64 * 64).reshape(64, 64) % modulus - 2 for modulus in (5, 7))
    try:
        product = backend.run(
            "matmul", [backend.from_numpy(x.astype(np.float16)) for x in (a, b)], {}
        )
    except RuntimeError:
        return False
    return np.array_equal(backend.to_numpy(product), a @ b)


def open_adapter(
    index: int, without: Collection[str] = (), lowest_limits: bool = False, audited: bool = False
) -> WgpuBackend:
    """The options make an adapter stand in for a lesser one, or for Metal, which is audited."""
    mebibytes = os.environ.get("TYNX_WGPU_MEMORY_LIMIT") or str(2**40)
    if not mebibytes.isdecimal():
        raise ValueError(f"TYNX_WGPU_MEMORY_LIMIT: expected a number of MiB, got {mebibytes!r}")
    _, kind, api, _ = _native.adapters()[index]
    limit, audited = min(int(mebibytes), 2**40) << 20, audited or api == "Metal"
    device = _native.Device(index, limit, list(without), lowest_limits, audited)
    largest, bindings, shared = device.limits
    adapter = Adapter(
        kind,
        api,
        frozenset(device.features),
        largest,
        min(bindings, _MAX_BINDINGS),
        shared,
        # If the driver does not say, guess high: work split too finely costs less than idling.
        units=device.units or {"discrete": 64, "software": 2}.get(kind, 16),
        matrix_side=device.matrix_side or 0,
        # And here guess low: a launch that is too long costs the device.
        rate=_UNIT_RATE * (device.units or (8 if kind == "discrete" else 1)),
    )
    backend = WgpuBackend(device, adapter, Kernels(device))
    # Cooperative matrices are experimental in wgpu, and only Vulkan's 16×16 have met real hardware.
    untried = "matrix units" in adapter.features and (api, adapter.matrix_side) != ("Vulkan", 16)
    if untried and not matrix_units_work(backend):
        adapter = adapter._replace(features=adapter.features - {"matrix units"})
        return WgpuBackend(device, adapter, backend.kernels)
    return backend
