import itertools
import threading
from collections import namedtuple

import numpy as np
import pytest

import tynx
from tynx.utils import data

Pair = namedtuple("Pair", "left right")


def numbers(count):
    return data.TensorDataset(tynx.arange(count * 2.0).reshape(count, 2), tynx.arange(count))


def labels(loader):
    return [batch[1].tolist() for batch in loader]


class Noisy(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return tynx.rand(()), index


class Stream(data.IterableDataset):
    def __iter__(self):
        return (("name", n) for n in range(5))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_in_order(workers):
    loader = data.DataLoader(numbers(5), 2, num_workers=workers)
    assert (labels(loader), len(loader)) == ([[0, 1], [2, 3], [4]], 3)
    assert next(iter(loader))[0].tolist() == [[0, 1], [2, 3]]
    loader = data.DataLoader(numbers(5), 2, num_workers=workers, drop_last=True)
    assert (labels(loader), len(loader)) == ([[0, 1], [2, 3]], 2)
    assert labels(data.DataLoader(numbers(3), None, num_workers=workers)) == [0, 1, 2]
    assert labels(data.DataLoader(numbers(0), 2, num_workers=workers)) == []
    for size, expected in [(2, [[0, 1], [2, 3], [4]]), (9, [[0, 1, 2, 3, 4]])]:
        assert labels(data.DataLoader(Stream(), size, num_workers=workers)) == expected


def test_shuffling_follows_the_seed_and_differs_by_epoch():
    loader = data.DataLoader(numbers(50), 50, shuffle=True)
    tynx.manual_seed(1)
    (first,), (second,) = labels(loader), labels(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    tynx.manual_seed(1)
    assert labels(data.DataLoader(numbers(50), 50, shuffle=True, num_workers=2)) == [first]
    own = tynx.Generator().manual_seed(1)
    assert labels(data.DataLoader(numbers(50), 50, shuffle=True, generator=own)) == [first]


def test_workers_fetch_ahead():
    reached = threading.Event()

    class Watched(Noisy):
        def __getitem__(self, index):
            if index == 2:
                reached.set()
            return index

    batches = iter(data.DataLoader(Watched(), num_workers=1))
    assert next(batches).tolist() == [0]
    assert reached.wait(30)


def test_an_endless_sampler_is_not_exhausted():
    loader = data.DataLoader(numbers(3), 2, sampler=itertools.cycle(range(3)), num_workers=1)
    assert labels(itertools.islice(loader, 2)) == [[0, 1], [2, 0]]


def test_draws_in_workers_do_not_depend_on_their_number():
    def draws(workers):
        tynx.manual_seed(0)
        loader = data.DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
        return [value for noise, _ in loader for value in (*noise.tolist(), tynx.rand(()).item())]

    assert draws(1) == draws(4)
    assert len(set(draws(2))) == 25


def test_an_error_in_a_worker_reaches_the_caller():
    class Broken(Noisy):
        def __getitem__(self, index):
            return {0: 0}[index]

    with pytest.raises(KeyError, match="1"):
        list(data.DataLoader(Broken(), num_workers=2))


def test_an_overridden_getitem_is_not_bypassed():
    class Shifted(data.TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], index + 100

    subset = data.Subset(Shifted(tynx.zeros(4)), tynx.tensor([3, 1]))
    assert labels(data.DataLoader(subset, 2)) == [[103, 101]]


def test_collate():
    samples = [{"a": Pair(np.ones(2, "f"), n), "b": [0.5, True], "c": "text"} for n in range(3)]
    batch = data.default_collate(samples)
    assert (batch["a"].left.shape, batch["a"].right.tolist()) == ((3, 2), [0, 1, 2])
    assert [x.dtype for x in (*batch["a"], *batch["b"])] == ["float32", "int64", "float64", "bool"]
    assert batch["c"] == ["text"] * 3
    with pytest.raises(RuntimeError, match=r"\(2,\) at position 0 and \(3,\) at position 1"):
        data.default_collate([tynx.ones(2), tynx.ones(3)])


def test_split_and_join():
    parts = data.random_split(numbers(11), [0.5, 0.3, 0.2])
    assert list(map(len, parts)) == [6, 3, 2]
    joined = data.ConcatDataset(parts)
    (order,) = labels(data.DataLoader(joined, 11))
    assert sorted(order) == list(range(11)) != order
    assert joined[-1][1].item() == order[-1]
    assert labels(data.DataLoader(data.Subset(parts[0], [4, 0]), 2)) == [[order[4], order[0]]]


def test_samplers():
    tynx.manual_seed(0)
    draws = list(data.WeightedRandomSampler(tynx.tensor([1.0, 0.0, 3.0]), 4000))
    np.testing.assert_allclose(np.bincount(draws) / 4000, [0.25, 0, 0.75], atol=0.03)
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    shares = [list(data.DistributedSampler(range(5), 2, rank, shuffle=False)) for rank in (0, 1)]
    assert shares == [[0, 2, 4], [1, 3, 0]]
    shares = [list(data.DistributedSampler(range(7), 2, rank, drop_last=True)) for rank in (0, 1)]
    assert len({*shares[0], *shares[1]}) == 6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.TensorDataset(tynx.ones(2), tynx.ones(3)), "same first size"),
        (lambda: data.TensorDataset(np.ones(2)), "expected tensors"),
        (lambda: data.random_split(numbers(5), [2, 2]), "sum to 5"),
        (lambda: data.DataLoader(numbers(5), 0), "positive integer batch_size"),
        (lambda: data.DataLoader(numbers(0), shuffle=True), "no samples"),
        (lambda: data.DataLoader(numbers(5), shuffle=True, sampler=[0]), "got both"),
        (lambda: data.DataLoader(Stream(), shuffle=True), "no shuffle"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
