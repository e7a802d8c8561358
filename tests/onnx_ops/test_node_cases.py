"""ONNX's node tests. `support.node_cases` says how to update their committed statuses."""

from collections import Counter

import numpy as np
import pytest

import tynx
from support import node_cases

STATUSES = node_cases.committed()


def test_every_case_has_a_status_and_enough_pass():
    assert STATUSES.keys() == node_cases.cases().keys()
    counts = Counter(STATUSES.values())
    assert counts.keys() <= {"pass", "random", "inexact"}
    assert counts["pass"] >= 0.94 * len(STATUSES)


@pytest.mark.parametrize("name", STATUSES)
def test_status_has_not_drifted(name):
    assert node_cases.status_of(name) == STATUSES[name]


def inverse_transform(x):
    signal = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    return np.stack([signal.real, signal.imag], -1)


def causal_attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.tril(np.exp(scores))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("name", node_cases.INEXACT)
def test_inexact_case_is_within_its_tolerance_of_the_exact_answer(name):
    case = node_cases.cases()[name]
    feed = node_cases.feed_of(case, case.data_sets[0][0])
    floats = [x.astype(np.float64) for x in feed.values() if x.dtype.kind == "f"]
    exact = (inverse_transform if "dft" in name else causal_attention)(*floats)
    (actual,) = tynx.Session(case.model).run(None, feed)
    np.testing.assert_allclose(actual, exact, rtol=case.rtol, atol=case.atol)
