"""Dynamic sizes: integers that carry the expression they came from.

A `Dim` passes `isinstance(size, int)` but does not subclass int. C code reads a subclass's value
without asking, so `range(size)` would bake it into a graph unseen. Here every such use goes through
`__index__`, which records a guard, and the graph is reused only where its guards hold.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, TypeAlias, cast

import numpy as np

# A term's factors are Python source: a symbol, or an opaque piece such as "((s0 + 1) // 2)".
_Term: TypeAlias = tuple[str, ...]
_Polynomial: TypeAlias = dict[_Term, int]

_LONGEST_SOURCE = 10_000
"""A longer expression is pinned. Each layer may nest the last one's size several times over."""

_INTEGERS, _FLOATS = (int, np.integer), (float, np.floating)


class SizeScope:
    """The symbols of one trace, and the conditions that the trace has assumed of them."""

    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self.guards: dict[str, None] = {}
        self.quotients: dict[_Term, tuple[_Polynomial, int]] = {}
        """The numerator and the divisor of each term that divides by a positive constant."""
        self.longest_choice = _LONGEST_SOURCE // 2
        """A `min` or a `max` with a longer source is settled by a guard."""
        self.pins_text = False
        """Whether printing a size pins it, for code that may do more with text than show it."""
        self._condition = 0, "True"

    def symbol(self, hint: int) -> int:
        """A new size, never negative, whose value in this trace is `hint`."""
        name = f"s{len(self.hints)}"
        self.hints[name] = hint
        return _make({(name,): 1}, hint, self)

    def pin(self) -> None:
        """Admit no other sizes than this trace's."""
        self.guards.update({f"{name} == {size}": None for name, size in self.hints.items()})

    def admits(self, sizes: Mapping[str, int]) -> bool:
        """Whether the trace would have gone the same way at these sizes."""
        count, condition = self._condition
        if count != len(self.guards):
            guards = list(self.guards)
            count, condition = self._condition = len(guards), " and ".join(guards)
        return bool(evaluate(condition, sizes))


def _comparison(symbol: str, test: Callable[[Any, Any], bool]) -> Callable[[Dim, Any], Any]:
    def compare(self: Dim, other: Any) -> Any:
        if type(other) is Dim and other.scope is self.scope and other.source == self.source:
            return test(0, 0)
        if isinstance(other, _FLOATS):
            if not np.isfinite(other):
                return test(self.hint, other)
            return self._assume(f"{self.source} {symbol} {float(other)!r}", test(self.hint, other))
        if not _is_integer(other):
            return NotImplemented
        difference = self - other
        if type(difference) is not Dim:
            return test(difference, 0)
        low, high = _bounds(difference)
        if (low > 0 or high < 0 or symbol not in ("==", "!=")) and test(low, 0) == test(high, 0):
            return test(low, 0)
        return self._assume(f"{difference.source} {symbol} 0", test(difference.hint, 0))

    return compare


def _arithmetic(
    exact: Callable[[Any, Any], int] | None, plain: Callable[[Any, Any], Any]
) -> tuple[Callable[[Dim, Any], Any], Callable[[Dim, Any], Any]]:
    """An operator and its reflection. What has no integer expression pins the size."""

    def combine(left: Any, right: Any, other: Any) -> Any:
        if exact is not None and _is_integer(other):
            return exact(left, right)
        if _is_integer(other) or isinstance(other, _FLOATS):
            return plain(*(int(x) if type(x) is Dim else x for x in (left, right)))
        return NotImplemented

    return (lambda a, b: combine(a, b, b)), (lambda a, b: combine(b, a, b))


def _add(left: Any, right: Any, sign: int = 1) -> int:
    if type(right) is int and right == 0:
        return cast(int, left)
    terms = dict(_terms(left))
    for term, weight in _terms(right).items():
        terms[term] = terms.get(term, 0) + sign * weight
    return _make(terms, hint(left) + sign * hint(right), _scope(left, right))


def _multiply(left: Any, right: Any) -> int:
    for factor, other in (left, right), (right, left):
        if type(factor) is int and factor == 1:
            return cast(int, other)
    terms: _Polynomial = {}
    for first, first_weight in _terms(left).items():
        for second, second_weight in _terms(right).items():
            term = tuple(sorted(first + second))
            terms[term] = terms.get(term, 0) + first_weight * second_weight
    return _make(terms, hint(left) * hint(right), _scope(left, right))


