"""Datasets, and the ways to cut and join them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Generator, Tensor
from tynx.utils.data.sampler import host_random

__all__ = ["ConcatDataset", "Dataset", "IterableDataset", "Subset", "TensorDataset", "random_split"]

_Sample = TypeVar("_Sample", covariant=True)


class Dataset(Generic[_Sample]):
    """Samples by index. A subclass gives `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> _Sample:
        raise NotImplementedError(f"{type(self).__name__} must implement __getitem__")

    def __add__(self, other: Dataset[_Sample]) -> ConcatDataset[_Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_Sample]):
    """A stream of samples. A subclass gives `__iter__`."""

    def __iter__(self) -> Iterator[_Sample]:
        raise NotImplementedError(f"{type(self).__name__} must implement __iter__")


def _common_length(owner: object, shapes: Sequence[tuple[int, ...]]) -> int:
    lengths = {shape[:1] for shape in shapes}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"{type(owner).__name__}: expected fields with the same first size, got the shapes "
            f"{list(shapes)}"
        )
    return shapes[0][0]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of some tensors."""

    def __init__(self, *tensors: Tensor) -> None:
        for each in tensors:
            if not isinstance(each, Tensor):
                got = type(each).__name__
                raise TypeError(f"TensorDataset: expected tensors, got a {got}; use tynx.tensor")
        _common_length(self, [each.shape for each in tensors])
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].shape[0]


class ArrayDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of arrays that stay on the host until they are asked for."""

    def __init__(self, *arrays: NDArray[Any]) -> None:
        self._length = _common_length(self, [each.shape for each in arrays])
        self.arrays = arrays

    def _rows(self, index: Any) -> Iterable[NDArray[Any]]:
        return (each[index] for each in self.arrays)

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(map(tynx.from_numpy, self._rows(index)))

    def __len__(self) -> int:
        return self._length


class Subset(Dataset[_Sample]):
    """Some samples of a dataset."""

    def __init__(self, dataset: Dataset[_Sample], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices: Sequence[int] = indices.tolist() if hasattr(indices, "tolist") else indices

    def __getitem__(self, index: Any) -> _Sample:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[_Sample]):
    """Several datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: expected datasets, got none")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> _Sample:
        position = range(len(self))[index]
        which = bisect_right(self.cumulative_sizes, position)
        start = self.cumulative_sizes[which - 1] if which else 0
        sample: _Sample = self.datasets[which][position - start]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def gathered(dataset: Any, indices: Sequence[int]) -> list[Tensor] | None:
    """The collated batch in one gather for each field, unless samples come from a user's code."""
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__:
        return gathered(dataset.dataset, [dataset.indices[index] for index in indices])
    if getter is TensorDataset.__getitem__ or getter is ArrayDataset.__getitem__:
        rows = np.array([int(index) for index in indices], np.int64)
        if getter is ArrayDataset.__getitem__:
            return list(dataset[rows])
        return [each[tynx.from_numpy(rows, device=each.device)] for each in dataset.tensors]
    return None


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Split at random into parts of these sizes, or of these fractions if they sum to 1."""
    total = len(dataset)
    counts = [int(length) for length in lengths]
    if min(lengths, default=0) >= 0 and math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for extra in range(total - sum(counts)):
            counts[extra % len(counts)] += 1
    elif counts != list(lengths) or sum(counts) != total or min(counts, default=0) < 0:
        raise ValueError(
            f"random_split: expected sizes that sum to {total} or fractions that sum to 1, got "
            f"{list(lengths)}"
        )
    order = host_random(generator).permutation(total).tolist()
    ends = accumulate(counts)
    return [Subset(dataset, order[end - n : end]) for n, end in zip(counts, ends, strict=True)]
