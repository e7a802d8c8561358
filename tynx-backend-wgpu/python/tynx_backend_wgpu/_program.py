"""From steps to a native program: generate the kernels, compile the new ones, and share memory."""

from __future__ import annotations

import bisect
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NoReturn

from . import _native
from ._kernels.pointwise import pointwise
from ._planner import Fault, Step
from ._source import Launch, Source
from ._values import Slot

_MAX_KERNELS = 4096
_SPECIALISE_FROM = 1 << 15
"""The work below which a kernel's speed matters less than sharing its pipeline."""


class Kernels:
    """A device's pipelines, by source. The least recently used are forgotten."""

    def __init__(self, device: _native.Device) -> None:
        self.device = device
        self._known: OrderedDict[str, _native.Kernel] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, launches: Sequence[Launch]) -> list[_native.Kernel]:
        with self._lock:
            found = {x.wgsl: self._known[x.wgsl] for x in launches if x.wgsl in self._known}
        new = {launch.wgsl: launch.writes for launch in launches if launch.wgsl not in found}
        if new:
            found.update(zip(new, self.device.compile(list(new.items())), strict=True))
        with self._lock:
            for wgsl, kernel in found.items():
                self._known[wgsl] = kernel
                self._known.move_to_end(wgsl)
            while len(self._known) > _MAX_KERNELS:
                self._known.popitem(last=False)
        return [found[launch.wgsl] for launch in launches]


def generate(step: Step, specialise: bool) -> Launch:
    source = Source(specialise and max(step.size, step.flops) >= _SPECIALISE_FROM)
    if step.core is None:
        return pointwise(source, step.stores, step.size)
    return step.core(source, step.stores)


def _number_slots(
    launches: Sequence[Launch], fixed: Sequence[Slot]
) -> tuple[dict[Slot | None, int | None], list[int]]:
    """Give each slot a block of memory. Intermediates whose lives do not overlap share one."""
    numbers: dict[Slot | None, int | None] = {None: None, **{s: i for i, s in enumerate(fixed)}}
    sizes = [slot.bytes for slot in fixed]
    last_use = {slot: position for position, x in enumerate(launches) for slot in x.slots}
    free: list[tuple[int, int]] = []
    for position, launch in enumerate(launches):
        slots = [slot for slot in dict.fromkeys(launch.slots) if slot is not None]
        for slot in slots:
            if slot not in numbers:
                # The smallest free block that fits, or else the largest, which grows.
                choice = min(bisect.bisect_left(free, (slot.bytes, 0)), len(free) - 1)
                if free and slot.bytes // 4 <= free[choice][0] <= max(slot.bytes * 4, 4096):
                    block = free.pop(choice)[1]
                    sizes[block] = max(sizes[block], slot.bytes)
                else:
                    block = len(sizes)
                    sizes.append(slot.bytes)
                numbers[slot] = block
        for slot in slots:
            number = numbers[slot]
            if last_use[slot] == position and number is not None and number >= len(fixed):
                bisect.insort(free, (sizes[number], number))
    return numbers, sizes


class Program:
    """Steps that run as one call. `inputs` lists which of the `given` slots they read."""

    def __init__(
        self,
        kernels: Kernels,
        steps: Sequence[Step],
        launches: Sequence[Launch],
        given: Sequence[Slot],
        results: Sequence[Slot],
        faults: Sequence[Fault],
    ) -> None:
        used = {slot for launch in launches for slot in launch.slots}
        self.inputs = [position for position, slot in enumerate(given) if slot in used]
        self._faults = faults
        self._steps = [(step.name, step.label, step.flops) for step in steps]
        count = len(self.inputs)
        numbers, sizes = _number_slots(launches, [*(given[i] for i in self.inputs), *results])
        dispatches = [
            (kernel, [numbers[slot] for slot in launch.slots], launch.parameters, launch.grid)
            for kernel, launch in zip(kernels.get(launches), launches, strict=True)
        ]
        outputs = range(count, count + len(results))
        self._native = kernels.device.program(sizes, count, outputs, dispatches)

    def _raise(self, site: int, low: int, high: int) -> NoReturn:
        error, message = self._faults[site]
        value = (high << 32 | low) - (high >> 31 << 64)
        raise error(message.replace("{value}", str(value)))

    def run(self, given: Sequence[_native.Storage], flush: bool) -> list[_native.Storage]:
        results, fault = self._native.run([given[i] for i in self.inputs], flush)
        if fault:
            self._raise(*fault)
        return results

    def profile(self, given: Sequence[_native.Storage]) -> list[tuple[str, str, float, float]]:
        seconds, fault = self._native.profile([given[i] for i in self.inputs])
        if fault:
            self._raise(*fault)
        timed = zip(self._steps, seconds, strict=True)
        return [(name, label, time, flops) for (name, label, flops), time in timed]
