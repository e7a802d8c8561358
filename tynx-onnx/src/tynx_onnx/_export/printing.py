"""Turns a trace's steps into nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tynx._capture.program import Program, Value, used_values
from tynx._capture.trace import Trace
from tynx._engine.composites import Composite
from tynx._engine.dispatch import buffer_of
from tynx._engine.primitive import PRIMITIVES
from tynx._engine.state import using
from tynx._engine.tensor import wrap
from tynx_onnx._errors import ExportError
from tynx_onnx._export import arithmetic, functions, imported, layers, movement, recurrent  # noqa: F401  (register printers)
from tynx_onnx._export.writer import PRINTERS, Writer
from tynx_onnx._traced import Step, steps_of
from tynx_onnx._values import Narrow


def print_steps(write: Writer, steps: Sequence[Step], calls: Sequence[Composite] = ()) -> None:
    """Print every step. Those inside a composite that has an operator end up unused."""
    calls_by_result: dict[Value, list[Composite]] = {}
    for call in reversed(calls):
        for value in _values_in(call.results):
            calls_by_result.setdefault(value, []).append(call)
    for step in steps:
        for value in step.outputs:
            for call in calls_by_result.get(value, ()):
                if value not in write.names:
                    _print_call(write, call)
        if any(value not in write.names for value in step.outputs):
            _print_step(write, step)


def _values_in(items: Iterable[Any]) -> Iterator[Value]:
    for item in items:
        if isinstance(item, tuple | list):
            yield from _values_in(item)
        elif isinstance(value := item.values if isinstance(item, Narrow) else item, Value):
            yield value


def _print_call(write: Writer, call: Composite) -> None:
    operands = list(_values_in([call.args, *call.kwargs.values()]))
    # An operand has no step if the trace merged it away, as it does a reshape before a reshape.
    if absent := [value for value in operands if value.array is None and value not in write.names]:
        program = Program(list(write.names), absent)
        sources = (value for value in used_values(program.ops, absent) if value.op is None)
        if any(value.array is None and value not in write.names for value in sources):
            return
        print_steps(write, steps_of(program, set()))
    write.begin(operands)
    names: str | Sequence[str] | None = None
    if call.name == "node":
        names = imported.print_node(write, call.args[0], call.args[1], call.results)
    elif call.name in functions.PRINTERS:
        names = functions.print_function(write, call)
    if names is not None:
        listed = [names] if isinstance(names, str) else names
        for result, name in zip(call.results, listed, strict=False):
            for value in _values_in([result]):
                write.names.setdefault(value, name)


def _print_step(write: Writer, step: Step) -> None:
    write.begin(step.inputs)
    printer = PRINTERS.get(step.name)
    try:
        names = printer(write, step.outputs[0], *step.inputs, **step.settings) if printer else None
        names = [names] if isinstance(names, str) else names or _decomposed(write, step)
    except ExportError as error:
        where = f" (in {step.label})" if step.label else ""
        failure = ExportError(f"cannot export {step.name}{where}: {error}")
        names = [write.failed(failure)] * len(step.outputs)
    write.names.update(zip(step.outputs, names, strict=True))


def _decomposed(write: Writer, step: Step) -> list[str]:
    """Print a primitive for which this opset has no operator, as the ones that it is made of."""
    decomposition = PRIMITIVES[step.name].decomposition
    if decomposition is None:
        raise ExportError("ONNX has no operator for it")
    trace = Trace(strict=True, device=write.device, defers_autograd=True)
    inputs = [trace.builder.input(x.shape, x.dtype) for x in step.inputs]
    write.names.update(zip(inputs, map(write.name, step.inputs), strict=True))
    with using(trace=trace, grad_enabled=False, label=step.label), write.fixing_no_size(step):
        operands = [wrap(x, x.shape, x.dtype, write.device) for x in inputs]
        results = decomposition(*operands, **step.settings)
        outputs = list(map(buffer_of, results if len(step.outputs) > 1 else [results]))
    print_steps(write, steps_of(Program(inputs, outputs), set()))
    return list(map(write.name, outputs))
