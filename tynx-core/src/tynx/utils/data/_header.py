"""Whether a table's first row names its columns."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, TypeAlias

from tynx.utils.data._numbers import MISSING, either_number, is_amount, is_number
from tynx.utils.data._rows import SAMPLE_ROWS

Verdict: TypeAlias = Literal["header", "unclear", "probably data", "data"]

_NEVER_A_LABEL = re.compile(r"(class|label|target|category|species|id)(e?s)?")
_USUAL_NAME = re.compile(
    rf"({_NEVER_A_LABEL.pattern}|tag|name|text|sentence|question|answer|query|anchor|passage|review"
    r"|score|file( ?name)?|image|path)s? ?\d?"
)
_ENOUGH_ROWS = 8
_NAME_WORDS = 3


def name_key(name: str) -> str:
    """A column's name without the differences that typing makes."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip().casefold())


def is_usual_name(cell: str) -> bool:
    return len(cell) < 20 and bool(_USUAL_NAME.fullmatch(name_key(cell)))


def judge(first: Sequence[str], rows: Sequence[Sequence[str]]) -> Verdict:
    """Compare the first row with all those below it."""
    below = [row for row in rows if row != first or all(map(is_number, first))] or rows
    samples = [_column(below[:SAMPLE_ROWS], index) for index in range(len(first))]
    numeric = [2 * sum(map(is_number, cells)) >= len(cells) > 0 for cells in samples]
    # A label may not come again until the last row.
    columns = [cells if numeric[i] else _column(below, i) for i, cells in enumerate(samples)]
    kinds = list(zip(first, columns, numeric if below else [True] * len(first), strict=True))
    words = [x for x, _, n in kinds if n and not is_number(x) and x.lower() not in MISSING]
    numbers = [(x, cells) for x, cells, n in kinds if n and is_number(x)]
    labels = [(x, cells) for x, cells, n in kinds if not n and x]
    strangers = [(x, cells) for x, cells in labels if x not in cells]
    names = [*words, *(x for x, _ in strangers)]
    has_known_label = len(strangers) < len(labels)

    if not numbers:
        if words:  # Unless they are a sample's numbers with their units.
            return "unclear" if has_known_label and all(map(is_amount, words)) else "header"
        if not any(numeric) and any(map(is_usual_name, names)):
            return "header"
        if has_known_label or any(numeric) or not below:
            return "data"
        return "header" if all(len(x.split()) <= _NAME_WORDS for x in first) else "unclear"

    signs = _signs_of_names(numbers)
    is_named = any(_NEVER_A_LABEL.fullmatch(name_key(name)) for name in names)
    if is_named and signs and not has_known_label:
        return "header"
    if words or (is_named and not has_known_label):
        return "unclear"
    signs += any(len(c) >= _ENOUGH_ROWS and 2 * len(set(c)) <= len(c) for _, c in strangers)
    if has_known_label or not signs:
        return "data"
    return "unclear" if signs > 1 else "probably data"


def _column(rows: Sequence[Sequence[str]], index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def _signs_of_names(numbers: Sequence[tuple[str, Sequence[str]]]) -> int:
    """How much these numbers, each with the cells under it, look like years or wavelengths."""
    cells = [cell for cell, _ in numbers]
    if len(cells) > 2 and cells == [str(n) for n in range(len(cells))]:
        return 2  # What pandas calls columns that have no names.
    first = [either_number(cell) or 0.0 for cell in cells]
    if len(set(first)) < len(first):
        return 0
    columns = [[x for x in map(either_number, c) if x is not None] for _, c in numbers]
    rows = list(zip(*columns, strict=False))
    signs = 0
    if _is_even(first) and not any(map(_is_even, rows)) and (len(first) > 3 or min(first) >= 100):
        signs += 2
    elif len(first) > 3 and _is_ordered(first) and not any(map(_is_ordered, rows)):
        signs += 1
    if len(rows) >= _ENOUGH_ROWS // 2:
        signs += 2 * sum(map(_is_far_from, first, columns)) > len(first)
        has_fractions = (2 * sum(x % 1 != 0 for x in column) > len(column) for column in columns)
        signs += len(first) > 1 and all(map(str.isdecimal, cells)) and all(has_fractions)
    return signs


def _is_ordered(values: Sequence[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _is_even(values: Sequence[float]) -> bool:
    steps = [b - a for a, b in pairwise(values)]
    return len(steps) > 1 and all(abs(step - steps[0]) < abs(steps[0]) / 100 for step in steps)


def _is_far_from(value: float, column: Sequence[float]) -> bool:
    low, high = min(column), max(column)
    return not low - 2 * (high - low) <= value <= high + 2 * (high - low)
