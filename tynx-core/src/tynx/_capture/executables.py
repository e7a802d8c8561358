"""A program's executable at any sizes: compiled once, where the backend can bind sizes itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tynx._capture.host_calls import Action, HostCall
from tynx._capture.lowering import Lowered, lower
from tynx._capture.program import Op, Program, Value, used_values
from tynx._devices import Device, require_precision
from tynx._dim import substitute
from tynx._dtypes import DType
from tynx._engine.dispatch import buffer_of
from tynx._engine.state import current, using
from tynx._engine.tensor import Shape, wrap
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
        self._cut: tuple[Executables, Op, Executables] | None = None
        call = next((op for op in program.ops if type(op.primitive) is HostCall), None)
        if call is not None:
            before, after = (
                Executables(part, device, stable, precision) for part in _cut_at(program, call)
            )
            self._cut = before, call, after

    def at(self, sizes: Mapping[str, int]) -> Executable:
        if self._cut is not None:
            before, call, after = self._cut
            specs = [(substitute(x.shape, sizes), x.dtype, self._device) for x in call.inputs]
            return _Halves(before.at(sizes), call.settings["action"], specs, after.at(sizes))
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

    def latest_resizable(self) -> tuple[Lowered, Any] | None:
        return self._resizable[0] if self._resizable else None


def _cut_at(program: Program, call: Op) -> tuple[Program, Program]:
    """The part that gives a call its operands, and the part that goes on from its results."""
    place = program.ops.index(call)
    made = {value for op in program.ops[:place] for value in op.outputs}
    kept = [v for v in used_values(program.ops[place + 1 :], program.outputs) if v in made]
    before = Program(program.inputs, [*call.inputs, *kept])
    return before, Program([*program.inputs, *call.outputs, *kept], program.outputs)


class _Halves(NamedTuple):
    """Two executables with a host call between them."""

    before: Executable
    action: Action
    specs: Sequence[tuple[Shape, DType, Device]]
    after: Executable

    def run(self, inputs: Sequence[Buffer], donated: Sequence[int]) -> Sequence[Buffer]:
        buffers = list(run(self.before, list(inputs), ()))
        operands = [wrap(buffer, *spec) for buffer, spec in zip(buffers, self.specs, strict=False)]
        with using(autocast=None):
            buffers[: len(operands)] = map(buffer_of, self.action(operands))
        del operands
        return run(self.after, [*inputs, *buffers], ())


def run(executable: Executable, inputs: list[Buffer], donated: Sequence[int]) -> Sequence[Buffer]:
    """Run an executable, in sight of the profiler."""
    if current.observer is not None and type(executable) is not _Halves:
        current.observer(executable, inputs)
    return executable.run(inputs, donated)
