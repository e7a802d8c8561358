"""Lays out a flat `forward`: which values get a line and a name, and which stay inside another.

A target writes each statement once, with a token in place of each operand. What is done here with
those tokens is the same in every language.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tynx.extend.graph import Statement, Value
from tynx.extend.sizes import is_dynamic, same, source
from tynx_onnx._convert.helpers import CELLS
from tynx_onnx._convert.idioms import MOVES
from tynx_onnx._convert.layers import Layers
from tynx_onnx._convert.names import Names
from tynx_onnx._convert.network import Network
from tynx_onnx._convert.sizes import ATOM, Code, in_terms_of, is_plain, spelled

BORROW = 99
"""The level of an operand that is only looked at, and so must have a name."""

_TOKEN = re.compile(r"<<(\d+):(\d+)>>")
_MAX_STEPS_IN_LINE = 4
_LONG_LIFE = 32
_HEAVY = frozenset(
    {"linear", "conv", "conv_input_grad", "layer_norm", "batch_norm", "attention", "matmul"}
    | {"max_pool", "avg_pool", "take", "concat", "where", *CELLS}
)
_SIZE_NAMES = {3: ("batch", "size", "size"), 4: ("batch", "size", "height", "width")}


@dataclass
class _Line:
    code: Code
    statements: int = 1
    heavy: int = 0
    name: str = ""
    """Set from the start only for what must keep its name: inputs and sizes."""
    role: str = ""
    """What to call it, however short its life."""
    noun: str = ""
    """What to call it if it lives long."""

    @property
    def likely_name(self) -> str:
        return self.name or (f"{self.role}2" if self.role else "x")


class Body:
    """Subclasses write the statements of one language."""

    width: int
    """The columns that an expression and its name may take together."""
    rust = False

    def __init__(self, network: Network, layers: Layers, names: Names) -> None:
        self.network, self.layers, self.names = network, layers, names
        self.makers = {
            value: statement for statement in network.statements for value in statement.outputs
        }
        self.parameters = {v: names.claim(name, "input") for v, name in network.inputs.items()}
        self.symbols = {
            symbol: names.claim(_symbol_name(at.name, at.axis), "size")
            for symbol, at in network.symbols.items()
        }
        self._ids = {value: index for index, value in enumerate([*network.inputs, *self.makers])}
        self._lines = {self._ids[v]: _Line(Code(n), name=n) for v, n in self.parameters.items()}
        self._seen_sizes: dict[str, tuple[int, Value, int]] = {}
        self._size_lines: dict[str, int] = {}
        self._order: dict[int, list[int]] = {index: [index] for index in self._ids.values()}
        self._uses = network.uses()
        self._read: set[int] = set()
        for value in network.inputs:
            self._see(value)

    def write(self, statement: Statement) -> Code:
        raise NotImplementedError

    def write_stored(self, value: Value) -> Code:
        raise NotImplementedError

    def write_size_of(self, value: str, axis: int) -> Code:
        raise NotImplementedError

    def operand(self, value: Value, level: int = 0) -> str:
        """A value where an expression of this level is expected."""
        if value in self.network.stored:
            return self.write_stored(value).at(level)
        return f"<<{self._ids[value]}:{level}>>"

    def receiver(self, value: Value) -> str:
        return self.operand(value, ATOM)

    def number(self, value: Value) -> object:
        """The number or the size that a 0-d constant holds, or None."""
        statement = self.makers.get(value)
        return (
            statement.settings["value"]
            if statement and statement.name == "full" and not value.shape
            else None
        )

    def is_all(self, value: Value, element: float) -> bool:
        """Whether a value is a constant that holds this element alone."""
        statement, entry = self.makers.get(value), self.network.stored.get(value)
        if statement and statement.name == "full":
            return same(statement.settings["value"], float(element))
        return entry is not None and not entry.trains and bool((entry.array == element).all())

    def size_source(self, size: int) -> tuple[str, dict[str, str]]:
        """A size as source and the names in it. What a tensor's shape tells is not worked out."""
        known = [seen[0] for seen in self._seen_sizes.values()]
        found = None if is_plain(size) else in_terms_of(size, known)
        if found is None:
            return source(size), self.symbols
        factors, scale, rest = found
        names = {f"n{index}": self._name_of(factor) for index, factor in enumerate(factors)}
        return " * ".join([str(scale), *names]) + f" + {rest}" * bool(rest), names

    def size(self, size: int) -> Code:
        text, names = self.size_source(size)
        return spelled(text, {key: Code(name) for key, name in names.items()}, rust=False)

    def _name_of(self, size: int) -> str:
        key = source(size)
        if key in self.symbols:
            return self.symbols[key]
        if key not in self._size_lines:
            _, value, axis = self._seen_sizes[key]
            wanted = _SIZE_NAMES.get(len(value.shape), ["size"] * len(value.shape))[axis]
            code = self.write_size_of(self.operand(value, BORROW), axis)
            self._size_lines[key] = index = len(self._ids) + len(self._size_lines)
            self._lines[index] = _Line(code, name=self.names.claim(wanted, "size"))
            self._order[self._ids[value]].append(index)
        return f"<<{self._size_lines[key]}:{BORROW}>>"

    def _see(self, value: Value) -> None:
        for axis, size in enumerate(value.shape):
            if is_dynamic(size):
                self._seen_sizes.setdefault(source(size), (size, value, axis))

    def lay_out(self, result: str) -> tuple[list[tuple[str, str]], str]:
        """The assignments, and the final expression, whose text is `result`."""
        for statement in self.network.statements:
            line = _Line(
                self.write(statement), heavy=statement.name in _HEAVY, role=_role(statement)
            )
            layer = self.layers.applied.get(statement.outputs[0])
            line.noun = f"{layer.name}_out" if layer and len(layer.name) < 16 else "hidden"
            self._lines[self._ids[statement.outputs[0]]] = line
            self._see(statement.outputs[0])
            if statement.name == "attention":
                for value, role in zip(
                    statement.inputs, ("query", "key", "value", "mask"), strict=False
                ):
                    self._cast_as(value, role)
        last = len(self._ids) + len(self._size_lines)
        self._lines[last] = _Line(Code(result), statements=0)
        order = [*(index for group in self._order.values() for index in group), last]
        order = self._needed(order[len(self.parameters) :])
        last_use = {read: at for at, index in enumerate(order) for read in self._reads(index)}
        for at, index in enumerate(order[:-1]):
            line = self._lines[index]
            line.role = line.role or (line.noun if last_use[index] - at > _LONG_LIFE else "")
        order = self._inlined(order)
        self._read = {read for index in order for read in self._reads(index)}
        self._name(order)
        texts = self._spelled_out(order)
        named = [(self._lines[index].name, text) for index, text in zip(order, texts, strict=True)]
        return named[:-1], texts[-1]

    def _cast_as(self, value: Value, role: str) -> None:
        """Name a value after its role, and those that it is a view of."""
        while statement := self.makers.get(value):
            self._lines[self._ids[value]].role = role
            if statement.name not in MOVES or self._uses[statement.inputs[0]] > 1:
                break
            value = statement.inputs[0]

    def _reads(self, index: int) -> list[int]:
        return [int(match[1]) for match in _TOKEN.finditer(self._lines[index].code.text)]

    def _needed(self, order: Sequence[int]) -> list[int]:
        needed = {order[-1]}
        for index in reversed(order):
            if index in needed:
                needed.update(self._reads(index))
        return [index for index in order if index in needed]

    def _inlined(self, order: Sequence[int]) -> list[int]:
        uses = Counter(read for index in order for read in self._reads(index))
        gone: set[int] = set()
        for index in order:
            line = self._lines[index]
            for match in list(_TOKEN.finditer(line.code.text)):
                read, level = int(match[1]), int(match[2])
                inner = self._lines[read]
                if uses[read] > 1 or inner.name or level == BORROW:
                    continue
                text = line.code.text.replace(match[0], inner.code.at(level))
                is_all = line.code.text == match[0]
                if is_all or (
                    line.heavy + inner.heavy <= 1
                    and line.statements + inner.statements <= _MAX_STEPS_IN_LINE
                    and self._length(text) + len(line.likely_name) <= self.width
                ):
                    line.code = inner.code if is_all else Code(text, line.code.level)
                    line.statements, line.heavy = (
                        line.statements + inner.statements,
                        line.heavy + inner.heavy,
                    )
                    gone.add(read)
        return [index for index in order if index not in gone]

    def _length(self, text: str) -> int:
        return len(_TOKEN.sub(lambda match: self._lines[int(match[1])].likely_name, text))

    def _name(self, order: Sequence[int]) -> None:
        """Short-lived values share a few names, as they would in code by hand."""
        last_use = {read: at for at, index in enumerate(order) for read in self._reads(index)}
        inputs = {self._lines[index].name: index for index in range(len(self.parameters))}
        held_until = {name: last_use.get(index, -1) for name, index in inputs.items()}
        for at, index in enumerate(order[:-1]):
            line = self._lines[index]
            if line.name:
                continue
            line.name = next(
                name
                for name in _candidates(line.role)
                if held_until.get(name, -1) <= at and (name in inputs or name not in self.names)
            )
            held_until[line.name] = last_use[index]

    def _spelled_out(self, order: Sequence[int]) -> list[str]:
        remaining = Counter(read for index in order for read in self._reads(index))

        def name(match: re.Match[str]) -> str:
            read = int(match[1])
            remaining[read] -= 1
            must_survive = self.rust and remaining[read] and int(match[2]) != BORROW
            return self._lines[read].name + ".clone()" * bool(must_survive)

        return [_TOKEN.sub(name, self._lines[index].code.text) for index in order]

    def is_read(self, value: Value) -> bool:
        """Whether the code that was laid out reads an input."""
        return self._ids[value] in self._read

    def used_symbols(self, code: str) -> dict[Value, dict[int, str]]:
        """For each input, the axes whose sizes this code reads, with their names."""
        words, inputs = identifiers(code), list(self.network.inputs)
        found: dict[Value, dict[int, str]] = {}
        for symbol, at in self.network.symbols.items():
            if self.symbols[symbol] in words:
                found.setdefault(inputs[at.input], {})[at.axis] = self.symbols[symbol]
        return found

    def documentation(self) -> tuple[list[str], list[str]]:
        """The name, dtype and shape of each input, and of each output."""
        names, network = Names(()), self.network
        results = zip(network.outputs, network.output_names, strict=True)
        return (
            [f"{name}: {self._signature(value)}" for value, name in self.parameters.items()],
            [f"{names.claim(name, 'output')}: {self._signature(value)}" for value, name in results],
        )

    def _signature(self, value: Value) -> str:
        names = {symbol: Code(name) for symbol, name in self.symbols.items()}
        sizes = [spelled(source(n), names, False).text if is_plain(n) else "?" for n in value.shape]
        return f"{value.dtype} [{', '.join(sizes)}]"


