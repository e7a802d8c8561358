"""Writes dynamic sizes, and recognises what a change of shape does."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from tynx.extend.sizes import Dim, Shape, hint, same, size_max, size_min, source

SUM, PRODUCT, UNARY, ATOM = 6, 7, 8, 10
"""How tightly an expression binds. Comparisons are 1, and the bitwise operators 2 to 5."""

OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Code(NamedTuple):
    text: str
    level: int = ATOM

    def at(self, level: int) -> str:
        """The text, fit to stand where an expression of this level is expected."""
        return self.text if self.level >= level else f"({self.text})"


def is_plain(size: int | str) -> bool:
    """Whether a size, or its source, is a polynomial in the inputs' sizes."""
    return not re.search(r"//|min|max", size if isinstance(size, str) else source(size))


def in_terms_of(size: int, known: Sequence[int]) -> tuple[list[int], int, int] | None:
    """A size as a product of known ones, times a number, plus a number."""
    singles = [[other] for other in reversed(known)]
    pairs = [list(pair) for pair in itertools.combinations(known[-12:], 2)]
    for factors in singles:
        if same(factors[0], size):
            return factors, 1, 0
    for factors in (*singles, *pairs):
        product = factors[0] * factors[1] if len(factors) > 1 else factors[0]
        scale = hint(size) // max(hint(product), 1)
        for multiple in (scale, 1):
            if multiple and type(rest := size - product * multiple) is int:
                return factors, multiple, rest
    return None


def unclamped(stop: Any, size: int) -> Any:
    """The `n` of a slice's stop `min(n, size)`, since slicing stops at the end anyway."""
    if type(stop) is not Dim or not is_plain(size):
        return stop
    hints = stop.scope.hints
    symbols = [cast(int, Dim({(name,): 1}, hints[name], stop.scope)) for name in hints]
    numbers = [int(text) for text in re.findall(r"\b\d+\b", stop.source)]
    for bound in (*symbols, *numbers):
        clamped = size_min(bound, size)
        if same(clamped, stop) or same(size_max(0, clamped), stop):
            return bound
    return stop


def spelled(expression: str, names: Mapping[str, Code], rust: bool) -> Code:
    """A size's source, with names for its symbols and without sums of negative terms."""

    def is_negative(node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return is_negative(node.left)
        return isinstance(node, ast.UnaryOp)

    def terms(node: ast.expr, operator: type) -> list[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, operator):
            return terms(node.left, operator) + terms(node.right, operator)
        return [node]

    def magnitude(term: ast.expr) -> Code:
        factors = [f.operand if isinstance(f, ast.UnaryOp) else f for f in terms(term, ast.Mult)]
        codes = [code for code in map(factor, factors) if code.text != "1"] or [Code("1")]
        return (
            codes[0] if len(codes) == 1 else Code(" * ".join(c.at(UNARY) for c in codes), PRODUCT)
        )

    def factor(node: Any) -> Code:
        if isinstance(node, ast.Name):
            return names[node.id]
        if isinstance(node, ast.Constant):
            return Code(str(node.value))
        if isinstance(node, ast.Call):
            first, second = (total(argument).text for argument in node.args)
            return Code(f"{'i64::' * rust}{ast.unparse(node.func)}({first}, {second})")
        if isinstance(node.op, ast.FloorDiv):
            left, right = total(node.left), total(node.right)
            if rust and right.text.startswith("-"):
                return Code(f"i64::div_euclid(-{left.at(ATOM)}, -{right.at(ATOM)})")
            if rust:
                return Code(f"i64::div_euclid({left.text}, {right.text})")
            return Code(f"{left.at(PRODUCT)} // {right.at(UNARY)}", PRODUCT)
        return total(node)

    def total(node: ast.expr) -> Code:
        first, *others = sorted(terms(node, ast.Add), key=is_negative)
        code = magnitude(first)
        code = Code(f"-{code.at(UNARY)}", UNARY) if is_negative(first) else code
        for term in others:
            sign = "-" if is_negative(term) else "+"
            code = Code(f"{code.at(SUM)} {sign} {magnitude(term).at(PRODUCT)}", SUM)
        return code

    return total(ast.parse(expression, mode="eval").body)


def comparison(guard: str) -> tuple[str, str, str]:
    """A guard as the source of a size, an operator and a number."""
    is_negated = guard.startswith("not (")
    size, operator, number = (guard[5:-1] if is_negated else guard).rsplit(" ", 2)
    if number == "0" and (constant := re.fullmatch(r"(.*) \+ (-?\d+)", size)):
        size, number = constant[1], str(-int(constant[2]))
    return size, OPPOSITES[operator] if is_negated else operator, number


def inserted_axes(before: Shape, after: Shape) -> list[int] | None:
    """The axes of size 1 that `after` has besides those of `before`, if it differs in no more."""
    inserted, position = [], 0
    for axis, size in enumerate(after):
        if position < len(before) and same(before[position], size):
            position += 1
        elif same(size, 1):
            inserted.append(axis)
        else:
            return None
    return inserted if position == len(before) else None


def merged_axes(before: Shape, after: Shape) -> tuple[int, int] | None:
    """The first and the last of the axes that a reshape merges into one, if it does only that."""
    span = len(before) - len(after)
    for first in reversed(range(len(after)) if span > 0 else ()):
        last = first + span
        if same(before[:first], after[:first]) and same(before[last + 1 :], after[first + 1 :]):
            return first, last
    return None


def swapped_axes(axes: Shape) -> list[int] | None:
    """The two axes that a permutation exchanges, if it moves no others."""
    moved = [axis for axis, origin in enumerate(axes) if axis != origin]
    return moved if len(moved) == 2 else None
