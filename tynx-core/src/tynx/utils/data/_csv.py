"""A CSV file as a dataset."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx._files import PathLike
from tynx.utils.data._numbers import MISSING, is_amount, parse
from tynx.utils.data._table import Table, name_key
from tynx.utils.data.dataset import ArrayDataset

_TERMINAL_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_LARGEST = float(np.finfo(np.float32).max)


class CSVDataset(ArrayDataset):
    """A table of numbers. A sample is its float32 features and its target.

    `target` and `features` are columns, by name or position. The features default to all the other
    columns that have a name; with `target=None` a sample has features alone. Targets that are text
    are numbered in the order of `classes`, by default sorted; whole numbers become int64 and others
    float32, unless `target_dtype` says.

    The encoding, delimiter, decimal mark and header are detected, and titles and blank rows are
    skipped. A cell that is missing or not a number, or a file that could be read in two ways,
    raises a ValueError that names the row and any argument that settles it.
    """

    def __init__(
        self,
        path: PathLike,
        target: str | int | None = -1,
        features: Sequence[str | int] | None = None,
        *,
        classes: Sequence[str] | None = None,
        target_dtype: Literal["int64", "float32"] | None = None,
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        skip_rows: int = 0,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f'CSVDataset: expected the decimal "." or ",", got {decimal!r}')
        if target_dtype not in (None, "int64", "float32"):
            raise ValueError(f"CSVDataset: expected int64 or float32 targets, got {target_dtype!r}")
        features = [features] if isinstance(features, str) else features
        named = [column for column in (target, *(features or ())) if isinstance(column, str)]
        table = Table(path, named, delimiter, encoding, header, skip_rows)
        label = None if target is None else _position(table, target)
        columns = [_position(table, column) for column in features or ()]
        if features is None:
            columns = [column for column in _data_columns(table) if column != label]
        if not columns:
            raise table.error(None, f"expected columns of features, got only {table.names}")
        self.feature_names = [table.names[column] for column in columns]
        self.target_name = None if label is None else table.names[label]
        self.classes = None if classes is None else list(classes)
        if label is not None and classes is None and target_dtype != "float32":
            self.classes = _classes(table, label)
        numeric = columns if label is None or self.classes else [*columns, label]
        mark = decimal or _decimal_mark(table, numeric)
        arrays = [np.stack([_numbers(table, c, mark) for c in columns], 1).astype(np.float32)]
        if label is not None and self.classes:
            arrays.append(
                _class_indices(table, label, self.classes).astype(target_dtype or "int64")
            )
        elif label is not None:
            arrays.append(_numeric_targets(table, label, mark, target_dtype))
        super().__init__(*arrays)


def _position(table: Table, column: str | int) -> int:
    names = table.names
    if not isinstance(column, str):
        if not -len(names) <= column < len(names):
            raise table.error(None, f"expected a column below {len(names)}, got {column}")
        return column % len(names)
    found = [index for index, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if name_key(name) == name_key(column)]
    if len(found) != 1:
        have = names if table.has_header else "no header"
        raise table.error(None, f"expected one column named {column!r}, got {have}")
    return found[0]


def _data_columns(table: Table) -> Iterator[int]:
    """All but empty columns, and the row numbers that pandas and R write first."""
    for column, name in enumerate(table.names):
        named = name not in ("", "Unnamed: 0")
        if named or (column and any(table.columns[column])):
            yield column


def _first_lines(table: Table, column: int) -> dict[str, int]:
    """Each distinct cell of a column, with the first line that has it."""
    cells = table.columns[column]
    # Read backwards, the first line is the one that stays. `fromkeys` keeps the order.
    return dict.fromkeys(cells, 0) | dict(zip(cells[::-1], table.lines[::-1], strict=True))


def _bad_cell(table: Table, column: int, line: int, cell: str, expected: str) -> ValueError:
    got = repr(cell) if cell else "an empty cell"
    return table.error(line, f"expected {expected} in column {table.names[column]!r}, got {got}")


def _decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """The mark that some cell proves. 1,234 and 1.234 prove nothing: either may be thousands."""
    proofs: dict[str, tuple[int, str]] = {}
    doubts = []
    for column in columns:
        for cell, line in _first_lines(table, column).items():
            if "," in cell or ("." in cell and "." not in proofs):
                dot, comma = parse(cell, "."), parse(cell, ",")
                if (dot is None) != (comma is None):
                    proofs.setdefault("," if dot is None else ".", (line, cell))
                elif dot != comma and ("," in cell or table.delimiter == ";"):
                    doubts.append((line, cell))
    if len(proofs) == 2:
        (early, first), (line, second) = sorted(proofs.values())
        message = f"expected one decimal mark, got {second!r} here and {first!r} in row {early}"
        raise table.error(line, message)
    if doubts and not proofs:
        line, cell = min(doubts)
        message = f'{cell!r} may have decimals or thousands; pass decimal="." or decimal=","'
        raise table.error(line, message)
    return next(iter(proofs), ".")


def _numbers(table: Table, column: int, mark: str) -> NDArray[np.float64]:
    values = {}
    for cell, line in _first_lines(table, column).items():
        value = parse(cell, mark)
        if value is None or abs(value) > _LARGEST:
            error = _bad_cell(table, column, line, cell, "a plain number")
            if not any(parse(each, mark) is not None for each in table.columns[column]):
                raise ValueError(f"{error}; see target=, features= and classes= if it is text")
            raise error
        values[cell] = value
    return np.array([values[cell] for cell in table.columns[column]], np.float64)


def _classes(table: Table, column: int) -> list[str] | None:
    """The sorted labels, or None if the column is mostly numbers."""
    lines = _first_lines(table, column)
    if 2 * sum(map(is_amount, lines)) > len(lines):
        return None
    spellings: dict[str, str] = {}
    for cell, line in lines.items():
        if cell.lower() in MISSING:
            raise _bad_cell(table, column, line, cell, "a label")
        key = name_key(_TERMINAL_COLOURS.sub("", cell).rstrip(".,;"))
        # Single letters are classes of their own in both cases, as in EMNIST.
        if len(key) > 1 and (other := spellings.setdefault(key, cell)) != cell:
            message = f"the label {cell!r} is {other!r} in row {lines[other]}; use one spelling"
            raise table.error(line, f"{message}, or list both in classes=")
    if len(lines) == 1 and len(table.rows) > 1:
        raise table.error(
            None,
            f"expected several classes in column {table.names[column]!r}, got only {[*lines]}; "
            "choose another target=, or pass classes=",
        )
    return sorted(lines)


def _class_indices(table: Table, column: int, classes: Sequence[str]) -> NDArray[Any]:
    indices = {str(name): index for index, name in enumerate(classes)}
    for cell, line in _first_lines(table, column).items():
        if cell not in indices:
            raise _bad_cell(table, column, line, cell, f"one of {classes}")
    return np.array([indices[cell] for cell in table.columns[column]])


def _numeric_targets(table: Table, column: int, mark: str, dtype: str | None) -> NDArray[Any]:
    values = _numbers(table, column, mark)
    whole = (values == values.round()) & (abs(values) <= 2**53)
    if dtype == "int64" and not whole.all():
        row = table.rows[int(whole.argmin())]
        raise _bad_cell(table, column, row.line, row.cells[column], "a whole number")
    return values.astype(dtype or ("int64" if whole.all() else "float32"))
