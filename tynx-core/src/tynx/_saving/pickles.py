"""Reading a pickle as data. Nothing that it names is imported, and none of its code is run."""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from typing import IO, Any, NamedTuple

_LITERALS = frozenset(
    [
        "INT",
        "BININT",
        "BININT1",
        "BININT2",
        "LONG",
        "LONG1",
        "LONG4",
        "FLOAT",
        "BINFLOAT",
        "NONE",
        "UNICODE",
        "BINUNICODE",
        "BINUNICODE8",
        "SHORT_BINUNICODE",
        "BINSTRING",
        "SHORT_BINSTRING",
        "BINBYTES",
        "BINBYTES8",
        "SHORT_BINBYTES",
        "BYTEARRAY8",
    ]
)
_FRESH: dict[str, Callable[[], Any]] = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_SET": set,
    "EMPTY_TUPLE": tuple,
    "NEWFALSE": lambda: False,
    "NEWTRUE": lambda: True,
}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MAX_KEY_ITEMS = 64


class Name(NamedTuple):
    """A class or function that a pickle names."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


def plain_key(key: Any) -> Any:
    """A key whose hash is cheap. Nested tuples could take exponential time, or the whole stack."""
    items = key if isinstance(key, tuple) else (key,)
    if len(items) > _MAX_KEY_ITEMS or any(isinstance(item, tuple | frozenset) for item in items):
        raise ValueError("expected numbers, strings or short flat tuples as keys")
    return key


class Reader:
    """Builds numbers, strings and containers. A subclass says what all else stands for."""

    def named(self, name: Name) -> Any:
        """What a class or function stands for."""
        return name

    def called(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        """What a call stands for."""
        raise ValueError("expected plain data, got a call")

    def given_state(self, target: Any, state: Any) -> None:
        """Complete what a call gave."""

    def persistent(self, identity: Any) -> Any:
        """What a reference to something outside the pickle stands for."""
        raise ValueError("expected plain data, got a reference")

    def read(self, stream: IO[bytes]) -> Any:
        """The next pickle in a stream."""
        stack: list[Any] = []
        marked: list[list[Any]] = []
        memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            code = opcode.name
            if code in _LITERALS:
                stack.append(argument)
            elif code in _FRESH:
                stack.append(_FRESH[code]())
            elif code in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif code in ("GET", "BINGET", "LONG_BINGET"):
                stack.append(memo[argument or 0])
            elif code == "MARK":
                marked.append(stack)
                stack = []
            elif code in _COUNTS:
                _collect(code, [stack.pop() for _ in range(_COUNTS[code])][::-1], stack)
            elif pickletools.markobject in opcode.stack_before:
                items, stack = stack, marked.pop()
                _collect(code, items, stack)
            elif code not in ("PROTO", "FRAME", "STOP"):
                self._stand_in(code, argument, stack)
        return stack.pop()

    def _stand_in(self, code: str, argument: Any, stack: list[Any]) -> None:
        if code == "GLOBAL":
            stack.append(self.named(Name(*argument.split(" "))))
        elif code == "STACK_GLOBAL":
            name, module = stack.pop(), stack.pop()
            if not (isinstance(module, str) and isinstance(name, str)):
                raise ValueError("expected strings as the name of a class")
            stack.append(self.named(Name(module, name)))
        elif code in ("REDUCE", "NEWOBJ"):
            arguments = stack.pop()
            stack.append(self.called(stack.pop(), arguments))
        elif code == "BUILD":
            state = stack.pop()
            self.given_state(stack[-1], state)
        elif code == "BINPERSID":
            stack.append(self.persistent(stack.pop()))
        else:
            raise ValueError(f"expected plain data, got the opcode {code}")


def _collect(code: str, items: list[Any], stack: list[Any]) -> None:
    if code.startswith("TUPLE"):
        stack.append(tuple(items))
    elif code == "FROZENSET":
        stack.append(frozenset(map(plain_key, items)))
    elif code.startswith("APPEND") and isinstance(stack[-1], list):
        stack[-1].extend(items)
    elif code == "ADDITEMS" and isinstance(stack[-1], set):
        stack[-1].update(map(plain_key, items))
    elif code.startswith("SETITEM") and isinstance(stack[-1], dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            stack[-1][plain_key(key)] = value
    else:
        raise ValueError(f"expected plain data, got the opcode {code}")
