"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—", "\\n"})
_TRUTHS = {"true": 1.0, "false": 0.0}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
# Groups of three, or India's groups of two before the last.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(([,' ])\d{3}(\2\d{3})*|(,\d\d)+,\d{3})(\.\d*)?")
_ACCOUNTING = re.compile(r"\((.+)\)|(.+)-")
_UNIT = re.compile(r"[$€£¥₹%]|^[A-Z]{3}\s|\s\D{1,4}$|(?<=[.,]\d)[^\d\s]{1,3}$")
_SWAP_MARKS = str.maketrans(",.", ".,")
_TYPOGRAPHY = str.maketrans({"−": "-", "–": "-", "’": "'"})


def parse(cell: str, decimal: str) -> float | None:
    """The number in a cell, if it is one when `decimal` is the decimal mark."""
    text = cell.lower()
    if not text.isascii():
        if any(unicodedata.category(character) == "No" for character in text):
            return None  # NFKC would make 10² into 102.
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    if decimal == ",":
        text = text.translate(_SWAP_MARKS)
    if text.endswith(("-", ")")) and (negative := _ACCOUNTING.fullmatch(text)):
        text = "-" + (negative[1] or negative[2])
    if _PLAIN.fullmatch(text):
        return float(text)
    if _GROUPED.fullmatch(text):
        return float(re.sub("[,' ]", "", text))
    return _TRUTHS.get(text)


def is_amount(cell: str) -> bool:
    """Whether a cell is a number, perhaps with a currency or a unit."""
    return is_number(cell) or is_number(_UNIT.sub("", cell).strip())


@lru_cache(4096)
def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return either_number(cell) is not None


def either_number(cell: str) -> float | None:
    """The number in a cell, with a decimal point if it can have one, or else a comma."""
    value = parse(cell, ".")
    return parse(cell, ",") if value is None else value


def is_code(cell: str) -> bool:
    """Whether a cell is digits with a leading zero, which a number would lose."""
    return len(cell) > 1 and cell[0] == "0" and cell.isdecimal()
