"""A CSV file as a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx._files import PathLike
from tynx.utils.data._numbers import is_code
from tynx.utils.data._table import Table
from tynx.utils.data._text import located, warn
from tynx.utils.data.dataset import ArrayDataset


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
        table = Table.from_csv(
            path,
            named,
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
            header=header,
            skip_rows=skip_rows,
        )
        label = None if target is None else table.position(target)
        columns = [table.position(column) for column in features or ()]
        if features is None:
            columns = [column for column in table.data_columns() if column != label]
        if not columns:
            raise table.error(None, f"expected columns of features, got only {table.names}")
        self.feature_names = [table.names[column] for column in columns]
        self.target_name = None if label is None else table.names[label]
        self.classes = None if classes is None else list(classes)
        if label is not None and classes is None and target_dtype != "float32":
            self.classes = None if table.is_numeric(label) else _classes(table, label)
        numbers = table.numbers(columns if label is None or self.classes else [*columns, label])
        arrays: list[NDArray[Any]] = [numbers[:, : len(columns)].astype(np.float32)]
        if label is not None and self.classes:
            arrays.append(
                _class_indices(table, label, self.classes).astype(target_dtype or "int64")
            )
        elif label is not None:
            arrays.append(_numeric_targets(table, label, numbers[:, -1], target_dtype))
        super().__init__(*arrays)


def _classes(table: Table, column: int) -> list[str]:
    classes = table.classes(column)
    if len(classes) == 1 and len(table.lines) > 1:
        raise table.error(
            None,
            f"expected several classes in column {table.names[column]!r}, got only {classes}; "
            "choose another target=, or pass classes=",
        )
    return classes


def _class_indices(table: Table, column: int, classes: Sequence[str]) -> NDArray[Any]:
    indices = {str(name): index for index, name in enumerate(classes)}
    for cell in table.columns[column]:
        if cell not in indices:
            raise table.bad_cell(column, cell, f"one of {classes}")
    return np.array([indices[cell] for cell in table.columns[column]])


def _numeric_targets(
    table: Table, column: int, values: NDArray[Any], dtype: str | None
) -> NDArray[Any]:
    cells = table.columns[column]
    whole = (values == values.round()) & (abs(values) <= 2**53)
    if dtype == "int64" and not whole.all():
        raise table.bad_cell(column, cells[int(whole.argmin())], "a whole number")
    if dtype is None and (code := next(filter(is_code, cells), None)):
        message = (
            f"the target {code!r} is read as the number {int(code)}; pass classes= to keep such "
            "labels as they are written, or target_dtype= to confirm it"
        )
        warn(located(table.path, table.lines[cells.index(code)], message))
    return values.astype(dtype or ("int64" if whole.all() else "float32"))