def call(function: str, *arguments: str, **options: str | None) -> Code:
    """A call, without the options that are None."""
    named = [f"{name}={value}" for name, value in options.items() if value is not None]
    return Code(f"{function}({', '.join([*arguments, *named])})")


def float_text(number: float, dtype: str) -> str:
    """The shortest literal that reads back as this finite element."""
    if dtype != "float64":
        with np.errstate(over="ignore"):
            short = float(str(np.float32(number)))
        # The shortest text for the largest float32 lies beyond it, which PyTorch refuses.
        number = short if abs(short) <= float(np.finfo(np.float32).max) else number
    return repr(float(number)).replace("e+", "e")


def identifiers(code: str) -> set[str]:
    """The variables and functions that code mentions: no attributes, and no keyword arguments."""
    return set(re.findall(r"(?<![\w])(?<![\w)\]]\.)[A-Za-z_]\w*\b(?!=[^=])", code))


def _role(statement: Statement) -> str:
    if statement.name in ("arange", "lstm"):
        return "positions" if statement.name == "arange" else "states"
    return {"bool": "mask", "int64": "indices"}.get(statement.outputs[0].dtype, "")


def _candidates(role: str) -> Iterator[str]:
    yield from [role] if role else "xyzuvw"
    yield from (f"{role or 'x'}{count}" for count in itertools.count(2))


def _symbol_name(name: str, axis: int) -> str:
    is_made_up = re.fullmatch(r".*\[\d+\]|unk__\d+|s\d+|None|-1", name)
    return ("size" if axis else "batch") if is_made_up else name
