"""Sums of weighted takes are one step, unless that would change what they mean."""

import numpy as np
import pytest

import tynx

RANDOM = np.random.default_rng(0)
X, OTHER = RANDOM.standard_normal((2, 3, 7, 20), np.float32)
PLACES = RANDOM.integers(7, size=(3, 5))
WEIGHTS = RANDOM.standard_normal((3, 5, 1), np.float32)
WIDE = RANDOM.standard_normal((5, 20), np.float32)

SUMS = {
    "three terms": (
        3,
        lambda x, y, at, w, wide: x[:, at[0]] * w[0] + w[1] * x[:, at[1]] + x[:, at[2]] * w[2],
    ),
    "a weight for each column": (
        0,
        lambda x, y, at, w, wide: x[:, at[0]] * w[0] + x[:, at[1]] * wide,
    ),
    "two tensors": (0, lambda x, y, at, w, wide: x[:, at[0]] * w[0] + y[:, at[1]] * w[1]),
    "a difference": (0, lambda x, y, at, w, wide: x[:, at[0]] * w[0] - x[:, at[1]] * w[1]),
    "a term that broadcasts": (
        0,
        lambda x, y, at, w, wide: x[:, at[0]] * w[0] + x[:, at[1, :1]] * 2,
    ),
    "a term that is used again": (
        0,
        lambda x, y, at, w, wide: (x[:, at[0]] * w[0] + (t := x[:, at[1]] * w[1])) * t,
    ),
    "a sum that is used again": (
        2,
        lambda x, y, at, w, wide: (
            ((s := x[:, at[0]] * w[0] + x[:, at[1]] * w[1]) + x[:, at[2]] * w[2]) * s
        ),
    ),
}


@pytest.mark.parametrize(("terms", "function"), SUMS.values(), ids=SUMS)
def test_a_sum_of_weighted_takes(terms, function):
    arrays = X, OTHER, PLACES, WEIGHTS, WIDE
    compiled, tensors = tynx.compile(function, fullgraph=True), list(map(tynx.from_numpy, arrays))
    np.testing.assert_allclose(compiled(*tensors).numpy(), function(*arrays), 1e-5, 1e-6)
    names = [step.name for step in tynx.profiler.profile(compiled, *tensors).steps]
    assert max((name.count("take") for name in names if "mul" in name), default=0) == terms


def test_an_index_out_of_range_is_refused():
    compiled = tynx.compile(SUMS["three terms"][1], fullgraph=True)
    with pytest.raises(IndexError, match="7"):
        compiled(*map(tynx.from_numpy, (X, OTHER, PLACES + 7, WEIGHTS, WIDE)))
