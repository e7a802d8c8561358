"""Finding the table in a CSV file: its header and its rows, among titles, comments and notes."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tynx._files import PathLike
from tynx.utils.data._header import is_usual_name, judge, name_key
from tynx.utils.data._numbers import is_amount, is_number
from tynx.utils.data._rows import (
    SAMPLE_ROWS,
    Row,
    find_delimiter,
    first_open_quote,
    split_rows,
    usual_width,
)
from tynx.utils.data._text import located, read_text, warn

_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|average|mean):?", re.I)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class Advice(NamedTuple):
    """How messages name the options that settle a doubt. A command gives its own flags."""

    encoding: str = "encoding="
    header: str = "header=True or False"
    skip_rows: str = "skip_rows="
    decimal: str = 'decimal="." or decimal=","'
    columns: str = "target=, features= and classes="
    spelling: str = "use one spelling, or list both in classes="


class Layout:
    """`rows` all have `len(names)` cells. Without a header, `names` are the columns' numbers."""

    def __init__(
        self,
        path: PathLike,
        wanted: Sequence[str],
        *,
        has_text: bool,
        delimiter: str | None,
        encoding: str | None,
        header: bool | None,
        skip_rows: int,
        advice: Advice,
    ) -> None:
        self._path, self._advice, self._has_text = path, advice, has_text
        text = re.sub("[\ufeff\u200b\u200e\u200f]", "", read_text(path, encoding, advice.encoding))
        lines = io.StringIO(unicodedata.normalize("NFC", text), newline=None).readlines()
        lines[:skip_rows] = ["\n"] * min(skip_rows, len(lines))
        if lines and (hint := re.match(r'"?sep=(.)"?\W*$', lines[0], re.I)):
            delimiter, lines[0] = delimiter or hint[1], "\n"
        self.delimiter = delimiter or find_delimiter(lines, has_text)
        rows = _without_margin(self._whole_rows(lines))
        if not rows:
            raise self._error(None, "expected a table, got no rows")
        width = usual_width(rows)
        start, self.has_header = self._start(rows, width, list(map(name_key, wanted)), header)
        self.names = rows[start].cells if self.has_header else list(map(str, range(width)))
        body = rows[start + self.has_header :]
        # Files that were joined repeat their header. One of numbers alone may equal a sample.
        if self.has_header and not all(map(is_number, filter(None, self.names))):
            body = [row for row in body if row.cells != self.names]
        self.rows = self._rectangular(self._without_remarks(body, lines))

    def _error(self, line: int | None, message: str) -> ValueError:
        return ValueError(located(self._path, line, message))

    def _whole_rows(self, lines: list[str]) -> list[Row]:
        rows: list[Row] = []
        try:
            rows.extend(split_rows(lines, self.delimiter))
        except csv.Error as error:
            line = rows[-1].line + 1 if rows else 1
            raise self._error(line, f"{error}; is a quote left open?") from None
        if row := first_open_quote(rows, self.delimiter, self._has_text):
            raise self._error(row.line, "a quote opens here and is not closed in this row")
        return rows

    def _start(
        self, rows: list[Row], width: int, wanted: list[str], header: bool | None
    ) -> tuple[int, bool]:
        """Where the table starts, and whether that row is a header."""
        if header is False:
            return 0, False
        for index, row in enumerate(rows[:SAMPLE_ROWS] if wanted else ()):
            if _spans(row, width) and set(wanted) <= set(map(name_key, row.cells)):
                self._warn_of_samples(rows[:index], width)
                return index, True
        start = next(index for index, row in enumerate(rows) if _spans(row, width))
        for row in rows[start + 1 : start + 10] if self._has_text and width > 1 else ():
            if row.cells != rows[start].cells and row.filled == sum(map(is_usual_name, row.cells)):
                self._refuse_late_header(row, width)
        header = header or self._is_header(rows[start], rows[start + 1 :])
        is_title = (r.filled == 1 and not is_number(r.cells[-1]) for r in rows[:start])
        if start and not header and not (width > 2 and all(is_title)):
            raise self._error(
                rows[0].line,
                f"expected {width} cells, got {rows[0].filled}; if this is a title above a table "
                f"with no header, pass {self._advice.skip_rows}{rows[start].line - 1}",
            )
        return start, header

    def _refuse_late_header(self, row: Row, width: int) -> None:
        if len(set(row.cells)) >= width:
            advice = f"pass {self._advice.skip_rows}{row.line - 1} if titles stand above it"
            raise self._error(row.line, f"expected data, got what looks like a header; {advice}")

    def _warn_of_samples(self, above: Sequence[Row], width: int) -> None:
        whole = [x for x in above if x.filled >= width and 2 * sum(map(is_number, x.cells)) > width]
        if whole:
            message = f"skipped {len(whole)} rows of numbers, because they stand above the header"
            warn(located(self._path, whole[0].line, message))

    def _is_header(self, row: Row, below: list[Row]) -> bool:
        verdict = judge(row.cells, [each.cells for each in below])
        cells, advice = [cell[:40] for cell in row.cells[:8]], f"pass {self._advice.header}"
        if verdict == "unclear":
            raise self._error(row.line, f"cannot tell whether {cells} is a header; {advice}")
        if verdict == "probably data":
            message = f"{cells} is unlike the rows below, but is read as data and not a header"
            warn(located(self._path, row.line, f"{message}; {advice} to settle it"))
        return verdict == "header"

    def _without_remarks(self, rows: list[Row], lines: Sequence[str]) -> list[Row]:
        """Drop comments and closing notes. A row that may be a sample cut short is kept or said."""
        width = len(self.names)
        firsts = [row.cells[0] for row in rows if row.filled > 1 and row.cells[0][:1] != "#"]
        is_numeric = 2 * sum(map(is_number, firsts[:SAMPLE_ROWS])) > len(firsts[:SAMPLE_ROWS])
        has_hashes = any(row.cells[0][:1] == "#" and row.filled >= width for row in rows)

        def is_comment(row: Row) -> bool:
            first = row.cells[0]
            if first[:1] != "#" or row.filled >= width or _SPREADSHEET_ERROR.fullmatch(first):
                return False
            if is_numeric:
                return not is_amount(first.lstrip("# "))
            if has_hashes or self._has_text or any(map(is_number, [first[1:], *row.cells])):
                return False
            if first.lstrip("#")[:1].strip():
                warn(located(self._path, row.line, f"skipped {first[:40]!r} as a comment"))
            return True

        rows = [row for row in rows if not is_comment(row)]
        end = len(rows)
        while end > 1 and width > 1 and _is_sentence(rows[end - 1]):
            end -= 1
        if end == len(rows):
            return rows
        note = rows[end]
        if is_numeric or not lines[note.line - 2].strip(f'{self.delimiter}" \t\n'):
            return rows[:end]
        if any(" " in cell for cell in firsts):
            return rows
        warn(located(self._path, note.line, f"skipped {note.cells[0][:40]!r} as a closing note"))
        return rows[:end]

    def _rectangular(self, rows: list[Row]) -> list[Row]:
        width = len(self.names)
        if not rows:
            raise self._error(None, "expected rows of data, got only a header")
        for row in rows:
            if len(row.cells) > width:
                holder = "a text" if self._has_text else "a number"
                cause = f"; is a comma in {holder} not quoted?" if self.delimiter == "," else ""
                raise self._error(row.line, f"expected {width} cells, got {len(row.cells)}{cause}")
            row.cells.extend([""] * (width - len(row.cells)))
        for column, cell in enumerate(rows[-1].cells if len(rows) > 2 else ()):
            if _TOTALS.fullmatch(cell) and sum(row.cells[column] == cell for row in rows) == 1:
                raise self._error(rows[-1].line, f"expected data, got a {cell!r} row; remove it")
        return rows


def _without_margin(rows: list[Row]) -> list[Row]:
    """Drop the empty columns left of a table. A title may stand in them."""
    wide = [row for row in rows if row.filled > 1]
    margin = min((next(i for i, cell in enumerate(row.cells) if cell) for row in wide), default=0)
    return [Row(row.line, row.cells[margin:] or row.cells[-1:]) for row in rows] if margin else rows


def _spans(row: Row, width: int) -> bool:
    return len(row.cells) >= width and (width == 1 or row.filled > 1 or not row.cells[0])


def _is_sentence(row: Row) -> bool:
    """One word or one amount might be a row that was cut short."""
    return len(row.cells) == 1 and " " in row.cells[0] and not is_amount(row.cells[0])
