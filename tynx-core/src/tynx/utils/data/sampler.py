"""The orders in which a loader visits a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tynx import Generator, _random
from tynx._devices import as_device
from tynx._engine.tracing import graph_break

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_Index = TypeVar("_Index", covariant=True)


def host_random(generator: Generator | None) -> np.random.RandomState:
    """NumPy's generator, seeded by one draw of ours, so that seeds and checkpoints cover it.

    It is the legacy one, whose stream NumPy has promised never to change.
    """
    graph_break("shuffling a dataset")
    draw = _random.uniform((4,), as_device(None), generator).numpy()
    return np.random.RandomState((draw * 2**24).astype(np.uint32))


def expect_positive(owner: object, name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(
            f"{type(owner).__name__}: expected a positive integer {name}, got {value!r}"
        )


def each_of(indices: NDArray[Any]) -> Iterator[int]:
    listed: list[int] = indices.tolist()
    return iter(listed)


class Sampler(Generic[_Index]):
    """Gives indices. A subclass has `__iter__`, and `__len__` if it can."""

    def __iter__(self) -> Iterator[_Index]:
        raise NotImplementedError(f"{type(self).__name__} must implement __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Every index in a new random order each time, or `num_samples` of them."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not len(data_source):
            raise ValueError("cannot shuffle a dataset that has no samples")
        if num_samples is not None:
            expect_positive(self, "num_samples", num_samples)
        self.data_source, self.replacement = data_source, replacement
        self._count, self.generator = num_samples, generator

    def __iter__(self) -> Iterator[int]:
        random, size, count = host_random(self.generator), len(self.data_source), len(self)
        if self.replacement:
            return each_of(random.randint(size, size=count, dtype=np.int64))
        rounds = [random.permutation(size) for _ in range(-(-count // size))]
        return each_of(np.concatenate(rounds)[:count])

    def __len__(self) -> int:
        return self._count or len(self.data_source)


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order each time."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return each_of(host_random(self.generator).permutation(np.asarray(self.indices)))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, drawn in proportion to `weights`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        expect_positive(self, "num_samples", num_samples)
        self.weights = np.array(weights, np.float64)
        if self.weights.ndim != 1 or not 0 < self.weights.sum() < np.inf or self.weights.min() < 0:
            raise ValueError(
                "WeightedRandomSampler: expected a row of finite weights, none negative and not "
                f"all zero, got {self.weights}"
            )
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        shares, random = self.weights / self.weights.sum(), host_random(self.generator)
        return each_of(random.choice(len(shares), len(self), self.replacement, shares))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's indices, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        expect_positive(self, "batch_size", batch_size)
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = int(batch_size), drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)
