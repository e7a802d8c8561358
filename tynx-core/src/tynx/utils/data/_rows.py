"""Cutting a CSV file's lines into cells, and choosing the delimiter to cut at."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tynx.utils.data._numbers import is_number

SAMPLE_ROWS = 200
_DELIMITERS = ("\t", ";", "|", ",", " ")
_STRAY_QUOTE = re.compile(r'(^|\t) *"(?!([^"\t]|"")*" *(\t|$))')


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the empty ones at the end."""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def split_rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank."""
    stripped = (line.strip() + "\n" for line in lines) if delimiter == " " else lines
    quote = None if delimiter == "\t" and _quotes_are_text(lines) else '"'
    reader = csv.reader(stripped, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    line = 1
    for cells in reader:
        joined = "".join(cells)
        cells = list(map(_cleaned if "'" in joined or '="' in joined else str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)
        line = reader.line_num + 1


def _quotes_are_text(lines: Sequence[str]) -> bool:
    """Files of sentences between tabs seldom escape a quote, and never break a row over lines."""
    counts = {line.count("\t") for line in lines if line.strip()}
    return len(counts) == 1 and any('"' in x and _STRAY_QUOTE.search(x) for x in lines)


def _cleaned(cell: str) -> str:
    cell = cell.strip()
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    if cell.startswith("'") and is_number(cell.strip("'")):
        return cell.strip("'")
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows[:SAMPLE_ROWS])
    return max(counts, key=lambda width: (counts[width] * (2 if width > 1 else 1), width))


def find_delimiter(lines: Sequence[str], has_text: bool) -> str:
    sample = lines[: 50 * SAMPLE_ROWS]

    def fitness(delimiter: str) -> tuple[float, ...]:
        try:
            rows = list(islice(split_rows(sample, delimiter), SAMPLE_ROWS))
        except csv.Error:
            return (-1,)
        width = usual_width(rows) if rows else 0
        whole = [row for row in rows if len(row.cells) == width]
        if not has_text:
            return _fitness_for_numbers(whole, width, delimiter)
        # Sentences have commas of their own, but a header has none.
        starts = next((index for index, row in enumerate(rows) if len(row.cells) == width), 0)
        return width > 1 and delimiter != " ", len(whole) / max(len(rows), 1), -starts

    return max(_DELIMITERS, key=fitness)


def _fitness_for_numbers(whole: Sequence[Row], width: int, delimiter: str) -> tuple[int, int]:
    """The right delimiter gives the most rows of one width, and then the most numbers."""
    numbers = sum(is_number(cell) for row in whole for cell in row.cells)
    mixed = any(other in cell for row in whole[-2:] for cell in row.cells for other in "\t;|")
    suspect = delimiter == " " and any(cell.endswith(",") for row in whole for cell in row.cells)
    return (width > 1 and numbers > 0 and not suspect) * (2 - mixed), numbers


def first_open_quote(rows: Sequence[Row], delimiter: str, has_text: bool) -> Row | None:
    """The first row in which an unclosed quote has swallowed the rows after it."""
    tall = (row for row in rows if "\n" in "".join(row.cells))
    broken = [(row, cell) for row in tall for cell in row.cells if "\n" in cell]
    # A text may well have lines with commas, so only a line that holds a label counts there.
    ends = {row.cells[side] for row in rows if row.filled > 1 for side in (0, -1) if broken}
    for row, cell in broken:
        first, *_, last = (line.split(delimiter) for line in cell.split("\n"))
        if has_text:
            labels = [parts[side] for parts, side in ((first, -1), (last, 0)) if len(parts) > 1]
            if any(label.strip(' "') in ends for label in labels if label.strip()):
                return row
        elif len(last) >= max(len(row.cells), 2):
            return row
    return None
