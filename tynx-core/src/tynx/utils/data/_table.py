"""Finding the table in a CSV file: its encoding, its delimiter, its header and its rows."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tynx._files import HEAD_BYTES, PathLike, looks_like
from tynx.utils.data._numbers import MISSING, is_number
from tynx.utils.data._sources import unpacked_bytes

_DELIMITERS = ("\t", ";", "|", ",", " ")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SAMPLE_ROWS = 200
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|average|mean):?", re.I)


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the empty ones at the end."""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def name_key(name: str) -> str:
    """A column's name without the differences that typing makes."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip().casefold())


class Table:
    """`rows` all have `len(names)` cells. Without a header, `names` are the columns' numbers."""

    def __init__(
        self,
        path: PathLike,
        wanted: Sequence[str],
        delimiter: str | None,
        encoding: str | None,
        header: bool | None,
        skip_rows: int,
    ) -> None:
        self._path = os.fspath(path)
        lines = io.StringIO(self._text(encoding), newline=None).readlines()
        lines[:skip_rows] = ["\n"] * skip_rows
        if lines and (hint := re.match(r'"?sep=(.)"?\W*$', lines[0], re.I)):
            delimiter, lines[0] = delimiter or hint[1], "\n"
        self.delimiter = delimiter or max(_DELIMITERS, key=lambda each: _fitness(lines, each))
        rows = list(self._whole_rows(lines))
        if not rows:
            raise self.error(None, "expected a table, got no rows")
        self._split(_without_margin(rows), list(map(name_key, wanted)), header)
        if not self.rows:
            raise self.error(None, "expected rows of data, got only a header")
        self.columns: list[tuple[str, ...]] = list(zip(*(x.cells for x in self.rows), strict=True))
        self.lines = [row.line for row in self.rows]

    def error(self, line: int | None, message: str) -> ValueError:
        """The exception for a problem on a line, counted from 1 as editors and spreadsheets do."""
        return ValueError(f"{self._path}{'' if line is None else f', row {line}'}: {message}")

    def _text(self, encoding: str | None) -> str:
        data = unpacked_bytes(self._path)
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise self.error(None, "expected CSV, got a workbook or a zip archive; save it as CSV")
        if data.startswith((b"version https://git-lfs", b"<")) and (
            kind := looks_like(data[:HEAD_BYTES]) or ""
        ).startswith(("a Git", "an HTML")):
            raise self.error(None, f"expected CSV, got {kind}")
        encoding = encoding or next((v for k, v in _MARKS.items() if data.startswith(k)), None)
        if encoding is None and len(data) > 1 and (data[0] == 0) != (data[1] == 0):
            encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
        # Failing UTF-8, what Excel writes in the West. A wrong guess can only garble names.
        for each in [encoding] if encoding else ["utf-8", "cp1252"]:
            try:
                text = data.decode(each)
            except UnicodeDecodeError as error:
                line = data.count(b"\n", 0, error.start) + 1
            else:
                text = text.rstrip("\x1a\0")
                if "\0" in text:
                    raise self.error(None, "expected CSV, got binary data")
                return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\u200e\u200f]", "", text))
        raise self.error(line, f"expected text in {encoding or 'UTF-8'}; pass the right encoding=")

    def _whole_rows(self, lines: list[str]) -> Iterator[Row]:
        line = 0
        try:
            for row in _rows(lines, self.delimiter):
                line = row.line
                # An unclosed quote would swallow the rows after it without a word.
                broken = row.cells if "\n" in "".join(row.cells) else ()
                if any(_holds_rows(cell, self.delimiter, len(row.cells)) for cell in broken):
                    raise self.error(line, "a quote opens here and is not closed in this row")
                yield row
        except csv.Error as error:
            raise self.error(line + 1, f"{error}; is a quote left open?") from None

    def _split(self, rows: list[Row], wanted: list[str], header: bool | None) -> None:
        width = _usual_width(rows)
        start = None
        if wanted and header is not False:
            heads = (
                i for i, row in enumerate(rows[:_SAMPLE_ROWS]) if _names_all(row, wanted, width)
            )
            start = next(heads, None)
        if start is not None:
            header = True
        elif header is False:
            start = 0
        else:
            start = next(i for i, row in enumerate(rows) if _spans(row, width))
            header = header or self._is_header(rows[start], rows[start + 1 : _SAMPLE_ROWS])
            titles = width > 2 and all(
                r.filled == 1 and not is_number(r.cells[-1]) for r in rows[:start]
            )
            if start and not header and not titles:
                raise self.error(
                    rows[0].line,
                    f"expected {width} cells, got {rows[0].filled}; if this is a title above a "
                    f"table with no header, pass skip_rows={rows[start].line - 1}",
                )
        first = rows[start]
        self.has_header = header
        self.names = first.cells if header else [str(index) for index in range(width)]
        body = [row for row in rows[start + header :] if not header or row.cells != first.cells]
        self.rows = self._rectangular(body)

    def _is_header(self, row: Row, below: list[Row]) -> bool:
        numeric = [
            cell
            for index, cell in enumerate(row.cells)
            if 2 * sum(any(map(is_number, r.cells[index : index + 1])) for r in below) >= len(below)
        ]
        words = [x for x in numeric if not is_number(x) and x.lower() not in MISSING]
        numbers = list(filter(is_number, numeric))
        counts_up = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]
        if counts_up or (words and numbers):
            raise self.error(
                row.line,
                f"cannot tell whether {row.cells[:8]} is a header; pass header=True or False",
            )
        return bool(words) or not numeric

    def _rectangular(self, rows: list[Row]) -> list[Row]:
        width = len(self.names)
        while len(rows) > 1 and width > 1 and _is_note(rows[-1]):
            rows.pop()
        rows = [r for r in rows if not (r.cells[0].startswith("#") and r.filled < width)]
        for row in rows:
            if len(row.cells) > width:
                cause = "; is a comma in a number not quoted?" if self.delimiter == "," else ""
                raise self.error(row.line, f"expected {width} cells, got {len(row.cells)}{cause}")
            row.cells.extend([""] * (width - len(row.cells)))
        for column, cell in enumerate(rows[-1].cells if len(rows) > 2 else ()):
            if _TOTALS.fullmatch(cell) and sum(row.cells[column] == cell for row in rows) == 1:
                raise self.error(rows[-1].line, f"expected data, got a {cell!r} row; remove it")
        return rows


