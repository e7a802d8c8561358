"""Collects the nodes and initializers of the graph being exported."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from tynx.extend.graph import Statement, Traced, Value
from tynx.extend.sizes import is_dynamic, source
from tynx_onnx._ir.dtypes import bits, dtype_code, dtype_name, numpy_dtype
from tynx_onnx._ir.errors import ExportError

Operand = Value | str
"""A value of the trace, or the name of one in the graph. "" leaves an optional input out."""

Printer = Callable[..., str | Sequence[str] | None]
"""`printer(writer, result, *operands, **settings)` adds nodes and names the results.

None asks for the primitive's decomposition instead.
"""

_Printer = TypeVar("_Printer", bound=Printer)

PRINTERS: dict[str, Printer] = {}

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}


def prints(*names: str) -> Callable[[_Printer], _Printer]:
    def register(printer: _Printer) -> _Printer:
        PRINTERS.update(dict.fromkeys(names, printer))
        return printer

    return register


class Writer:
    """`reserved` are the names that the graph's outputs will take."""

    def __init__(
        self, traced: Traced, input_names: Sequence[str], reserved: Iterable[str], opset: int
    ) -> None:
        self.opset, self.device = opset, traced.device
        self.nodes: list[NodeProto] = []
        self.payloads: list[tuple[TensorProto, Callable[[], NDArray[Any]]]] = []
        self.names: dict[Value, str] = dict(zip(traced.inputs, input_names, strict=True))
        self._traced, self._input_names = traced, input_names
        self._taken = {*input_names, *reserved}
        self._counters: dict[str, itertools.count[int]] = {}
        self._known: dict[Any, Any] = {}
        self._layer = ""
        self._failures: dict[str, ExportError] = {}
        self.widened: dict[str, str] = {}
        """The quantised tensor behind each float one that only carries it."""
        for value, weight in traced.weights.items():
            name = self.names[value] = self._fresh(weight.name)
            read = partial(_array_of, weight.tensor)
            self._store(name, value.shape, value.dtype, read)

    def _fresh(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            unique = f"{name}_{next(self._counters.setdefault(name, itertools.count(1)))}"
        self._taken.add(unique)
        return unique

    def _store(
        self, name: str, shape: Sequence[int], dtype: str, read: Callable[[], NDArray[Any]]
    ) -> None:
        self.payloads.append(
            (TensorProto(name=name, dims=shape, data_type=dtype_code(dtype)), read)
        )

    @property
    def weight_bytes(self) -> int:
        return sum(math.prod(t.dims) * bits(dtype_name(t.data_type)) // 8 for t, _ in self.payloads)

    @contextlib.contextmanager
    def fixing_no_size(self, statement: Statement) -> Iterator[None]:
        """Refuse if the block, which traces more code, needs a dynamic size to have one value."""
        before = set(self._traced.guards)
        yield
        for guard in self._traced.guards.keys() - before:
            if " == " in guard and not guard.startswith("not"):
                raise ExportError(
                    f"ONNX has no {statement.name} with these settings and dynamic sizes"
                )

    def begin(self, operands: Iterable[Value]) -> None:
        """Name the nodes that follow after the layer whose weights are among these."""
        weights = (self._traced.weights[v] for v in operands if v in self._traced.weights)
        self._layer = next((weight.name.rpartition(".")[0] for weight in weights), "")

    def require(self, opset: int, what: str) -> None:
        if self.opset < opset:
            raise ExportError(f"{what} needs opset_version {opset} or later, got {self.opset}")

    def name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if operand.array is not None and operand not in self.names:
            self.names[operand] = self.constant(operand.array, operand.dtype)
        return self.names[operand]

    def many(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a node, unless an equal one is there. Attributes that are None are left out."""
        names = [self.name(operand) for operand in inputs]
        while names and not names[-1]:
            names.pop()
        key = (op_type, count, *names, repr(attributes))
        if key not in self._known or op_type.startswith("Random"):
            name = self._fresh(f"{self._layer}/{op_type}" if self._layer else op_type)
            outputs = [name, *(self._fresh(f"{name}:{index}") for index in range(1, count))]
            given = {key: value for key, value in attributes.items() if value is not None}
            self.nodes.append(helper.make_node(op_type, names, outputs, name, **given))
            self._known[key] = outputs
        return list(self._known[key])

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self.many(1, op_type, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: str = "int64") -> str:
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(numpy_dtype(dtype))
        key = (dtype, array.shape, array.tobytes())
        if key not in self._known:
            # An exporter's kind of name, which an importer does not take for a parameter's.
            self._known[key] = name = self._fresh(f"const_{len(self.payloads)}")
            self._store(name, array.shape, dtype, lambda: array)
        return str(self._known[key])

    def cast(self, x: Operand, dtype: str) -> str:
        return self("Cast", x, to=dtype_code(dtype))

    def widen(self, quantised: str, dtype: str) -> str:
        wide = self.cast(quantised, dtype)
        self.widened[wide] = quantised
        return wide

    def failed(self, error: ExportError) -> str:
        """A name that raises the error if a result turns out to need it."""
        name = self._fresh("failed")
        self._failures[name] = error
        return name

    def sizes(self, sizes: Sequence[int]) -> str:
        """A 1-d tensor of integers, any of which may be dynamic."""
        parts: list[str] = []
        for dynamic, group in itertools.groupby(sizes, is_dynamic):
            if dynamic:
                parts += [self._expression(ast.parse(source(n), mode="eval").body) for n in group]
            else:
                parts.append(self.constant(list(group)))
        if len(parts) > 1:
            return self("Concat", *parts, axis=0)
        return parts[0] if parts else self.constant(np.zeros(0))

    def number(self, number: Any, dtype: str = "int64") -> str:
        """A 0-d tensor of a number or a dynamic size."""
        if not is_dynamic(number):
            return self.constant(number, dtype)
        scalar = self("Squeeze", self.sizes([number]), self.sizes([0]))
        return scalar if dtype == "int64" else self.cast(scalar, dtype)

    def _expression(self, node: ast.expr) -> str:
        match node:
            case ast.Name(id=symbol):
                at = self._traced.symbols[symbol]
                data = self._input_names[at.input]
                if self.opset >= 15:
                    return self("Shape", data, start=at.axis, end=at.axis + 1)
                return self("Gather", self("Shape", data), self.constant([at.axis]))
            case ast.Call(func=ast.Name(id=function), args=arguments):
                return self(function.capitalize(), *map(self._expression, arguments))
            case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
                a, b = self._expression(left), self._expression(right)
                # Div rounds toward zero, so what may be negative is made exact first.
                exact = self("Sub", a, self("Mod", a, b)) if "-" in ast.unparse(node) else a
                return self("Div", exact, b)
            case ast.BinOp(left=left, op=op, right=right):
                operands = self._expression(left), self._expression(right)
                return self(_SIZE_OPERATORS[type(op)], *operands)
        return self.constant([ast.literal_eval(node)])

    def finish(self, outputs: Sequence[Value], names: Sequence[str]) -> None:
        """Give the results their names, and drop what they don't need."""
        self._layer = ""
        computed = {name for node in self.nodes for name in node.output}
        renamed: dict[str, str] = {}
        for value, name in zip(outputs, names, strict=True):
            old = self.name(value)
            if old in computed and old not in renamed:
                renamed[old] = name
            else:
                self.nodes.append(
                    helper.make_node("Identity", [old], [name], self._fresh("Identity"))
                )
        needed, kept = set(names), []
        for node in reversed(self.nodes):
            node.output[:] = [renamed.get(name, name) for name in node.output]
            node.input[:] = [renamed.get(name, name) for name in node.input]
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        for name in (name for name in self._failures if name in needed):
            raise self._failures[name]
        self.nodes = kept[::-1]
        self.payloads = [payload for payload in self.payloads if payload[0].name in needed]


def _array_of(tensor: Any) -> NDArray[Any]:
    array: NDArray[Any] = tensor.numpy().astype(numpy_dtype(tensor.dtype), copy=False)
    return array
