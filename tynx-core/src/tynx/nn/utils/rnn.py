"""Batches of sequences that differ in length. Packing reads the lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tynx._engine.tensor import Tensor
from tynx._engine.transfer import upload
from tynx._errors import ShapeError
from tynx._ops.shapes import cat, stack
from tynx.nn._functional.padding import pad

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


class PackedSequence(NamedTuple):
    """The elements of sequences without padding: step by step, longest sequence first."""

    data: Tensor
    batch_sizes: Tensor
    """How many sequences reach each step."""
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """The same sequences, with their data moved or cast."""
        return self._replace(data=self.data.to(*args, **kwargs))


def _places(batch_sizes: Tensor, order: Tensor | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """The step and the sequence of each packed element."""
    sizes = batch_sizes.numpy()
    steps, ranks = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    return steps, ranks if order is None else order.numpy()[ranks]


def _repacked(padded: Tensor, like: PackedSequence) -> PackedSequence:
    return like._replace(data=padded[_places(like.batch_sizes, like.sorted_indices)])


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pack a batch (steps, batch, …). With `enforce_sorted` the lengths must not rise."""
    padded = input.transpose(0, 1) if batch_first else input
    counts = np.asarray(lengths, np.int64)
    if counts.shape != padded.shape[1:2] or not 0 < counts.min() <= counts.max() <= len(padded):
        raise ShapeError(
            f"pack_padded_sequence: expected {padded.shape[1]} lengths from 1 to {len(padded)}, "
            f"got {counts.tolist()}"
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise ShapeError(
            "pack_padded_sequence: expected the longest sequence first, or enforce_sorted=False; "
            f"got lengths {counts.tolist()}"
        )
    order = np.argsort(-counts, kind="stable")
    sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    fields = [sizes] if enforce_sorted else [sizes, order, np.argsort(order)]
    layout = [upload(field.astype(np.int64), input.device) for field in fields]
    return _repacked(padded, PackedSequence(padded, *layout))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch in its first order, and each sequence's length."""
    data, longest = sequence.data, len(sequence.batch_sizes)
    if total_length is not None and total_length < longest:
        raise ShapeError(
            f"pad_packed_sequence: expected a total_length of {longest} or more, got {total_length}"
        )
    steps, columns = _places(sequence.batch_sizes, sequence.sorted_indices)
    lengths = np.bincount(columns).astype(np.int64)
    sources = np.full((total_length or longest, len(lengths)), len(steps))
    sources[steps, columns] = np.arange(len(steps))
    supply = cat([data, data.new_full((1, *data.shape[1:]), padding_value)])
    return supply[sources.T if batch_first else sources], upload(lengths, data.device)


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences, padded to the longest, as (steps, batch, …)."""
    if padding_side not in ("left", "right"):
        raise ValueError(f'pad_sequence: expected the side "left" or "right", got {padding_side!r}')
    longest, rows = max((x.shape[0] for x in sequences), default=0), []
    for x in sequences:
        ends = (0, longest - x.shape[0])[:: 1 if padding_side == "right" else -1]
        rows.append(pad(x, (0, 0) * (x.ndim - 1) + ends, value=padding_value))
    return stack(rows, 0 if batch_first else 1)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of sequences."""
    lengths = [len(x) for x in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)