def _cleaned(cell: str) -> str:
    cell = cell.strip()
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    if cell.startswith("'") and is_number(cell.strip("'")):
        return cell.strip("'")
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    stripped = (line.strip() + "\n" for line in lines) if delimiter == " " else lines
    reader = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        joined = "".join(cells)
        cells = list(map(_cleaned if "'" in joined or '="' in joined else str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)
        line = reader.line_num + 1


def _holds_rows(cell: str, delimiter: str, cells: int) -> bool:
    return "\n" in cell and cell.rpartition("\n")[2].count(delimiter) >= max(cells - 1, 1)


def _fitness(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """The right delimiter gives the most rows of one width, and then the most numbers."""
    try:
        rows = list(islice(_rows(lines, delimiter), _SAMPLE_ROWS))
    except csv.Error:
        return -1, 0
    width = _usual_width(rows) if rows else 0
    whole = [row for row in rows if len(row.cells) == width]
    numbers = sum(is_number(cell) for row in whole for cell in row.cells)
    mixed = any(other in cell for row in whole[-2:] for cell in row.cells for other in "\t;|")
    suspect = delimiter == " " and any(cell.endswith(",") for row in whole for cell in row.cells)
    return (width > 1 and numbers > 0 and not suspect) * (2 - mixed), numbers


def _usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows[:_SAMPLE_ROWS])
    return max(counts, key=lambda width: (counts[width] * (2 if width > 1 else 1), width))


def _without_margin(rows: list[Row]) -> list[Row]:
    """Drop the empty columns left of a table. A title may stand in them."""
    wide = [row for row in rows if row.filled > 1]
    margin = min((next(i for i, cell in enumerate(row.cells) if cell) for row in wide), default=0)
    return [Row(row.line, row.cells[margin:] or row.cells[-1:]) for row in rows] if margin else rows


def _spans(row: Row, width: int) -> bool:
    return len(row.cells) >= width and (width == 1 or row.filled > 1 or not row.cells[0])


def _names_all(row: Row, wanted: list[str], width: int) -> bool:
    return _spans(row, width) and set(wanted) <= set(map(name_key, row.cells))


def _is_note(row: Row) -> bool:
    """A sentence under the table. One word might be a row that was cut short."""
    return len(row.cells) == 1 and " " in row.cells[0] and not is_number(row.cells[0])
