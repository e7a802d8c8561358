"""The loader: batches of a dataset, made ahead by threads if asked."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, count, islice
from typing import Any, Generic, TypeVar

from tynx import Generator
from tynx._engine.state import current, using
from tynx.utils.data._collate import default_collate
from tynx.utils.data.dataset import IterableDataset, gathered
from tynx.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    expect_positive,
    host_random,
)

__all__ = ["DataLoader", "default_collate"]

_Sample = TypeVar("_Sample", covariant=True)
_END = object()


class DataLoader(Generic[_Sample]):
    """Iterates over batches of a dataset.

    With `num_workers`, that many threads each keep `prefetch_factor` batches ready. The order is
    kept, and tynx's random draws in the dataset depend on the seed alone, not on the threads'
    timing. `pin_memory` and `persistent_workers` are accepted and change nothing.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        ordered = bool(shuffle) or sampler is not None
        if isinstance(dataset, IterableDataset):
            if ordered or batch_sampler is not None:
                raise ValueError("DataLoader: an IterableDataset takes no shuffle and no sampler")
        elif not hasattr(dataset, "__getitem__"):
            raise TypeError(f"DataLoader: expected a dataset, got a {type(dataset).__name__}")
        if shuffle and sampler is not None:
            raise ValueError("DataLoader: expected shuffle or a sampler, got both")
        if batch_sampler is not None and (ordered or batch_size != 1 or drop_last):
            raise ValueError(
                "DataLoader: batch_sampler excludes batch_size, shuffle, sampler and drop_last"
            )
        if num_workers:
            expect_positive(self, "num_workers", num_workers)
        if prefetch_factor is not None:
            expect_positive(self, "prefetch_factor", prefetch_factor)
        if shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None:
            # A stream's samples stand in for their own indices.
            sampler = (
                dataset if isinstance(dataset, IterableDataset) else SequentialSampler(dataset)
            )
        self.batch_size = batch_size if batch_sampler is None else None
        if self.batch_size is not None:
            batch_sampler = BatchSampler(sampler, self.batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.collate_fn, self.drop_last, self.generator = collate_fn, drop_last, generator
        self.num_workers, self.prefetch_factor = num_workers, prefetch_factor or 2

    def _requests(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _fetch(self, request: Any) -> Any:
        dataset, collate = self.dataset, self.collate_fn
        streaming = isinstance(dataset, IterableDataset)
        if self.batch_sampler is None:
            sample = request if streaming else dataset[request]
            return collate(sample) if collate else sample
        if collate is None and (batch := gathered(dataset, request)) is not None:
            return batch
        samples = request if streaming else [dataset[index] for index in request]
        return (collate or default_collate)(samples)

    def __len__(self) -> int:
        return len(self._requests())

    def __iter__(self) -> Iterator[Any]:
        if not self.num_workers:
            return map(self._fetch, self._requests())
        if isinstance(self.dataset, IterableDataset):
            batches = (self._fetch(request) for request in self._requests())
            return self._prefetched((partial(next, batches, _END) for _ in count()), 1)
        requests = iter(self._requests())
        # Started now, so that the sampler draws its order before the threads' seed is drawn.
        first = list(islice(requests, 1))
        jobs = (partial(self._fetch, request) for request in chain(first, requests))
        return self._prefetched(jobs, self.num_workers)

    def _prefetched(self, jobs: Iterable[Callable[[], Any]], threads: int) -> Iterator[Any]:
        seed = int(host_random(self.generator).randint(2**62, dtype="int64"))
        grad_enabled = current.grad_enabled

        def work(number: int, job: Callable[[], Any]) -> Any:
            stream = Generator().manual_seed(seed + number)
            with using(generator=stream, grad_enabled=grad_enabled):
                return job()

        pool = ThreadPoolExecutor(threads, "tynx-loader")
        waiting: deque[Future[Any]] = deque()
        try:
            for number, job in enumerate(jobs):
                waiting.append(pool.submit(work, number, job))
                if len(waiting) > threads * self.prefetch_factor:
                    if (batch := waiting.popleft().result()) is _END:
                        return
                    yield batch
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
