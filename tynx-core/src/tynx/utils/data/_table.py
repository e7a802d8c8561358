"""A table's cells, and its columns as numbers or labels."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tynx._files import PathLike
from tynx.utils.data._header import name_key
from tynx.utils.data._layout import Advice, Layout
from tynx.utils.data._numbers import MISSING, is_amount, parse
from tynx.utils.data._text import located, read_records

_TERMINAL_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_LARGEST = float(np.finfo(np.float32).max)
_ARGUMENTS = Advice()


@dataclass
class Table:
    """The cells of a CSV or JSON Lines file, as text. Errors name the file and the row."""

    path: PathLike
    names: list[str]
    """Without a header, the columns' numbers."""
    columns: list[Sequence[str]]
    lines: list[int]
    """The line on which each row starts."""
    has_header: bool = True
    delimiter: str = ""
    decimal: str | None = None
    advice: Advice = _ARGUMENTS

    @classmethod
    def from_csv(
        cls,
        path: PathLike,
        wanted: Sequence[str] = (),
        *,
        has_text: bool = False,
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_rows: int = 0,
        advice: Advice = _ARGUMENTS,
    ) -> Self:
        """Read a file as `CSVDataset` does.

        The header is the first row that has all the `wanted` names. `has_text` says that the
        samples are sentences or names of files, not numbers.
        """
        found = Layout(
            path,
            wanted,
            has_text=has_text,
            delimiter=delimiter,
            encoding=encoding,
            header=header,
            skip_rows=skip_rows,
            advice=advice,
        )
        columns: list[Sequence[str]] = list(zip(*(row.cells for row in found.rows), strict=True))
        lines = [row.line for row in found.rows]
        dialect = found.has_header, found.delimiter, decimal
        return cls(path, found.names, columns, lines, *dialect, advice)

    @classmethod
    def from_json(
        cls, path: PathLike, *, encoding: str | None = None, advice: Advice = _ARGUMENTS
    ) -> Self:
        """Read JSON Lines, or an array, of objects. A value that is not a string stays JSON."""
        records = read_records(path, encoding, advice.encoding)
        for line, record in records:
            if not isinstance(record, dict):
                message = f"expected a JSON object for each sample, got {_cell(record)[:40]!r}"
                raise ValueError(located(path, line, message))
        names = list(dict.fromkeys(name for _, record in records for name in record))
        if not names:
            raise ValueError(located(path, None, "expected JSON objects with keys, got none"))
        columns: list[Sequence[str]] = [[_cell(x.get(name)) for _, x in records] for name in names]
        return cls(path, names, columns, [line for line, _ in records], advice=advice)

    def error(self, line: int | None, message: str) -> ValueError:
        return ValueError(located(self.path, line, message))

    def bad_cell(self, column: int, cell: str, expected: str) -> ValueError:
        """The error for the first row that has this cell in this column."""
        got = repr(cell[:80]) if cell else "an empty cell"
        message = f"expected {expected} in column {self.names[column]!r}, got {got}"
        return self.error(self._line(column, cell), message)

    def _line(self, column: int, cell: str) -> int:
        return self.lines[self.columns[column].index(cell)]

    def find(self, name: str) -> list[int]:
        """The columns with this name, or failing that with one that is typed a little otherwise."""
        found = [index for index, each in enumerate(self.names) if each == name]
        return found or [i for i, x in enumerate(self.names) if name_key(x) == name_key(name)]

    def position(self, column: str | int) -> int:
        """Where the one column with this name or number stands."""
        count = len(self.names)
        if not isinstance(column, str):
            if not -count <= column < count:
                raise self.error(None, f"expected a column below {count}, got {column}")
            return column % count
        if len(found := self.find(column)) != 1:
            have = self.names if self.has_header else "no header"
            raise self.error(None, f"expected one column named {column!r}, got {have}")
        return found[0]

    def data_columns(self) -> list[int]:
        """All but empty columns, and the row numbers that pandas and R write first."""
        return [
            column
            for column, name in enumerate(self.names)
            if name not in ("", "Unnamed: 0") or (column and any(self.columns[column]))
        ]

    def is_numeric(self, column: int) -> bool:
        """Whether most of a column's distinct cells are numbers, perhaps with units."""
        cells = set(self.columns[column])
        return 2 * sum(map(is_amount, cells)) > len(cells)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """These columns side by side, all read with one decimal mark."""
        mark = self.decimal or self.decimal_mark(columns)
        return np.stack([self._numbers(column, mark) for column in columns], 1)

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """The mark that some cell proves. 1,234 and 1.234 prove nothing: both may be thousands."""
        proofs: dict[str, tuple[int, str]] = {}
        doubts: dict[int, str] = {}
        for column in columns:
            for cell in dict.fromkeys(self.columns[column]):
                if "," in cell or ("." in cell and "." not in proofs):
                    dot, comma = parse(cell, "."), parse(cell, ",")
                    if (dot is None) != (comma is None):
                        proofs.setdefault("," if dot is None else ".", (column, cell))
                    elif dot != comma and ("," in cell or self.delimiter == ";"):
                        doubts.setdefault(column, cell)
        shown = proofs.values() or doubts.items()
        places = sorted((self._line(column, cell), cell) for column, cell in shown)
        if len(proofs) == 2:
            (early, first), (line, second) = places
            message = f"expected one decimal mark, got {second!r} here and {first!r} in row {early}"
            raise self.error(line, message)
        if doubts and not proofs:
            line, cell = places[0]
            message = f"{cell!r} may have decimals or thousands; pass {self.advice.decimal}"
            raise self.error(line, message)
        return next(iter(proofs), ".")

    def _numbers(self, column: int, mark: str) -> NDArray[np.float64]:
        values = {cell: parse(cell, mark) for cell in dict.fromkeys(self.columns[column])}
        for cell, value in values.items():
            if value is None or abs(value) > _LARGEST:
                error = self.bad_cell(column, cell, "a plain number")
                if all(each is None for each in values.values()):
                    raise ValueError(f"{error}; see {self.advice.columns} if it is text")
                raise error
        return np.array([values[cell] for cell in self.columns[column]], np.float64)

    def classes(self, column: int) -> list[str]:
        """A column's labels, sorted. None may be missing, or be another one typed otherwise."""
        cells = dict.fromkeys(self.columns[column])
        spellings: dict[str, str] = {}
        for cell in cells:
            if cell.lower() in MISSING:
                raise self.bad_cell(column, cell, "a label")
            key = name_key(_TERMINAL_COLOURS.sub("", cell).rstrip(".,;"))
            # Single letters are classes of their own in both cases, as in EMNIST.
            if len(key) > 1 and (other := spellings.setdefault(key, cell)) != cell:
                message = f"the label {cell!r} is {other!r} in row {self._line(column, other)}"
                raise self.error(self._line(column, cell), f"{message}; {self.advice.spelling}")
        return sorted(cells)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    return "" if value is None else json.dumps(value, ensure_ascii=False)
