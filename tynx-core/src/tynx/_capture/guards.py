"""The conditions, besides its signature, under which a graph does what its function would."""

from __future__ import annotations

import gc
import reprlib
import weakref
from collections.abc import Callable, Iterable
from operator import is_
from types import CellType, CodeType
from typing import Any

from tynx._capture.unrolling import Source, is_due
from tynx._engine.tensor import Cell, Tensor

_OWN_ATTRIBUTES = ("_cell", "_node", "_leaf", "_revision", "hooks", "training", "value")


class Guards:
    """Attributes that must be the same objects, and readings that must be equal."""

    __slots__ = (
        "_calls",
        "_expected",
        "_names",
        "_owners",
        "_plain",
        "_settled",
        "_unrolled",
        "values",
    )

    def __init__(self) -> None:
        self._owners: list[object] = []
        self._names: list[str] = []
        self._expected: list[object] = []
        self._plain: list[tuple[Tensor, Cell]] = []
        self._settled: set[tuple[int, str]] = set()
        self.values: list[tuple[Callable[[], Any], Any]] = []
        self._calls = 0
        self._unrolled: Callable[[], bool] | None = None

    def add(self, owner: object, name: str) -> None:
        """Guard an attribute, unless it is guarded or the function itself has set it."""
        if (id(owner), name) not in self._settled:
            self.exempt(owner, name)
            self._owners.append(owner)
            self._names.append(name)
            self._expected.append(getattr(owner, name))

    def add_tensor(self, tensor: Tensor) -> None:
        """Guard a tensor's storage and its place on the tape."""
        if tensor._node is None and tensor._leaf is None:
            # Most are such, as an optimizer's state is, and their own loop checks them sooner.
            self._plain.append((tensor, tensor._cell))
            return
        for name in ("_cell", "_node") if tensor._leaf else ("_cell", "_node", "_leaf"):
            self.add(tensor, name)

    def exempt(self, owner: object, name: str) -> None:
        """The caller must keep `owner` alive, so that its id is not reused."""
        self._settled.add((id(owner), name))

    def include(self, other: Guards) -> None:
        """Take on guards that hold now."""
        for owner, name in zip(other._owners, other._names, strict=True):
            self.add(owner, name)
        self._plain += other._plain
        self.values += other.values

    def broken(self) -> str | None:
        """A guard that no longer holds, in words."""
        for owner, name, expected in zip(self._owners, self._names, self._expected, strict=True):
            if getattr(owner, name) is not expected:
                if isinstance(owner, _Variable):
                    return f"the variable {owner.name!r} names a new object; update it in place"
                if name == "_revision":
                    return f"a member or hook of a {type(owner).__name__} is replaced"
                return f"the {name.strip('_')} of a {type(owner).__name__} changes"
        for read, expected in self.values:
            if (now := read()) != expected:
                return f"a setting changes, as from {reprlib.repr(expected)} to {reprlib.repr(now)}"
        return None if self.hold() else "a tensor that it reads is moved, frozen or unfrozen"

    def forget_temporaries(self, assignments: list[tuple[object, str, object]]) -> None:
        """Drop the guards on modules that the function made for itself, and its writes to them.

        Building one changes it, so its guard is broken already; and the next call builds another.
        """
        guarded = list(zip(self._owners, self._names, self._expected, strict=True))
        suspects = {
            id(owner): weakref.ref(owner)
            for owner, name, expected in guarded
            if name == "_revision" and getattr(owner, name) is not expected
        }
        if not suspects:
            return

        def loosened(entries: Iterable[tuple[object, str, object]]) -> list[Any]:
            return [(suspects.get(id(x)) or _strong(x), name, value) for x, name, value in entries]

        loose = loosened(guarded), loosened(assignments)
        for each in (guarded, assignments, self._owners):
            each.clear()
        if any(ref() is not None for ref in suspects.values()):
            gc.collect()
        guarded, assignments[:] = (
            [(x, name, value) for ref, name, value in entries if (x := ref()) is not None]
            for entries in loose
        )
        self._owners = [owner for owner, _, _ in guarded]
        self._names = [name for _, name, _ in guarded]
        self._expected = [expected for _, _, expected in guarded]

    def hold(self) -> bool:
        """Its trace must have ended."""
        if self._unrolled is not None:
            return self._unrolled()
        self._calls += 1
        if is_due(self._calls, len(self._plain) + len(self._owners)):
            self._unrolled = self._unroll()
        for tensor, cell in self._plain:
            if tensor._cell is not cell or tensor._node is not None or tensor._leaf is not None:
                return False
        if not all(map(is_, map(getattr, self._owners, self._names), self._expected)):
            return False
        return not self.values or all(read() == expected for read, expected in self.values)

    def _unroll(self) -> Callable[[], bool]:
        source = Source()
        name = source.name
        terms = [
            f"{name(x)}._cell is {name(cell)} and {name(x)}._node is None is {name(x)}._leaf"
            for x, cell in self._plain
        ]
        for owner, key, expected in zip(self._owners, self._names, self._expected, strict=True):
            if key in _OWN_ATTRIBUTES:
                terms.append(f"{name(owner)}.{key} is {name(expected)}")
            else:
                terms.append(f"getattr({name(owner)}, {name(key)}) is {name(expected)}")
        terms += [f"{name(read)}() == {name(expected)}" for read, expected in self.values]
        return source.condition("", terms)


def _strong(owner: object) -> Callable[[], object]:
    return lambda: owner


class _Variable:
    """A global or a closure's cell as an attribute, which is None while it is unbound."""

    __slots__ = ("_home", "name")

    def __init__(self, home: dict[str, Any] | CellType, name: str) -> None:
        self._home, self.name = home, name

    @property
    def value(self) -> object:
        if isinstance(self._home, dict):
            return self._home.get(self.name)
        try:
            return self._home.cell_contents
        except ValueError:
            return None


def _global_names(code: CodeType) -> set[str]:
    nested = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def guard_variables(guards: Guards, function: Any) -> None:
    """Guard the variables through which a function names a tensor, a module or an optimizer.

    `w = w - step` between calls then traces again, where a replay would go on reading the old `w`.
    """
    code = getattr(function, "__code__", None)
    if code is None:
        return
    variables = list(map(_Variable, function.__closure__ or (), code.co_freevars))
    variables += [_Variable(function.__globals__, name) for name in _global_names(code)]
    for variable in variables:
        kind = type(variable.value)
        if issubclass(kind, Tensor) or hasattr(kind, "zero_grad"):
            guards.add(variable, "value")
