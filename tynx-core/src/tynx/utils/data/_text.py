"""Text and JSON records from a file."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
import warnings
from itertools import takewhile
from typing import Any

from tynx._files import HEAD_BYTES, PathLike, looks_like
from tynx.utils.data._sources import unpacked_bytes

# One legacy encoding alone: among several, a few accents in a table of numbers are too little to
# choose by, and a Western file would often be taken for a Baltic or a Cyrillic one.
_LEGACY = "cp1252"
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be", _LEGACY),
)
# DOS's end of file and a terminal's colours are no signs of binary data.
_WITHOUT_CONTROLS = bytes.maketrans(b"\x1a\x1b", b"  ")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def located(path: PathLike, line: int | None, message: str) -> str:
    """A message about a line, counted from 1 as editors and spreadsheets do."""
    return f"{os.fspath(path)}{'' if line is None else f', row {line}'}: {message}"


def warn(message: str) -> None:
    """Warn at the line that called tynx."""
    stack = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    ours = list(takewhile(lambda name: name.startswith("tynx"), modules))
    warnings.warn(message, stacklevel=len(ours) + 1)


def read_text(path: PathLike, encoding: str | None = None, advice: str = "encoding=") -> str:
    """A text file's contents, gzipped or not. A guess that is not Unicode is named in a warning.

    `advice` is how messages name the option that gives the encoding.
    """
    import chardet

    data = unpacked_bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        message = "expected text, got a workbook or a zip archive; save it as CSV"
        raise ValueError(located(path, None, message))
    if (kind := looks_like(data[:HEAD_BYTES]) or "").startswith(("a Git", "an HTML")):
        raise ValueError(located(path, None, f"expected data, got {kind}"))
    guess = None
    if encoding is None:
        guess = chardet.detect(
            data.translate(_WITHOUT_CONTROLS),
            max_bytes=len(data) + 1,
            include_encodings=_ENCODINGS,
            compat_names=False,
        )["encoding"]
    try:
        text = data.decode(encoding or guess or "utf-8").rstrip("\x1a\0")
    except LookupError:
        raise ValueError(f"{advice}: expected an encoding's name, got {encoding!r}") from None
    except UnicodeDecodeError as error:
        message = f"expected text in {encoding or 'UTF-8'}; pass the right {advice}"
        raise ValueError(located(path, data.count(b"\n", 0, error.start) + 1, message)) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(located(path, line, "expected text, got a NUL character or binary data"))
    if guess == _LEGACY:
        word = re.search(r"\w{0,20}[^\0-\x7f][^\s,;|]{0,20}", text)
        sample = f", which gives {word[0]!r}" if word else ""
        message = f"not Unicode, so the encoding is taken to be {guess} (Windows-1252){sample}"
        warn(located(path, None, f"{message}; pass {advice} to confirm it or to name another"))
    return text.removeprefix("\ufeff")


def read_records(
    path: PathLike, encoding: str | None = None, advice: str = "encoding="
) -> list[tuple[int, Any]]:
    """Each value of a JSON Lines file, or of a file that is one JSON array, after its line."""
    text = re.sub(r"\r\n?", "\n", read_text(path, encoding, advice))
    start, end = 0, len(text)
    # A file of rows that are arrays starts with a bracket too, but holds no object first.
    if opening := re.match(r"\s*\[(?=\s*\{)", text):
        closed = text.rstrip()
        if closed.endswith("]") and not re.search(r"\]\s*\n\s*\[\s*\{", text):
            start, end = opening.end(), len(closed) - 1
    decoder, records, line, counted = json.JSONDecoder(object_pairs_hook=_object), [], 1, 0
    while (gap := _BETWEEN_RECORDS.match(text, start)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(located(path, line, f"expected JSON: {error.msg} ({place})")) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(located(path, line, f"expected JSON: {error}")) from None
        records.append((line, value))
    return records


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return found
