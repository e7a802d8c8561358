"""Numbers that record what is done with them, so that planning can be replayed at other sizes.

Arithmetic goes on a tape. So does each comparison, with its outcome, which a replay must repeat.
Any other use, as in `range` or in WGSL, requires the number itself to be the same.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

_Operation = Callable[[Any, Any], Any]


class Tape:
    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers: list[Any] = list(numbers)
        self._constants: dict[tuple[type, float], int] = {}
        self._results: dict[tuple[_Operation, int, int], int] = {}
        """Where each operation's result goes, in the order in which they were done."""
        self.inputs: list[Any] = [Taped(self, at) for at in range(len(numbers))]

    def _place(self, number: Taped | float) -> int:
        if isinstance(number, Taped):
            assert number.tape is self
            return number.place
        place = self._constants.setdefault((type(number), number), len(self._numbers))
        if place == len(self._numbers):
            self._numbers.append(number)
        return place

    def record(self, operation: _Operation, a: Taped | float, b: Taped | float) -> Any:
        _, left, right = key = operation, self._place(a), self._place(b)
        if key not in self._results:
            self._numbers.append(operation(self._numbers[left], self._numbers[right]))
            self._results[key] = len(self._numbers) - 1
        result = self._numbers[self._results[key]]
        return result if isinstance(result, bool) else Taped(self, self._results[key])

    def peek(self, number: Taped) -> Any:
        return self._numbers[number.place]

    def replay(self, inputs: Sequence[int]) -> list[Any] | None:
        """Every number for these inputs, unless a comparison comes out differently."""
        numbers = [*inputs, *self._numbers[len(inputs) :]]
        for (operation, left, right), place in self._results.items():
            result = operation(numbers[left], numbers[right])
            if type(result) is bool and result is not numbers[place]:
                return None
            numbers[place] = result
        return numbers


def _forward(operation: _Operation) -> _Operation:
    def method(self: Taped, other: Any) -> Any:
        is_number = isinstance(other, Taped | int | float)
        return self.tape.record(operation, self, other) if is_number else NotImplemented

    return method


def _both_ways(operation: _Operation) -> tuple[_Operation, _Operation]:
    def reflected(self: Taped, other: Any) -> Any:
        is_number = isinstance(other, int | float)
        return self.tape.record(operation, other, self) if is_number else NotImplemented

    return _forward(operation), reflected


class Taped:
    """It is no subclass of int, because C code would read that without a record."""

    __slots__ = ("place", "tape")

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place = tape, place

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.tape.peek(self))

    def __repr__(self) -> str:
        """For names and messages, which may go stale."""
        return repr(self.tape.peek(self))

    def _pinned(self) -> Any:
        number = self.tape.peek(self)
        self.tape.record(operator.eq, self, number)
        return number

    __index__ = _pinned

    def __float__(self) -> float:
        return float(self._pinned())

    def __format__(self, form: str) -> str:
        return format(self._pinned(), form)

    def __str__(self) -> str:
        return str(self._pinned())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pinned(), name)


def replayed(item: Any, numbers: Sequence[Any]) -> Any:
    """Nested lists and plain tuples, with each taped number as `Tape.replay` gave it."""
    if type(item) in (list, tuple):
        return type(item)([replayed(each, numbers) for each in item])
    return numbers[item.place] if type(item) is Taped else item
