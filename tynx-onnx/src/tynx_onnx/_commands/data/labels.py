"""Labels as the data has them, and as classes, sets of classes or numbers."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tynx_onnx._commands.feeds import Array

_SEPARATORS = (";", "|", ",")


@dataclass
class Labels:
    """Numbers, words, or both where a table's cells are numbers."""

    source: str
    """Where they come from, for messages."""
    numbers: Array | None = None
    """A row for each sample."""
    words: Sequence[str] | None = None
    names: list[str] = field(default_factory=list)
    """Of the columns of `numbers`, if they have any."""
    check_spelling: Callable[[], object] = lambda: None

    @property
    def are_flags(self) -> bool:
        numbers = self.numbers
        return numbers is not None and numbers.shape[1] > 1 and bool(np.isin(numbers, (0, 1)).all())

    @property
    def are_one_hot(self) -> bool:
        return (
            self.numbers is not None and self.are_flags and bool((self.numbers.sum(1) == 1).all())
        )

    @property
    def are_lists(self) -> bool:
        """Whether the words are lists. "Paris, Texas" is one only if both parts stand alone."""
        distinct = set(self.words or ()) if self.numbers is None else set()
        return any(_bracketed(word) is not None for word in distinct) or any(
            distinct.issuperset(_parts(word, separator))
            for separator in _SEPARATORS
            for word in distinct
            if separator in word
        )

    def classes(self) -> tuple[list[str], Array]:
        """The distinct labels in order, and each sample's position among them."""
        numbers, words = self.numbers, self.words
        if numbers is not None and self.are_one_hot:
            if self.names:
                return self.names, numbers.argmax(1)
            numbers = numbers.argmax(1)[:, None]
        if numbers is None:
            self.check_spelling()
            return _numbered(words or ())
        if numbers.shape[1] != 1:
            raise ValueError(
                f"expected one label for each sample, but {self.source} has {numbers.shape[1]}"
            )
        values = numbers[:, 0].tolist()
        words = [str(int(x) if x == int(x) else x) for x in values] if words is None else words
        are_whole = not (numbers % 1).any()
        names = list(map(_whole_name, words, values)) if are_whole else words
        keys = dict(zip(names, values, strict=True))
        return _numbered(names, lambda name: (keys[name], name))

    def sets(self) -> tuple[list[str], Array]:
        """The classes, and for each sample a row that has 1 for those that it is in."""
        if self.numbers is not None and np.isin(self.numbers, (0, 1)).all():
            count = self.numbers.shape[1]
            return self.names or list(map(str, range(count))), self.numbers.astype(np.float32)
        if self.words is None:
            raise ValueError(f"expected a 0 or a 1 for each class, but {self.source} has others")
        distinct = set(self.words)
        separator = next((x for x in _SEPARATORS if any(x in word for word in distinct)), None)
        alone = {word for word in distinct if " " not in word}
        if separator is None and any(alone.issuperset(x.split()) for x in distinct - alone):
            separator = " "
        lists = {word: _listed(word, separator or ";") for word in distinct}
        classes, _ = _numbered([name for names in lists.values() for name in names])
        spellings: dict[str, str] = {}
        for name in classes:
            if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
                raise ValueError(f"{self.source} has both {other!r} and {name!r}; use one spelling")
        rows = {word: [name in names for name in classes] for word, names in lists.items()}
        return classes, np.array([rows[word] for word in self.words], np.float32)

    def values(self) -> Array:
        """A row of numbers for each sample."""
        if self.numbers is not None:
            return self.numbers.astype(np.float64)
        for word in self.words or ():
            if not re.fullmatch(r"-?\d+(\.\d+)?", word):
                raise ValueError(f"expected numbers to predict, but {self.source} has {word!r}")
        return np.array(self.words, np.float64)[:, None]


def array_labels(array: Array, source: str) -> Labels:
    rows = array[:, None] if array.ndim == 1 else array
    if rows.ndim != 2 or not rows.size or (rows.dtype.kind not in "biuf" and rows.shape[1] > 1):
        raise ValueError(f"expected one label for each sample, got the shape {list(array.shape)}")
    if rows.dtype.kind not in "biuf":
        words = np.char.decode(rows, "utf-8") if rows.dtype.kind == "S" else rows.astype(str)
        return Labels(source, words=words[:, 0].tolist())
    if not (finite := np.isfinite(rows).all(1)).all():
        raise ValueError(f"sample {finite.argmin()} of {source} has a NaN or an infinity")
    return Labels(source, rows)


def _whole_name(word: str, value: float) -> str:
    """Digits stay as they are written, so that 007 is not 7. But 7.0 and 7e+00 are."""
    return word.lower() if word.isdecimal() or word.isalpha() else str(int(value))


def _numbered(
    names: Sequence[str], key: Callable[[str], tuple[float, str]] | None = None
) -> tuple[list[str], Array]:
    distinct = set(names)
    if key is None and all(name.isdecimal() and name == str(int(name)) for name in distinct):
        classes = sorted(distinct, key=int)
    else:
        classes = sorted(distinct, key=key)
    positions = {name: index for index, name in enumerate(classes)}
    return classes, np.array([positions[name] for name in names], np.int64)


def _bracketed(word: str) -> list[str] | None:
    """The items of a list as JSON and pandas write one."""
    if word[:1] == "[" and word[-1:] == "]":
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy puts no commas between the items, which Python would join into one.
            return [str(item).strip() for item in ast.literal_eval(word.replace("' '", "', '"))]
    return None


def _parts(word: str, separator: str) -> list[str]:
    return [part.strip() for part in word.split(separator) if part.strip()]


def _listed(word: str, separator: str) -> list[str]:
    items = _bracketed(word)
    return _parts(word.removeprefix("[").removesuffix("]"), separator) if items is None else items
