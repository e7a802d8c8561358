"""Dividing a dataset between ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np

from tynx import distributed
from tynx.utils.data.sampler import Sampler, each_of

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """This rank's share of a dataset. Call `set_epoch` before each epoch, for a new order.

    Every rank gets as many samples: the first ones repeat, or with `drop_last` the last ones go.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank = distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"expected a rank in [0, {self.num_replicas}), got {self.rank}")
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. Every rank must pass the same number."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, random = len(self.dataset), np.random.RandomState((self.seed + self.epoch) % 2**32)
        order = random.permutation(size) if self.shuffle else np.arange(size)
        even = np.resize(order, len(self) * self.num_replicas)
        return each_of(even[self.rank :: self.num_replicas])

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.num_replicas)
        return whole + (rest > 0 and not self.drop_last)
