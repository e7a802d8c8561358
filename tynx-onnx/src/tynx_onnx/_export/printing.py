"""Turns a trace's statements into nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tynx.extend.graph import (
    Composite,
    Statement,
    Value,
    decompose,
    statements_between,
)
from tynx.extend.primitives import PRIMITIVES
from tynx_onnx._export import (
    arithmetic,  # noqa: F401  (register printers)
    composites,
    imported,
    layers,  # noqa: F401  (register printers)
    movement,  # noqa: F401  (register printers)
    recurrent,  # noqa: F401  (register printers)
)
from tynx_onnx._export.writer import PRINTERS, Writer
from tynx_onnx._ir.errors import ExportError
from tynx_onnx._ir.values import Narrow


def print_statements(
    write: Writer, statements: Sequence[Statement], calls: Sequence[Composite] = ()
) -> None:
    """Print every statement. Those inside a composite that has an operator end up unused."""
    calls_by_result: dict[Value, list[Composite]] = {}
    for call in reversed(calls):
        for value in _values_in(call.results):
            calls_by_result.setdefault(value, []).append(call)
    for statement in statements:
        for value in statement.outputs:
            for call in calls_by_result.get(value, ()):
                if value not in write.names:
                    _print_call(write, call)
        if any(value not in write.names for value in statement.outputs):
            _print_statement(write, statement)


def _values_in(items: Iterable[Any]) -> Iterator[Value]:
    for item in items:
        if isinstance(item, tuple | list):
            yield from _values_in(item)
        elif isinstance(value := item.values if isinstance(item, Narrow) else item, Value):
            yield value


def _print_call(write: Writer, call: Composite) -> None:
    operands = list(_values_in([call.args, *call.kwargs.values()]))
    # An operand has no statement if the trace merged it away, like a reshape before a reshape.
    if absent := [value for value in operands if value.array is None and value not in write.names]:
        between = statements_between(list(write.names), absent)
        if between is None:
            return
        print_statements(write, between)
    write.begin(operands)
    names: str | Sequence[str] | None = None
    if call.name == "node":
        names = imported.print_node(write, call.args[0], call.args[1], call.results)
    elif call.name in composites.PRINTERS:
        names = composites.print_function(write, call)
    if names is not None:
        listed = [names] if isinstance(names, str) else names
        for result, name in zip(call.results, listed, strict=False):
            for value in _values_in([result]):
                write.names.setdefault(value, name)


def _print_statement(write: Writer, statement: Statement) -> None:
    write.begin(statement.inputs)
    printer = PRINTERS.get(statement.name)
    try:
        names = (
            printer(write, statement.outputs[0], *statement.inputs, **statement.settings)
            if printer
            else None
        )
        names = [names] if isinstance(names, str) else names or _decomposed(write, statement)
    except ExportError as error:
        where = f" (in {statement.label})" if statement.label else ""
        failure = ExportError(f"cannot export {statement.name}{where}: {error}")
        names = [write.failed(failure)] * len(statement.outputs)
    write.names.update(zip(statement.outputs, names, strict=True))


def _decomposed(write: Writer, statement: Statement) -> list[str]:
    """Print a primitive for which this opset has no operator, as the ones that it is made of."""
    if PRIMITIVES[statement.name].decomposition is None:
        raise ExportError("ONNX has no operator for it")
    given = list(map(write.name, statement.inputs))
    with write.fixing_no_size(statement):
        parts = decompose(statement, write.device, as_traced=True)
    write.names.update(zip(parts.inputs, given, strict=True))
    print_statements(write, parts.statements)
    return list(map(write.name, parts.outputs))
