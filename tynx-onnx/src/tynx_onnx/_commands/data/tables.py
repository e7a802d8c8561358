"""Data in a CSV or JSON Lines file: numbers, texts or the names of images, and their labels."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tynx.extend.data import Advice, Table, read_text
from tynx_onnx._commands.data import columns
from tynx_onnx._commands.data.arrays import from_arrays
from tynx_onnx._commands.data.folders import from_images, require_pictures
from tynx_onnx._commands.data.labels import Labels
from tynx_onnx._commands.data.samples import Data, Wanted
from tynx_onnx._commands.data.texts import Texts, takes_tokens
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.runs import file_digest

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FLAGS = Advice(
    encoding="--encoding",
    header="--header or --no-header",
    skip_rows="--skip-rows=",
    decimal="--decimal=. or --decimal=,",
    columns="--label and --features",
    spelling="use one spelling",
)
_GLANCE = 100_000


def from_table(arguments: argparse.Namespace, wanted: Wanted) -> Data:
    path, inputs = Path(arguments.data), wanted.inputs
    has_tokens, has_images = takes_tokens(inputs), len(inputs) == 1 and len(inputs[0].shape) > 2
    if not has_tokens and len(inputs) != 1:
        raise ValueError(f"a table gives one input, but the model takes {len(inputs)}; use an .npz")
    text = read_text(path, arguments.encoding, _FLAGS.encoding) if has_tokens or has_images else ""
    has_images = has_images and len(columns.IMAGE_NAME.findall(text[:_GLANCE])) > 1
    # A table for a model with one input may hold the ids of tokens, and not texts.
    letters, digits = (len(re.findall(kind, text[:_GLANCE])) for kind in (r"[^\W\d]", r"\d+"))
    has_texts = has_tokens and (len(inputs) > 1 or letters > 3 * digits)
    if has_texts and wanted.output is None and path.suffix.lower() == ".txt":
        return _from_texts(
            [[line for line in text.splitlines() if line.strip()]], arguments, wanted
        )

    table = _table(arguments, has_text=has_texts or has_images)
    choose = (
        columns.of_texts if has_texts else columns.of_images if has_images else columns.of_numbers
    )
    samples, chosen = choose(table, arguments, wanted)
    if has_texts or has_images:
        for column in samples:
            if "" in table.columns[column]:
                raise table.bad_cell(column, "", "a text" if has_texts else "an image's name")
    if has_texts:
        data = _from_texts([table.columns[column] for column in samples], arguments, wanted)
    elif has_images:
        paths = _image_paths(table, samples[0], path.parent)
        data = from_images(paths, path.parent, require_pictures(arguments, wanted))
        data.fingerprint += file_digest(path)
    else:
        numeric = [*samples, *(column for column in chosen if _are_numbers(table, column, wanted))]
        is_list = len(samples) == 1 and table.columns[samples[0]][0].startswith("[")
        table.decimal = table.decimal or table.decimal_mark(numeric)
        features = _lists(table, samples[0]) if is_list else table.numbers(samples)
        data = from_arrays([features.astype(np.float32)], arguments, inputs, len(table.lines))
    if chosen and wanted.output is not None:
        data.labels = _labels(table, chosen, wanted)
    if table.has_header and not has_images:
        data.columns = [table.names[column] for column in samples]
    return data


def _table(arguments: argparse.Namespace, has_text: bool) -> Table:
    if arguments.data.lower().removesuffix(".gz").endswith(JSON_SUFFIXES):
        return Table.from_json(arguments.data, encoding=arguments.encoding, advice=_FLAGS)
    named = columns.names_in(arguments.label) + columns.names_in(arguments.features)
    return Table.from_csv(
        arguments.data,
        [name for name in named if not name.lstrip("-").isdecimal()],
        has_text=has_text,
        delimiter=arguments.delimiter,
        decimal=arguments.decimal,
        encoding=arguments.encoding,
        header=arguments.header,
        skip_rows=arguments.skip_rows or 0,
        advice=_FLAGS,
    )


def _from_texts(
    cells: Sequence[Sequence[str]], arguments: argparse.Namespace, wanted: Wanted
) -> Data:
    texts = Texts(cells, arguments, wanted.inputs)
    fingerprint = file_digest(Path(arguments.data)) + file_digest(texts.path)
    steps = f"up to {texts.length} tokens"
    return Data(len(cells[0]), texts.joined, fingerprint, texts=texts, preprocessing=steps)


def _image_paths(table: Table, column: int, folder: Path) -> list[str]:
    """Names are relative to the table, or to a folder beside it that has them all."""
    names = [cell.replace("\\", "/") for cell in table.columns[column]]
    roots = [folder, *sorted(entry for entry in folder.iterdir() if entry.is_dir())]
    found = [root for root in roots if (root / names[0]).is_file()] or [folder]
    if len(found) > 1 and found[0] != folder:
        message = f"both {found[0]} and {found[1]} have {names[0]!r}; put the folder in the names"
        raise table.error(table.lines[0], message)
    for name, cell in zip(names, table.columns[column], strict=True):
        if not (found[0] / name).is_file():
            raise table.bad_cell(column, cell, f"the name of an image in {found[0]}")
    return [str(found[0] / name) for name in names]


def _list(cell: str) -> Array | None:
    try:
        array = np.array(json.loads(cell))
    except (ValueError, RecursionError):
        return None
    return array if array.ndim and array.dtype.kind in "biuf" and np.isfinite(array).all() else None


def _lists(table: Table, column: int) -> Array:
    rows: list[Array] = []
    for cell in table.columns[column]:
        row = _list(cell)
        if row is None or (rows and row.shape != rows[0].shape):
            raise table.bad_cell(column, cell, "a list of numbers, as long as the others")
        rows.append(row)
    return np.stack(rows)


def _are_numbers(table: Table, column: int, wanted: Wanted) -> bool:
    """A task that takes any words as labels takes "5 kg" and "1,3" as they are."""
    if wanted.task == "multi-label":
        return set(table.columns[column]) <= {"0", "1"}
    if wanted.task == "classification":
        try:
            table.numbers([column])
        except ValueError:
            return False
    return wanted.task == "regression" or table.is_numeric(column)


def _described(table: Table, chosen: Sequence[int]) -> str:
    names = ", ".join(repr(table.names[column]) for column in chosen)
    return f"the column{'s' * (len(chosen) > 1)} {names}"


def _labels(table: Table, chosen: Sequence[int], wanted: Wanted) -> Labels:
    source, column = _described(table, chosen), chosen[0]
    names = [table.names[each] for each in chosen] if table.has_header else []
    if len(chosen) > 1:
        return Labels(source, table.numbers(chosen), names=names)
    cells = table.columns[column]
    if cells[0].startswith("["):
        rows = [row for row in map(_list, set(cells)) if row is not None and row.ndim == 1]
        is_matrix = len(rows) == len(set(cells)) and len({row.shape for row in rows}) == 1
        # Lists of other whole numbers are the classes that each sample is in.
        are_indices = all(row.dtype.kind == "i" for row in rows) and any(
            (x > 1).any() for x in rows
        )
        if wanted.task == "regression" or (is_matrix and not are_indices):
            return Labels(source, _lists(table, column).reshape(len(cells), -1))
    if _are_numbers(table, column, wanted):
        return Labels(source, table.numbers(chosen), cells, names)
    return Labels(source, words=cells, check_spelling=lambda: table.classes(column))
