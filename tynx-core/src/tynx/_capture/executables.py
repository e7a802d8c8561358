"""A program's executable at any sizes: compiled once, where the backend can bind sizes itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tynx._capture.lowering import Lowered, lower
from tynx._capture.program import Program, Value
from tynx._devices import Device, require_precision
from tynx._engine.state import current
from tynx.backend import Buffer, Executable, Interpreter

_MAX_LOWERINGS = 8


class Executables:
    """Any thread may ask for one."""

    def __init__(
        self,
        program: Program,
        device: Device,
        stable: Collection[Value] = (),
        precision: str = "float32",
    ) -> None:
        require_precision(device, precision)
        self._program, self._device = program, device
        self._stable, self._precision = stable, precision
        self._resizable: list[tuple[Lowered, Any]] = []

    def at(self, sizes: Mapping[str, int]) -> Executable:
        for known, compiled in self._resizable:
            bound = known.sizes_at(sizes)
            resized: Executable | None = None if bound is None else compiled.resized(bound)
            if resized is not None:
                return resized
        backend = self._device._backend
        graph, lowered = lower(self._program, sizes, self._device, self._stable)
        graph = graph._replace(precision=self._precision)
        native = getattr(backend, "compile", None)
        executable: Executable = native(graph) if native else Interpreter(graph, backend)
        if lowered is not None:
            self._resizable = [(lowered, executable), *self._resizable][:_MAX_LOWERINGS]
        return executable


def run(executable: Executable, inputs: list[Buffer], donated: Sequence[int]) -> Sequence[Buffer]:
    """Run an executable, in sight of the profiler."""
    if current.observer is not None:
        current.observer(executable, inputs)
    return executable.run(inputs, donated)
