"""Strings, n-grams and encoded images. These run on the host."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from operator import truth
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._ir.values import Known
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}
_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@lowers("StringConcat", since=20, eager=True)
def string_concat(x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.add(x, y), object)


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


@lowers("RegexFullMatch", since=20, eager=True)
def regex_full_match(ctx: Context, x: NDArray[Any], *, pattern: str = "") -> NDArray[Any]:
    matches = map(ctx.remembered(lambda: compiled_pattern(pattern)).fullmatch, x.ravel().tolist())
    return np.frombuffer(bytearray(map(truth, matches)), bool).reshape(x.shape)


def padded_rows(rows: list[list[str]], width: int, filler: str, shape: tuple[int, ...]) -> Known:
    """Lists of strings, one for each position of `shape`, filled up to a last axis of `width`."""
    for row in rows:
        if len(row) < width:
            row += [filler] * (width - len(row))
    flat = np.fromiter(chain.from_iterable(rows), object, len(rows) * width)
    return Known(flat.reshape(*shape, width), "string", is_new=True)


@lowers("StringSplit", since=20, eager=True)
def string_split(
    x: NDArray[Any], *, delimiter: str = "", maxsplit: int = -1
) -> tuple[Known, Known]:
    rows = list(map(str.split, x.ravel().tolist(), repeat(delimiter or None), repeat(maxsplit)))
    counts = np.fromiter(map(len, rows), np.int64, x.size).reshape(x.shape)
    return padded_rows(rows, int(counts.max(initial=0)), "", x.shape), Known(counts, is_new=True)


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
    texts = x.ravel().tolist()
    texts = [text for text in texts if key(text) not in dropped] if dropped else texts
    kept = list(map(change, texts)) or [""]
    return np.array(kept, object).reshape(*x.shape[:-1], len(kept))


class _Grams:
    """The n-grams of a pool, as a tree of their beginnings that whole arrays of tokens descend.

    Tokens and the tree's nodes are numbered from 1, and 0 stands for any that the pool lacks.
    """

    def __init__(self, pool: list[Any], starts: list[int], columns: list[int]) -> None:
        self.tokens = {token: number for number, token in enumerate(dict.fromkeys(pool), 1)}
        sections = zip(starts, [*starts[1:], len(pool)], strict=True)
        grams = [
            pool[at : at + length]
            for length, (start, stop) in enumerate(sections, 1)
            for at in range(start, stop, length)
        ]
        # A token is the node of the n-grams that begin with it.
        self._base, children, ends = len(self.tokens) + 1, dict[int, int](), {}
        for gram, column in zip(grams, columns, strict=True):
            node = self.tokens[gram[0]]
            for token in gram[1:]:
                edge = node * self._base + self.tokens[token]
                node = children.setdefault(edge, self._base + len(children))
            ends[node] = column
        self._edges, self._children = np.array([(0, 0), *sorted(children.items())]).T.copy()
        self.columns = np.full(self._base + len(children), -1)
        self.columns[list(ends)] = list(ends.values())
        self.width = max(columns) + 1

    def below(self, nodes: NDArray[Any], tokens: NDArray[Any]) -> NDArray[Any]:
        edges = nodes * self._base + tokens
        places = np.searchsorted(self._edges, edges, "right") - 1
        return np.where(self._edges[places] == edges, self._children[places], 0)

    def found(self, tokens: NDArray[Any], lengths: range, skip: int) -> Iterator[NDArray[Any]]:
        """The nodes of each row's n-grams, for one length and one spacing after another."""
        if 1 in lengths:
            yield tokens
        for step in range(1, min(skip + 2, tokens.shape[1])):
            nodes = tokens
            for length in range(2, min(lengths.stop, (tokens.shape[1] - 1) // step + 2)):
                nodes = self.below(nodes[:, :-step], tokens[:, (length - 1) * step :])
                if length in lengths:
                    yield nodes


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

    def build() -> tuple[_Grams, NDArray[Any]]:
        grams = _Grams(pool_strings or pool_int64s or [], ngram_counts, ngram_indexes)
        return grams, np.array(weights or [], np.float32)

    (grams, scales), rows = ctx.remembered(build), np.atleast_2d(x)
    numbers = map(grams.tokens.get, rows.ravel().tolist(), repeat(0))
    tokens = np.fromiter(numbers, np.int64, rows.size).reshape(rows.shape)
    counts = np.zeros((len(rows), grams.width), np.float32)
    starts = np.arange(len(rows))[:, None] * grams.width
    for nodes in grams.found(tokens, range(min_gram_length, max_gram_length + 1), max_skip_count):
        columns = grams.columns[nodes]
        np.add.at(counts.reshape(-1), (starts + columns)[columns >= 0], np.float32(1))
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
