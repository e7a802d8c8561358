"""What a Trainer shows and writes as it goes."""

from __future__ import annotations

import csv
import io
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tynx import _files

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.1


class Progress:
    """A bar while an epoch runs, on a terminal, and one line when it ends."""

    def __init__(self, shown: bool, title: str, total: int | None) -> None:
        self._shown, self._title, self._total = shown, title, total
        self._animated = shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._started, self._drawn, self._width = time.monotonic(), 0.0, 0

    def _write(self, text: str, end: str) -> None:
        line = f"\r{text.ljust(self._width)}" if self._animated else text
        self._width = len(text)
        print(line, end=end, file=sys.stderr, flush=True)

    def update(self, done: int, loss: float) -> None:
        now = time.monotonic()
        if self._animated and now - self._drawn >= _REDRAW_SECONDS:
            self._drawn, place = now, str(done)
            if self._total:
                bar = "#" * min(_BAR_WIDTH * done // self._total, _BAR_WIDTH)
                left = (now - self._started) * max(self._total - done, 0) / done
                place = f"[{bar:.<{_BAR_WIDTH}}] {done}/{self._total}  {left:.0f}s left"
            self._write(f"{self._title}  {place}  loss {loss:.4g}", "")

    def finish(self, record: Mapping[str, float]) -> None:
        if self._shown:
            figures = [f"{k} {v:.4g}" for k, v in record.items() if k not in ("epoch", "step")]
            seconds = f"{time.monotonic() - self._started:.1f}s"
            self._write("  ".join([self._title, *figures, seconds]), "\n")


def write_csv(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write the whole log again, so that a resumed run neither repeats nor loses a row."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
    writer.writeheader()
    writer.writerows(history)
    with _files.replacing(path) as stream:
        stream.write(text.getvalue().encode())
