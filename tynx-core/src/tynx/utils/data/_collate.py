"""Joining samples into a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx._errors import ShapeError


def _expect_alike(what: str, values: list[Any]) -> None:
    for position, value in enumerate(values):
        if value != values[0]:
            raise ShapeError(
                f"collate: expected samples of the same {what}, got {values[0]} at position 0 and "
                f"{value} at position {position}; resize or pad them, or pass a collate_fn"
            )


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers along a new first axis, inside any tuples, lists and dicts.

    Python floats become float64, as in PyTorch. Strings stay a list.
    """
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Tensor):
        _expect_alike("shape", [sample.shape for sample in batch])
        return tynx.stack(list(batch))
    if isinstance(first, np.ndarray | np.generic | int | float):
        _expect_alike("shape", [getattr(sample, "shape", ()) for sample in batch])
        return tynx.from_numpy(np.array(batch))
    if isinstance(first, Mapping):
        _expect_alike("keys", [set(sample) for sample in batch])
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence):
        _expect_alike("length", [len(sample) for sample in batch])
        fields = [default_collate(field) for field in zip(*batch, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    raise TypeError(
        "collate: expected tensors, arrays, numbers, strings and containers of them, got a "
        f"{type(first).__name__}; convert it in the dataset, or pass a collate_fn"
    )
