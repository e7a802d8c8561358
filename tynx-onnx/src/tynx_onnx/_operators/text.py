"""Strings, n-grams and encoded images. These run on the host."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _strings(texts: Iterable[str], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.array(list(texts), object).reshape(shape)


@lowers("StringConcat", since=20)
def string_concat(x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
    pairs = np.broadcast(x, y)
    return _strings((first + second for first, second in pairs), pairs.shape)


def compiled_pattern(pattern: str) -> re.Pattern[str]:
    """A pattern in RE2's syntax."""
    # Python would read these parts of RE2's syntax as something else.
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise NotImplementedError(f"expected a pattern without POSIX classes, got {pattern!r}")
    # In RE2, \d and \w are ASCII, but case folding is not.
    flags = re.ASCII if re.search(r"\\[bdswBDSW]", pattern) else re.NOFLAG
    try:
        return re.compile(pattern, flags)
    except re.error as error:
        raise ValueError(f"cannot read the pattern {pattern!r}: {error}") from None


@lowers("RegexFullMatch", since=20)
def regex_full_match(x: NDArray[Any], *, pattern: str = "") -> NDArray[Any]:
    compiled = compiled_pattern(pattern)
    return np.array([bool(compiled.fullmatch(text)) for text in x.flat], bool).reshape(x.shape)


@lowers("StringSplit", since=20)
def string_split(
    x: NDArray[Any], *, delimiter: str = "", maxsplit: int = -1
) -> tuple[NDArray[Any], NDArray[Any]]:
    rows = [text.split(delimiter or None, maxsplit) for text in x.flat]
    width = max(map(len, rows), default=0)
    parts = (part for row in rows for part in row + [""] * (width - len(row)))
    counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
    return _strings(parts, (*x.shape, width)), counts


@lowers("StringNormalizer", since=10, eager=True, ignores=("locale",))
def string_normalizer(
    x: NDArray[Any],
    *,
    case_change_action: Literal["NONE", "LOWER", "UPPER"] = "NONE",
    is_case_sensitive: int = 0,
    stopwords: list[str] | None = None,
) -> NDArray[Any]:
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"expected strings of shape [n] or [1, n], got {list(x.shape)}")
    key = str if is_case_sensitive else str.lower
    change = _CASE_CHANGES[case_change_action]
    dropped = {key(word) for word in stopwords or ()}
    kept = [change(text) for text in x.flat if key(text) not in dropped] or [""]
    return _strings(kept, (*x.shape[:-1], len(kept)))


def _ngrams(tokens: list[Any], length: int, max_skip: int) -> Iterator[tuple[Any, ...]]:
    for step in range(1, min(max_skip, len(tokens)) + 2 if length > 1 else 2):
        yield from zip(*(tokens[part * step :] for part in range(length)), strict=False)


@lowers("TfIdfVectorizer", since=9, eager=True)
def tf_idf(
    ctx: Context,
    x: NDArray[Any],
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    pool_strings: list[str] | None = None,
    weights: list[float] | None = None,
) -> NDArray[Any]:
    if x.ndim > 2:
        raise ValueError(f"expected tokens of shape [n] or [batch, n], got {list(x.shape)}")

    def build() -> tuple[dict[tuple[Any, ...], int], int, NDArray[Any]]:
        pool: list[Any] = pool_strings or pool_int64s or []
        sections = zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True)
        grams = [
            tuple(pool[at : at + length])
            for length, (start, stop) in enumerate(sections, 1)
            for at in range(start, stop, length)
        ]
        columns = dict(zip(grams, ngram_indexes, strict=True))
        return columns, max(ngram_indexes) + 1, np.array(weights or [], np.float32)

    columns, width, scales = ctx.remembered(build)
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), width), np.float32)
    for row, tokens in zip(counts, rows, strict=True):
        for length in range(min_gram_length, min(max_gram_length, len(tokens)) + 1):
            found = map(columns.get, _ngrams(tokens, length, max_skip_count))
            np.add.at(row, [column for column in found if column is not None], np.float32(1))
    if mode == "IDF":
        counts = counts.clip(max=1)
    if mode != "TF" and weights:
        # By output column, as ONNX's reference and ONNX Runtime both read them.
        counts[:, : len(weights)] *= scales
    return counts if x.ndim == 2 else counts[0]


@lowers("ImageDecoder", since=20, eager=True)
def image_decoder(
    stream: NDArray[Any], *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB"
) -> NDArray[Any]:
    try:
        from PIL import Image
    except ImportError:
        raise NotImplementedError("decoding an image needs Pillow: pip install pillow") from None
    gray = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.array(image.convert("L" if gray else "RGB"))
    except (OSError, SyntaxError, ValueError):
        return np.zeros((0, 0, 1 if gray else 3), np.uint8)  # As the operator is defined.
    if gray:
        return pixels[:, :, None]
    return np.ascontiguousarray(pixels[:, :, ::-1]) if pixel_format == "BGR" else pixels
