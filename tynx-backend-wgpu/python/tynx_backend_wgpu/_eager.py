"""Arrays on one adapter, and one primitive at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx.backend import Node, Settings, Spec

from . import _native
from . import _values as values
from ._adapter import MAX_ELEMENTS, Adapter
from ._dtypes import FORMS, PACKINGS, words_of
from ._lowering import accepts
from ._plan import Buffer, Layout, Plan, lower
from ._planner import Planner
from ._schedule import Kernels

_MAX_EAGER_PLANS = 4096


def _as_words(array: NDArray[Any]) -> NDArray[np.uint32]:
    flat = array.reshape(-1).view(np.uint8)
    return (np.pad(flat, (0, -flat.size % 4)) if flat.size % 4 else flat).view(np.uint32)


class EagerBackend:
    contract_version = 1

    def __init__(self, device: _native.Device, adapter: Adapter, kernels: Kernels) -> None:
        self.device, self.adapter, self.kernels = device, adapter, kernels
        self._eager_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_primitive)
        self._copy_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_copy)

    @property
    def dtypes(self) -> frozenset[str]:
        return frozenset(FORMS) - ({"float64"} - self.adapter.features)

    def from_numpy(self, array: NDArray[Any]) -> Buffer:
        dtype = array.dtype.name
        if dtype not in self.dtypes:
            raise TypeError(f"from_numpy: this adapter has no {dtype}")
        if array.size > MAX_ELEMENTS:
            raise MemoryError(f"from_numpy: {array.size} elements are more than a GPU can index")
        packs = dtype in PACKINGS and (dtype != "float16" or dtype in self.adapter.features)
        held = _as_words(array) if packs else array.astype(FORMS[dtype].held_as, copy=False)
        strides = values.dense_strides(array.shape)
        layout = Layout(array.shape, dtype, 0, strides, dtype if packs else "")
        words = words_of(array.item(), dtype) if array.size == 1 else ()
        return Buffer(self.device.upload(held), layout, words)

    def to_numpy(self, buffer: Buffer) -> NDArray[Any]:
        if buffer.layout.strides != values.dense_strides(buffer.layout.shape):
            buffer = self.copy(buffer)
        shape, dtype, offset, _, packing = buffer.layout
        if packing:
            count, per_word = math.prod(shape), 4 // PACKINGS[packing].itemsize
            first, skipped = divmod(offset, per_word) if count else (0, 0)
            spec = ((-(-(skipped + count) // per_word),), "uint32")
            words = self.device.download(buffer.storage, first, spec)
            array = words.view(packing)[skipped : skipped + count].reshape(shape)
        else:
            array = self.device.download(buffer.storage, offset, (shape, FORMS[dtype].held_as))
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
        return accepts(self.adapter, primitive, inputs, settings)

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

    def synchronize(self) -> None:
        self.device.synchronize()
