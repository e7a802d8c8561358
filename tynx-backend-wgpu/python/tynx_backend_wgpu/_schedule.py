"""From steps to a native schedule: generate the kernels, compile the new ones, and share memory."""

from __future__ import annotations

import bisect
import copy
import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NoReturn

from . import _native
from ._adapter import MAX_SECONDS
from ._kernels.pointwise import pointwise
from ._planner import Fault, Step
from ._source import Launch, Source
from ._tape import replayed
from ._values import Slot

_MAX_KERNELS = 4096
_SPECIALISE_FROM = 1 << 15
"""The work below which a kernel's speed matters less than sharing its pipeline."""
_ELEMENT_WORK = 100
"""The operations that take as long as moving one element through memory."""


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
    try:
        if step.core is None:
            return pointwise(source, step.stores, step.size)
        return step.core(source, step.stores)
    except MemoryError as error:
        raise MemoryError(f"{step.name}{step.label and ' at '}{step.label}: {error}") from None


def _bounded(step: Step, launch: Launch, rate: float) -> list[tuple[Launch, float]]:
    """A step's launches, each short enough for a desktop's watchdog, and their estimated time."""
    elements = step.size + sum(slot.count for slot in set(launch.slots) if slot)
    seconds = (step.flops + _ELEMENT_WORK * elements) / rate
    parts = launch.parts(math.ceil(seconds / MAX_SECONDS)) if seconds > MAX_SECONDS else [launch]
    return [(part, seconds / len(parts)) for part in parts]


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


class Schedule:
    """Steps that run as one call. `inputs` lists which of the `given` slots they read."""

    def __init__(
        self,
        kernels: Kernels,
        steps: Sequence[Step],
        launches: Sequence[Launch],
        given: Sequence[Slot],
        results: Sequence[Slot],
        faults: Sequence[Fault],
        rate: float,
    ) -> None:
        used = {slot for launch in launches for slot in launch.slots}
        self.inputs = [position for position, slot in enumerate(given) if slot in used]
        self._faults = faults
        parts = [_bounded(*pair, rate) for pair in zip(steps, launches, strict=True)]
        self._steps = [
            (s.name, s.label, s.flops, len(p)) for s, p in zip(steps, parts, strict=True)
        ]
        count = len(self.inputs)
        numbers, sizes = _number_slots(launches, [*(given[i] for i in self.inputs), *results])
        native = [
            (kernel, [numbers[slot] for slot in part.slots], part.parameters, part.grid, seconds)
            for kernel, timed in zip(kernels.get(launches), parts, strict=True)
            for part, seconds in timed
        ]
        outputs = list(range(count, count + len(results)))
        scattered = {step.scattered for step in steps}
        overwritten = [at for at, i in enumerate(self.inputs) if given[i] in scattered]
        self._device, self._arguments = kernels.device, (sizes, count, overwritten, outputs, native)

    @functools.cached_property
    def _on_device(self) -> _native.Schedule:
        return self._device.schedule(*self._arguments)

    def replayed(self, numbers: Sequence[float]) -> Schedule:
        """One with taped numbers never runs itself, only at these values of them."""
        schedule = copy.copy(self)
        schedule._arguments = replayed(self._arguments, numbers)
        schedule._faults = [Fault(*replayed(tuple(x), numbers)) for x in self._faults]
        return schedule

    def _raise(self, site: int, low: int, high: int) -> NoReturn:
        error, message, limit = self._faults[site]
        value = (high << 32 | low) - (high >> 31 << 64)
        raise error(message.replace("{value}", str(value)).replace("{limit}", str(limit)))

    def run(
        self, given: Sequence[_native.Storage], flush: bool, report: _native.Storage | None = None
    ) -> list[_native.Storage]:
        results, fault = self._on_device.run([given[i] for i in self.inputs], flush, report)
        if fault:
            self._raise(*fault)
        return results

    def profile(self, given: Sequence[_native.Storage]) -> list[tuple[str, str, float, float]]:
        seconds, fault = self._on_device.profile([given[i] for i in self.inputs])
        if fault:
            self._raise(*fault)
        times = iter(seconds)
        return [
            (name, label, sum(islice(times, count)), flops)
            for name, label, flops, count in self._steps
        ]
