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


def _span(layout: Layout) -> tuple[int, Spec]:
    """Where a dense array starts in its storage, and what to read from there."""
    if not layout.packing:
        return layout.offset, Spec(layout.shape, FORMS[layout.dtype].held_as)
    count, per_word = math.prod(layout.shape), 4 // PACKINGS[layout.packing].itemsize
    first, skipped = divmod(layout.offset, per_word) if count else (0, 0)
    return first, Spec((-(-(skipped + count) // per_word),), "uint32")


def _unpacked(held: NDArray[Any], layout: Layout) -> NDArray[Any]:
    if layout.packing:
        skipped = layout.offset % (4 // PACKINGS[layout.packing].itemsize)
        held = held.view(layout.packing)[skipped:][: math.prod(layout.shape)].reshape(layout.shape)
    return held.astype(layout.dtype, copy=False)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to make it."""
    return dtype.name


class EagerBackend:
    contract_version = 1

    def __init__(self, device: _native.Device, adapter: Adapter, kernels: Kernels) -> None:
        self.device, self.adapter, self.kernels = device, adapter, kernels
        self._eager_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_primitive)
        self._copy_plan = functools.lru_cache(_MAX_EAGER_PLANS)(self._plan_copy)

    @functools.cached_property
    def dtypes(self) -> frozenset[str]:
        return frozenset(FORMS) - ({"float64"} - self.adapter.features)

    def _held(self, array: NDArray[Any]) -> tuple[NDArray[Any], Layout]:
        """An array's elements as the GPU holds them."""
        dtype = _name_of(array.dtype)
        if dtype not in self.dtypes:
            raise TypeError(f"from_numpy: this adapter has no {dtype}")
        if array.size > MAX_ELEMENTS:
            raise MemoryError(f"from_numpy: {array.size} elements are more than a GPU can index")
        packs = dtype in PACKINGS and (dtype != "float16" or dtype in self.adapter.features)
        held = _as_words(array) if packs else array.astype(FORMS[dtype].held_as, copy=False)
        strides = values.dense_strides(array.shape)
        return held, Layout(array.shape, dtype, 0, strides, dtype if packs else "")

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Buffer]:
        held = list(map(self._held, arrays))
        storages = self.device.upload([elements for elements, _ in held])
        return [
            Buffer(storage, layout) for storage, (_, layout) in zip(storages, held, strict=True)
        ]

    def from_numpy(self, array: NDArray[Any]) -> Buffer:
        [buffer] = self.upload([array])
        if array.size == 1:
            buffer.words = words_of(array.item(), buffer.layout.dtype)
        return buffer

    def download(self, buffers: Sequence[Buffer]) -> list[NDArray[Any]]:
        dense = [
            x if x.layout.strides == values.dense_strides(x.layout.shape) else self.copy(x)
            for x in buffers
        ]
        held = self.device.download([(x.storage, *_span(x.layout)) for x in dense])
        return [_unpacked(array, x.layout) for array, x in zip(held, dense, strict=True)]

    def to_numpy(self, buffer: Buffer) -> NDArray[Any]:
        return self.download([buffer])[0]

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
