"""Which of a table's columns hold the samples, and which the labels."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tynx.extend.data import Table
from tynx_onnx._commands.data.samples import Wanted

IMAGE_NAME = re.compile(r"\w\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|avif|p[pg]m)\b", re.I)

_LABEL = ("label", "class", "target")
# Among numbers these could as well name features.
_LABEL_OF_TEXT = (
    *_LABEL,
    *("labels", "classes", "targets", "y", "tags", "category", "categories", "intent", "topic"),
    *("topics", "sentiment", "score", "similarity", "rating"),
)
_TEXT = re.compile(
    r"(text|sentence|question|query|anchor|premise|answer|passage|document|positive|hypothesis"
    r"|negative)[ _-]?[ab12]?",
    re.I,
)
_PLACE_IN_PAIR = {"anchor": 0, "query": 0, "question": 0, "premise": 0, "negative": 2}
_BOOKKEEPING = re.compile(r"(.*[ _-])?(u{0,2}id|idx|index|no|url|date|time|timestamp|split)", re.I)
_FLAGS = {"0", "1", "0.0", "1.0", "true", "false"}
_LABEL_WORDS = 4


class Columns(NamedTuple):
    samples: list[int]
    labels: list[int]


def names_in(option: str | None) -> list[str]:
    return [name.strip() for name in (option or "").split(",") if name.strip()]


def _positions(table: Table, option: str | None) -> list[int]:
    def position(name: str) -> int:
        is_number = name.lstrip("-").isdecimal()
        is_name = is_number and abs(int(name)) >= len(table.names) and table.find(name)
        return table.position(int(name) if is_number and not is_name else name)

    return list(map(position, [option] if option and table.find(option) else names_in(option)))


def _chosen(table: Table, arguments: argparse.Namespace, usual: Sequence[str]) -> Columns:
    """What the options choose, and else a column with the first of the usual names for labels."""
    samples, labels = _positions(table, arguments.features), _positions(table, arguments.label)
    if both := set(samples) & set(labels):
        raise table.error(None, f"--features and --label both name {table.names[both.pop()]!r}")
    named = [c for c, name in enumerate(table.names) if name.lower() in usual and c not in samples]
    named.sort(key=lambda column: table.names[column].lower() not in _LABEL)
    return Columns(samples, labels or named[:1])


def _are_flags(table: Table, columns: Sequence[int]) -> bool:
    return all(cell.lower() in _FLAGS for column in columns for cell in set(table.columns[column]))


def of_numbers(table: Table, arguments: argparse.Namespace, wanted: Wanted) -> Columns:
    samples, labels = _chosen(table, arguments, _LABEL)
    known = [found[0] for found in map(table.find, wanted.features) if len(found) == 1]
    if table.has_header and len(set(known) - set(labels)) == len(wanted.features):
        samples = samples or known
    sizes = [size if isinstance(size, int) else 0 for size in wanted.inputs[0].shape[1:]]
    takes = math.prod(sizes) if sizes else 0
    rest = [column for column in table.data_columns() if column not in samples + labels]
    rest = _without_remarks(table, rest, (0 if samples else takes) + (not labels))
    is_list = any(table.columns[column][0].startswith("[") for column in rest[:1])
    spare = len(rest) - (0 if samples else 1 if is_list else takes)
    if wanted.output is None and not labels:
        is_text = bool(rest) and not table.is_numeric(rest[-1]) and not is_list
        labels = rest[len(rest) - spare :] if takes and 0 < spare < takes else rest[-1:] * is_text
    elif not labels:
        several = rest[-spare:] if spare > 1 and (samples or len(sizes) == 1) else []
        labels = several if several and _are_labels(table, several, wanted) else rest[-1:]
    samples = samples or [column for column in rest if column not in labels]
    if not samples:
        raise table.error(None, f"expected columns of features, got only {table.names}")
    if len(sizes) == 1 and takes and len(samples) != takes and not is_list:
        names = [table.names[column] for column in samples]
        raise table.error(
            None,
            f"the model takes samples of shape [{takes}], but {len(samples)} columns are left "
            f"beside the labels ({', '.join(names[:12])}{', ...' * (len(names) > 12)}); "
            "name the right ones with --features or --label",
        )
    return Columns(samples, labels)


def _are_labels(table: Table, columns: Sequence[int], wanted: Wanted) -> bool:
    """Whether the columns that the model has no input for are all labels, and none is an id."""
    if any(_BOOKKEEPING.fullmatch(name) for name in table.names):
        return False
    if _are_flags(table, columns):
        return True
    has_outputs = wanted.output is not None and wanted.output.shape[-1:] == [len(columns)]
    last = set(table.columns[columns[-1]])
    ends_in_classes = len(last) <= len(columns) or not table.is_numeric(columns[-1])
    return (has_outputs or wanted.task == "regression") and not ends_in_classes


def of_texts(table: Table, arguments: argparse.Namespace, wanted: Wanted) -> Columns:
    samples, labels = _chosen(table, arguments, _LABEL_OF_TEXT)
    rest = _unclaimed(table, samples + labels)
    if not samples:
        words = [column for column in rest if not table.is_numeric(column)]
        named = [column for column in words if _TEXT.fullmatch(table.names[column])]
        varied = [c for c in words if wanted.task == "embeddings" or not _repeats(table, c)]
        samples = named if len(named) > 1 or (named and labels) else sorted({*named, *varied})
        samples = samples or words[:1]
        if wanted.task not in (None, "embeddings") and not labels and samples == rest:
            samples = samples[:-1]
        samples.sort(key=lambda column: _PLACE_IN_PAIR.get(table.names[column].lower(), 1))
    others = [column for column in rest if column not in samples]
    if not 0 < len(samples) <= (2 if labels or others else 3):
        got = [table.names[column] for column in samples] or "none"
        raise table.error(None, f"expected a text or a pair of them, got {got}; see --features")
    if wanted.task == "embeddings":  # Only a score says anything of a pair.
        labels, others = ([c for c in each if table.is_numeric(c)] for each in (labels, others))
    return Columns(samples, labels or _remaining_labels(table, others, wanted))


def of_images(table: Table, arguments: argparse.Namespace, wanted: Wanted) -> Columns:
    samples, labels = _chosen(table, arguments, _LABEL_OF_TEXT)
    samples = samples or [c for c, cells in enumerate(table.columns) if IMAGE_NAME.search(cells[0])]
    if len(samples) != 1:
        got = [table.names[column] for column in samples] or "none"
        raise table.error(None, f"expected one column of images, got {got}; see --features")
    return Columns(samples, labels or _remaining_labels(table, _unclaimed(table, samples), wanted))


def _unclaimed(table: Table, claimed: Sequence[int]) -> list[int]:
    free = [column for column in table.data_columns() if column not in claimed]
    free = [column for column in free if not _BOOKKEEPING.fullmatch(table.names[column])]
    return _without_remarks(table, free, 2 - len(claimed))


def _without_remarks(table: Table, columns: list[int], needed: int) -> list[int]:
    """Drop the columns that have one text in every row, if enough others remain."""
    varied = [c for c in columns if len(set(table.columns[c])) > 1 or table.is_numeric(c)]
    return varied if len(varied) >= needed else columns


def _repeats(table: Table, column: int) -> bool:
    """Labels are short, and are made of the same few words."""
    cells = table.columns[column]
    words = sum(len(cell.split()) for cell in cells) / len(cells)
    distinct = {part for cell in cells for part in re.split("[;|]", cell)}
    return words < _LABEL_WORDS and 2 * words * len(distinct) <= len(cells)


def _remaining_labels(table: Table, others: list[int], wanted: Wanted) -> list[int]:
    if wanted.output is None:
        return []
    fit = wanted.output.shape[1:] == [len(others)] and all(map(table.is_numeric, others))
    if len(others) > 1 and not _are_flags(table, others) and not fit:
        names = [table.names[column] for column in others]
        raise table.error(None, f"cannot tell which of {names} holds the labels; pass --label")
    return others
