"""Formatting for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def shown(name: object) -> str:
    """Text from a file, without the control characters that a terminal would obey."""
    return str(name) if str(name).isprintable() else ascii(name)


def shape_text(shape: Iterable[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else shown(size) for size in shape)}]"


def table(title: str, rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(shown, row)) for row in rows] or [["none"]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([title, *lines])
