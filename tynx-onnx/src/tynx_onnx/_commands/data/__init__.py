"""Whatever a command takes as data, in the form that a model takes it."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tynx_onnx._commands.data.arrays import from_numpy_file
from tynx_onnx._commands.data.folders import from_folder
from tynx_onnx._commands.data.samples import Data, Wanted, fixed_batch
from tynx_onnx._commands.data.tables import JSON_SUFFIXES, from_table
from tynx_onnx._commands.feeds import Array
from tynx_onnx._ir.interface import ValueInfo

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", *JSON_SUFFIXES)


def read_data(arguments: argparse.Namespace, wanted: Wanted) -> Data:
    path = Path(arguments.data)
    expected = "expected a folder of images, JSON Lines, an .npz or a CSV"
    if path.is_dir():
        return from_folder(arguments, wanted)
    if not path.is_file():
        raise FileNotFoundError(f"{expected}, but {arguments.data!r} does not exist")
    if path.suffix.lower() in (".npz", ".npy"):
        return from_numpy_file(arguments, wanted)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return from_table(arguments, wanted)
    raise ValueError(f"{expected}, got {arguments.data!r}")


def repeat_preprocessing(arguments: argparse.Namespace, metadata: Mapping[str, str]) -> None:
    """Give the options that are left out the values with which `finetune` tuned this model."""
    steps = metadata.get("preprocessing", "")
    for option, word in (("mean", "minus"), ("std", "over")):
        found = re.search(rf", {word} (-?[\d.e+-]+(?:,-?[\d.e+-]+)*)", steps)
        if found and getattr(arguments, option) is None:
            setattr(arguments, option, list(map(float, found[1].split(","))))
    if (size := re.match(r"(?:RGB|grey), (\d+)x(\d+)", steps)) and arguments.image_size is None:
        arguments.image_size = [int(size[1]), int(size[2])]
    if (length := re.match(r"up to (\d+) tokens", steps)) and arguments.max_length is None:
        arguments.max_length = int(length[1])


def read_feeds(
    arguments: argparse.Namespace,
    inputs: Sequence[ValueInfo],
    *,
    limit: int | None = None,
    batch_size: int = 1,
) -> Iterator[dict[str, Array]]:
    """Batches of the data, which needs no labels: all, or `limit` samples from all over it."""
    data = read_data(arguments, Wanted(inputs))
    chosen = np.sort(np.random.default_rng(0).permutation(data.count)[:limit])
    fixed = fixed_batch(inputs[0])
    size = fixed or batch_size
    parts = (chosen[start : start + size] for start in range(0, len(chosen), size))
    batches = (data.rows(np.resize(part, fixed or len(part)).tolist()) for part in parts)
    return ({x.name: array for x, array in zip(inputs, batch, strict=True)} for batch in batches)
