"""ONNX Runtime's Tokenizer, which skl2onnx writes for text. It runs on the host."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from tynx_onnx._ir.values import Known
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import MICROSOFT
from tynx_onnx._operators.text import compiled_pattern, padded_rows


def _splitter(expression: str, separators: list[str], shortest: int) -> Callable[[str], list[str]]:
    if bool(expression) == bool(separators):
        raise ValueError("expected either tokenexp or separators, and not both")
    if separators == [""]:
        return list
    if expression:
        pattern = compiled_pattern(expression)
        if "|" not in expression and not pattern.groups:
            if shortest == 1:
                return lambda text: list(filter(None, pattern.findall(text)))
            return lambda text: [token for token in pattern.findall(text) if len(token) >= shortest]
        return lambda text: [text[a:b] for a, b in _spans(pattern, text) if b - a >= shortest]
    patterns = list(map(compiled_pattern, separators))

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [part for token in tokens for part in _between(pattern, token)]
        return [token for token in tokens if len(token) >= shortest]

    return split


def _spans(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    """The longest match at each place, where Python would take the first alternative that fits."""
    if "|" not in pattern.pattern:
        yield from map(re.Match.span, pattern.finditer(text))
        return
    position = 0
    while position < len(text) and (match := pattern.search(text, position)):
        start, end = match.span()
        longer = (at for at in range(len(text), end, -1) if pattern.fullmatch(text, start, at))
        end = next(longer, end)
        yield start, end
        position = max(end, start + 1)


def _between(pattern: re.Pattern[str], text: str) -> list[str]:
    edges = [0, *itertools.chain.from_iterable(_spans(pattern, text)), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


@lowers("Tokenizer", domain=MICROSOFT, eager=True)
def tokenizer(
    ctx: Context,
    x: NDArray[Any],
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: list[str] | None = None,
    tokenexp: str = "",
) -> Known:
    if x.dtype != object or x.ndim not in (1, 2):
        raise ValueError(f"expected strings of rank 1 or 2, got {x.dtype}{list(x.shape)}")
    split = ctx.remembered(lambda: _splitter(tokenexp, separators or [], max(mincharnum, 1)))
    rows = list(map(split, x.flat))
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return padded_rows(rows, max(map(len, rows), default=0), pad_value, x.shape)
