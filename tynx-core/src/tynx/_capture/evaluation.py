"""Running a program through `apply`: eagerly, under autograd, or into another trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tynx._capture.builder import constant_tensor
from tynx._capture.program import Program, Value, used_values
from tynx._devices import Device
from tynx._dim import Sizes, substitute
from tynx._engine.dispatch import apply_many
from tynx._engine.state import current, using
from tynx._engine.tensor import Tensor, wrap
from tynx._interpreter import name_the_source
from tynx.backend import Buffer, Settings


def specialised(settings: Settings, sizes: Mapping[str, int]) -> Settings:
    """Settings with each dynamic size replaced by its value."""
    if not sizes or not settings:
        return settings
    return {name: substitute(setting, sizes) for name, setting in settings.items()}


def evaluate(
    program: Program, inputs: Sequence[Tensor], sizes: Mapping[str, int], device: Device
) -> list[Tensor]:
    """A program's outputs. They may be the inputs themselves, and need not be distinct."""
    live = dict(zip(program.inputs, inputs, strict=True))
    uses, sizes = used_values(program.ops, program.outputs), Sizes(sizes)

    def take(value: Value) -> Tensor:
        tensor = live[value] if value in live else constant_tensor(value, device)
        uses[value] -= 1
        if not uses[value]:
            live.pop(value, None)
        return tensor

    outer_label = current.label
    with using(label=outer_label):
        for op in program.ops:
            current.label = op.label or outer_label
            operands = [take(value) for value in op.inputs]
            try:
                results = apply_many(
                    op.primitive, operands, specialised(op.settings, sizes), device
                )
            except Exception as error:
                name_the_source(error, op.label)
                raise
            live.update(zip(op.outputs, results, strict=True))
    return [take(value) for value in program.outputs]


def compute(
    outputs: Sequence[Value],
    given: Mapping[Value, Buffer],
    sizes: Mapping[str, int],
    device: Device,
) -> list[Buffer]:
    """The buffers of some values, computed at once from the buffers of others."""
    with using(trace=None, autocast=None):
        inputs = [
            wrap(buffer, substitute(value.shape, sizes), value.dtype, device)
            for value, buffer in given.items()
        ]
        results = evaluate(Program(list(given), outputs), inputs, sizes, device)
    return [result._cell.buffer for result in results]
