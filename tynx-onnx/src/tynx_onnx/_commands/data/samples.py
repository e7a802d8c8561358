"""What every reader of data gives, and what it is told."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tynx_onnx._commands.feeds import Array
from tynx_onnx._ir.interface import ValueInfo

if TYPE_CHECKING:
    from tynx_onnx._commands.data.labels import Labels
    from tynx_onnx._commands.data.masks import Masks
    from tynx_onnx._commands.data.texts import Texts

Rows: TypeAlias = Callable[[Sequence[int]], list[Array]]


class Wanted(NamedTuple):
    """The model that the data is for."""

    inputs: Sequence[ValueInfo]
    output: ValueInfo | None = None
    """What labels are compared with. Without one, none are needed."""
    task: str | None = None
    features: Sequence[str] = ()
    """The columns of numbers that the model was tuned on, in its order."""


@dataclass
class Data:
    count: int
    rows: Rows
    """The model's inputs for some samples."""
    fingerprint: str
    labels: Labels | None = None
    masks: Masks | None = None
    texts: Texts | None = None
    preprocessing: str = ""
    """What is done to an image or a text, and so must be done to those that the model gets."""
    columns: Sequence[str] = ()
    """The names of the table's columns that hold the samples."""


def fixed_batch(info: ValueInfo) -> int | None:
    return info.shape[0] if info.shape and isinstance(info.shape[0], int) else None


def listing_digest(paths: Iterable[str], root: Path) -> str:
    listing = [(os.path.relpath(path, root), os.path.getsize(path)) for path in paths]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()
