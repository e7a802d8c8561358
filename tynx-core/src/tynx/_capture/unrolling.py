"""Straight-line Python in place of a loop over a step's slots, once the step has run often.

The interpreter specialises each line to its one object. That makes it several times quicker than
`getattr` and `setattr` in a loop, which would be a third of a small step's time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

_CALLS = 256
"""Writing a function costs as much as it saves in about this many calls."""
_MAX_SLOTS = 4096
"""A step with more spends its time elsewhere."""


def is_due(calls: int, slots: int) -> bool:
    return calls == _CALLS and slots <= _MAX_SLOTS


class Source:
    """A function that is being written. Nothing from outside the package goes in as text."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._objects: dict[str, Any] = {}

    def name(self, value: object) -> str:
        """What the function calls this object."""
        name = self._names.setdefault(id(value), f"_{len(self._names)}")
        self._objects[name] = value
        return name

    def function(self, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def function({parameters}):", *lines])
        exec(compile(text, "<unrolled>", "exec"), self._objects)
        # Left among its own globals, it would keep them alive in a cycle.
        function: Callable[..., Any] = self._objects.pop("function")
        return function

    def condition(self, parameters: str, terms: Iterable[str]) -> Callable[..., bool]:
        return self.function(parameters, [f"return {' and '.join(['True', *terms])}"])
