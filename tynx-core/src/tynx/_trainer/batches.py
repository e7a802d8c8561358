"""Reading a batch, and dividing a loader's batches between ranks."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx.distributed import _group
from tynx.utils.data import DataLoader, DistributedSampler, IterableDataset


def placed(value: Any, device: str) -> Any:
    """A batch with its tensors and arrays on a device."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, np.ndarray):
        return Tensor(value, device=device)
    if isinstance(value, Mapping):
        return {key: placed(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [placed(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return value


def size_of(batch: Any) -> int:
    """The first size of the first tensor, or 0 if there is none."""
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.shape else 0
    items = batch.values() if isinstance(batch, Mapping) else batch
    nested = isinstance(batch, Mapping | list | tuple)
    return next(filter(None, map(size_of, items)), 0) if nested else 0


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    """The model's output for a batch `(*inputs, target)` or `({name: input}, target)`."""
    if not isinstance(batch, Sequence) or len(batch) < 2:
        raise TypeError(
            "Trainer: expected batches of (*inputs, target) or ({name: input}, target), got a "
            f"{type(batch).__name__}; pass a DataLoader, or forward= for other batches"
        )
    *inputs, target = batch
    named = len(inputs) == 1 and isinstance(inputs[0], Mapping)
    return model(**inputs[0]) if named else model(*inputs), target


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The share of right classes, from logits with classes on axis 1 or a single binary logit."""
    if output.shape == target.shape and output.shape[1:] not in ((), (1,)):
        target = target.argmax(1)
    elif output.numel() == target.numel():
        return ((output.reshape(target.shape) > 0) == (target > 0.5)).float().mean()
    guesses = output.argmax(1)
    if guesses.shape != target.shape:
        raise ValueError(f"accuracy: expected targets of shape {guesses.shape}, got {target.shape}")
    # A negative target is one to ignore, such as cross_entropy's -100.
    return (guesses == target).float().sum() / (target >= 0).float().sum().clamp(min=1)


def _with_batches(loader: Any, batches: Iterable[Sequence[int]]) -> Any:
    share = copy.copy(loader)
    share.batch_sampler = list(batches)
    return share


def _is_indexed(loader: Any) -> bool:
    streaming = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None and not streaming


def _is_sharded(loader: Any) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return isinstance(sampler, DistributedSampler)


def training_share(loader: Any, epoch: int) -> Any:
    """This rank's batches. Joined with the others', they follow the first rank's order."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if sampler is not None and hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    rank, ranks = _group.get_rank(), _group.get_world_size()
    if ranks == 1 or _is_sharded(loader):
        return loader
    if not _is_indexed(loader):
        raise TypeError(
            "Trainer: to divide data between ranks, expected a DataLoader with batches of an "
            f"indexed dataset, got a {type(loader).__name__}"
        )
    communicator = _group.meet("the start of an epoch")
    batches = communicator.bcast(list(loader.batch_sampler))
    return _with_batches(loader, _even_shares(batches, rank, ranks, loader.drop_last))


def _even_shares(
    batches: list[list[int]], rank: int, ranks: int, drop_last: bool
) -> Iterator[list[int]]:
    for start in range(0, len(batches), ranks):
        group = batches[start : start + ranks]
        if len(group) == ranks or not drop_last:
            joined = [index for batch in group for index in batch]
            # Repeats fill the last batch, because the ranks' gradients get equal weights.
            even = joined + (joined * ranks)[: -len(joined) % ranks]
            yield even[rank::ranks]


def evaluation_share(loader: Any) -> Iterable[Any]:
    """This rank's batches, with no sample repeated."""
    rank, ranks = _group.get_rank(), _group.get_world_size()
    if ranks == 1 or _is_sharded(loader):
        whole: Iterable[Any] = loader
        return whole
    if not _is_indexed(loader):
        return islice(loader, rank, None, ranks)
    batches = _group.meet("the start of an evaluation").bcast(list(loader.batch_sampler))
    share: Iterable[Any] = _with_batches(loader, batches[rank::ranks])
    return share


def separate_random_streams() -> None:
    """Ranks that were seeded alike would all drop out the same units."""
    if rank := _group.get_rank():
        tynx.manual_seed(tynx.initial_seed() + rank * 0x9E3779B97F4A7C15)