def _floor_divide(left: Any, right: Any) -> int:
    if right == 0:
        raise ZeroDivisionError("integer division of a size by zero")
    if same(left, right):
        return 1
    whole: _Polynomial = {}
    rest = dict(_terms(left))
    if len(_terms(right)) == 1:
        ((divisor, divisor_weight),) = _terms(right).items()
        for term, weight in list(rest.items()):
            if weight % divisor_weight == 0 and not Counter(divisor) - Counter(term):
                factors = tuple(sorted((Counter(term) - Counter(divisor)).elements()))
                whole[factors] = rest.pop(term) // divisor_weight
    if rest.keys() == {()} and type(right) is not Dim:
        whole[()] = whole.get((), 0) + rest[()] // int(right)
    elif rest:
        sign = -1 if type(right) is not Dim and right > 0 and rest[max(rest)] < 0 else 1
        if sign < 0:  # A ceiling has one form, however it was written.
            rest = {term: -weight for term, weight in rest.items()}
            rest[()] = rest.get((), 0) + int(right) - 1
        quotient = _quotient({t: n for t, n in rest.items() if n}, right, _scope(left, right))
        whole[quotient] = whole.get(quotient, 0) + sign
    return _make(whole, hint(left) // hint(right), _scope(left, right))


def _quotient(terms: _Polynomial, divisor: Any, scope: SizeScope) -> _Term:
    """`(a // m + b) // n` is `(a + m b) // (m n)`, so a stack of strided layers stays short."""
    if type(divisor) is Dim or divisor < 0:
        return (f"(({_source(terms)}) // ({source(divisor)}))",)
    nested = [term for term, weight in terms.items() if weight == 1 and term in scope.quotients]
    if len(nested) == 1:
        inner, factor = scope.quotients[nested[0]]
        outer = Counter({term: factor * n for term, n in terms.items() if term != nested[0]})
        outer.update(inner)
        terms, divisor = {term: n for term, n in outer.items() if n}, factor * divisor
    quotient = (f"(({_source(terms) or 0}) // ({int(divisor)}))",)
    scope.quotients[quotient] = terms, int(divisor)
    return quotient


class Dim:
    """A size known by its expression in a trace's symbols, and by its value in this trace."""

    __slots__ = ("hint", "scope", "source", "terms")

    def __init__(self, terms: _Polynomial, hint: int, scope: SizeScope) -> None:
        self.terms, self.hint, self.scope = terms, hint, scope
        self.source = _source(terms)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def _assume(self, condition: str, outcome: bool) -> bool:
        self.scope.guards[condition if outcome else f"not ({condition})"] = None
        return outcome

    def __index__(self) -> int:
        self._assume(f"{self.source} == {self.hint}", True)
        return self.hint

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return format(self, "")

    def __format__(self, spec: str) -> str:
        return format(int(self) if self.scope.pins_text else self.hint, spec)

    def __deepcopy__(self, memo: object) -> Dim:
        return self

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> int:
        return size_max(cast(int, self), -self)

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _add(a, b, -1), operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - _floor_divide(a, b) * b, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __pow__, __rpow__ = _arithmetic(None, operator.pow)
    __eq__ = _comparison("==", operator.eq)
    __ne__ = _comparison("!=", operator.ne)
    __lt__ = _comparison("<", operator.lt)
    __le__ = _comparison("<=", operator.le)
    __gt__ = _comparison(">", operator.gt)
    __ge__ = _comparison(">=", operator.ge)


def _is_integer(value: object) -> bool:
    return isinstance(value, _INTEGERS)


def _terms(size: Any) -> _Polynomial:
    if type(size) is Dim:
        return size.terms
    return {(): int(size)} if size else {}


def _scope(left: Any, right: Any) -> SizeScope:
    scope: SizeScope = (left if type(left) is Dim else right).scope
    if type(right) is Dim and right.scope is not scope:
        raise RuntimeError("a dynamic size was kept from another trace")
    return scope


def _make(terms: _Polynomial, value: int, scope: SizeScope) -> int:
    terms = {term: weight for term, weight in terms.items() if weight}
    if terms.keys() <= {()}:
        return value
    size = Dim(terms, value, scope)
    return cast(int, size) if len(size.source) <= _LONGEST_SOURCE else int(size)


def _source(terms: _Polynomial) -> str:
    return _source_of(tuple(terms.items()))


@lru_cache(maxsize=4096)
def _source_of(terms: tuple[tuple[_Term, int], ...]) -> str:
    return " + ".join(
        " * ".join(term if weight == 1 and term else (str(weight), *term))
        for term, weight in sorted(terms, reverse=True)
    )


def _undivided(size: Dim) -> tuple[_Polynomial, int, int, int]:
    """A multiple of a size without lone quotients: its terms, bounds on the rest, the factor."""
    terms, known, low, high, scale = size.terms, size.scope.quotients, 0, 0, 1
    while found := [term for term in terms if term in known]:
        # The longest may hold the others.
        quotient = max(found, key=lambda term: len(term[0]))
        (numerator, divisor), times = known[quotient], terms[quotient]
        terms = {term: weight * divisor for term, weight in terms.items() if term != quotient}
        for term, weight in numerator.items():
            terms[term] = terms.get(term, 0) + times * weight
        terms = {term: weight for term, weight in terms.items() if weight}
        low = low * divisor - max(times, 0) * (divisor - 1)
        high, scale = high * divisor - min(times, 0) * (divisor - 1), scale * divisor
    return terms, low, high, scale


def _bounds(size: Any) -> tuple[float, float]:
    """What follows from symbols lying in [0, 2^62): enough to see past ONNX's "to the end"."""
    if type(size) is not Dim:
        return size, size
    terms, low, high, scale = _undivided(size)
    has_floor = has_ceiling = True
    for term, weight in terms.items():
        if not all(factor.isidentifier() for factor in term):
            return -np.inf, np.inf
        if len(term) > 1:
            has_floor, has_ceiling = has_floor and weight > 0, has_ceiling and weight < 0
        else:
            reach = (0, weight << 62) if term else (weight,)
            low, high = low + min(reach), high + max(reach)
    return -(-low // scale) if has_floor else -np.inf, high // scale if has_ceiling else np.inf


def is_dynamic(value: object) -> bool:
    """Whether a size, or a tuple or list of them, holds a `Dim`."""
    if type(value) in (tuple, list):
        return any(map(is_dynamic, cast(Sequence[object], value)))
    return type(value) is Dim


def hint(size: Any) -> int:
    """A size's value in this trace, with no guard: for choices that cannot change a result."""
    return size.hint if type(size) is Dim else int(size)


def source(size: Any) -> str:
    """A size as a Python expression of symbols, `+`, `*`, `//`, `min` and `max`."""
    return size.source if type(size) is Dim else str(int(size))


def formula(value: Any) -> str:
    """The source of a size, or of nested tuples of them, for `evaluate`."""
    if type(value) is tuple:
        return f"({''.join([f'{formula(item)},' for item in value])})"
    return source(value)


def structure(value: Any) -> Any:
    """A hashable form of a size, a setting or a tuple of them. Comparing these records no guard."""
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([x if type(x) is int else structure(x) for x in value])
    if kind is float:
        return ("float", value.hex())
    return value.source if kind is Dim else value


def same(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are equal for all values of the symbols."""
    return bool(structure(first) == structure(second))


def _extreme(pick: Callable[[int, int], int], first: int, second: int) -> int:
    if not is_dynamic(first) and not is_dynamic(second):
        return pick(first, second)
    low, high = _bounds(first - second)
    if low >= 0 or high <= 0:
        return first if (low >= 0) == (pick is max) else second
    name = f"{pick.__name__}({', '.join(sorted((source(first), source(second))))})"
    if len(name) > _scope(first, second).longest_choice:
        # At a tie either will do, and the shorter is likelier to be the one that always wins.
        first, second = sorted((first, second), key=lambda size: len(source(size)))
        return first if (first >= second if pick is max else first <= second) else second
    return _make({(name,): 1}, pick(hint(first), hint(second)), _scope(first, second))


def size_min(first: int, second: int) -> int:
    """`min` that stays an expression instead of recording a guard."""
    return _extreme(min, first, second)


def size_max(first: int, second: int) -> int:
    """`max` that stays an expression instead of recording a guard."""
    return _extreme(max, first, second)


_FUNCTIONS = {"__builtins__": {}, "min": size_min, "max": size_max}
_FOR_INTEGERS = {"__builtins__": {}, "min": min, "max": max}


@lru_cache(maxsize=4096)
def _code(expression: str) -> CodeType:
    return compile(expression, "<size>", "eval")


def evaluate(expression: str, sizes: Mapping[str, int]) -> Any:
    """Evaluate source that this module wrote. The sizes may be another trace's `Dim`s."""
    is_traced = Dim in map(type, sizes.values())
    return eval(_code(expression), _FUNCTIONS if is_traced else _FOR_INTEGERS, sizes)


class Sizes(dict[str, int]):
    """The values of the expressions met so far, at these values of the symbols."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self._symbols = symbols

    def __bool__(self) -> bool:
        return bool(self._symbols)

    def __missing__(self, expression: str) -> int:
        self[expression] = value = cast(int, evaluate(expression, self._symbols))
        return value


def substitute(value: Any, sizes: Mapping[str, int]) -> Any:
    """Replace each `Dim` in a size, a setting or a tuple of them by its value at `sizes`."""
    if type(value) is tuple:
        return tuple([x if type(x) is int else substitute(x, sizes) for x in value])
    if type(value) is not Dim:
        return value
    return sizes[value.source] if isinstance(sizes, Sizes) else evaluate(value.source, sizes)
