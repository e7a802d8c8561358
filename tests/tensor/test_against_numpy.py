"""Values against NumPy, for where PyTorch is not installed."""

import math

import numpy as np
import pytest

import tynx
from support.expressions import arrays_of, evaluate, leaves, tensors_of

SAME_SPELLING = [
    *(f"T.{name}(a)" for name in ("exp2", "expm1", "tan", "sinh", "cosh", "arctan", "arcsinh")),
    *(f"T.{name}(halves)" for name in ("floor", "ceil", "trunc", "round", "sign", "signbit")),
    *(f"T.{name}(holes)" for name in ("isnan", "isinf", "isfinite", "nan_to_num")),
    *(f"T.{name}(a, v)" for name in ("hypot", "logaddexp", "copysign", "fmod", "remainder")),
    *(f"T.{name}(cube, axis=1)" for name in ("sum", "prod", "mean", "amax", "argmin", "cumprod")),
    "T.log2(pos), T.log10(pos), T.arcsin(unit), T.arccos(unit), T.arctanh(unit)",
    "T.arccosh(pos + 1)",
    "ints // -3, ints % -3, ints ** 3, ints << 2, ~mask, T.clip(a, -0.5, 0.5), T.where(mask, a, v)",
    "T.tril(cube), T.triu(a, 1), T.diag(v), T.diagonal(a, 1), T.trace(a), T.kron(a, b)",
    "T.roll(cube, (1, -2), (0, 2)), T.rot90(a), T.tile(a, (2, 3)), T.diff(a)",
    "T.moveaxis(cube, 0, 2), T.isin(ints, labels)",
    "T.einsum('bij,bjk->kbi', cube, cube2), T.einsum('ii', square), T.tensordot(cube, m, 1)",
    "cube @ m, v @ cube2, T.outer(v, w), T.inner(a, b), T.linalg.norm(a, 1), T.quantile(a, 0.3, 1)",
    "T.searchsorted(halves, ties), T.unique(counts), T.bincount(labels), T.argwhere(mask)",
    "T.concatenate([a, b], axis=1), T.stack([a, b], axis=1), T.vstack([a, v])",
]
PAIRS = [(text, text.replace("T.", "np.")) for text in SAME_SPELLING] + [
    ("a.var(1), a.std(unbiased=False)", "a.var(1, ddof=1), a.std()"),
    ("a.max(1), a.sort(0)", "a.max(1), a.argmax(1), np.sort(a, 0), a.argsort(0)"),
    ("a.topk(2).values, line.median(2).values", "-np.sort(-a)[:, :2], np.median(line, 2)"),
    ("a.logsumexp(1), a.cummax(1).values", "np.log(np.exp(a).sum(1)), np.maximum.accumulate(a, 1)"),
    (
        "a.gather(0, index), a.index_select(1, labels)",
        "np.take_along_axis(a, index, 0), a[:, labels]",
    ),
    ("line.chunk(2, 2), a.repeat_interleave(2, 1)", "np.split(line, [5], 2), a.repeat(2, 1)"),
    ("F.pad(a, (1, 2), 'reflect')", "np.pad(a, ((0, 0), (1, 2)), 'reflect')"),
    ("F.pad(a, (1, 2), 'circular')", "np.pad(a, ((0, 0), (1, 2)), 'wrap')"),
    ("F.conv1d(v6[None], v3[None, None])[0]", "np.correlate(v6, v3)"),
    ("F.conv_transpose1d(v6[None], v3[None, None])[0]", "np.convolve(v6, v3)"),
    ("F.max_pool1d(line, 3)", "line.reshape(2, 4, 3, 3).max(3)"),
    ("F.interpolate(line, scale_factor=2)", "line.repeat(2, 2)"),
    ("F.layer_norm(a, 4, eps=0)", "(a - a.mean(1)[:, None]) / a.std(1)[:, None]"),
    ("F.cross_entropy(a, labels)", "(np.log(np.exp(a).sum(1)) - a[range(3), labels]).mean()"),
    ("F.binary_cross_entropy_with_logits(a, prob)", "(np.logaddexp(0, a) - a * prob).mean()"),
    (
        "F.scaled_dot_product_attention(a, square, m)",
        "np.exp(a @ square.T / 2) @ m / np.exp(a @ square.T / 2).sum(1)[:, None]",
    ),
]


@pytest.mark.parametrize(("mine", "theirs"), PAIRS)
def test_values(mine, theirs):
    arrays = arrays_of(mine, "float64")
    got = leaves(evaluate(tynx, mine, tensors_of(tynx, arrays)))
    for result, expected in zip(got, leaves(evaluate(tynx, theirs, arrays)), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype.name)
        np.testing.assert_allclose(result.numpy(), expected, 1e-12, 1e-13)


@pytest.mark.parametrize("name", ["erfc", "lgamma"])
def test_special_functions(name):
    points = [-3.7, -0.4, 1e-9, 0.6, 1.9, 2.1, 7.5, 25.0]
    got = getattr(tynx, name)(tynx.tensor(points, dtype="float64")).tolist()
    assert got == pytest.approx([getattr(math, name)(x) for x in points], rel=1e-12, abs=0)


def random_key(rng, shape):
    """Integers never go with arrays: NumPy would treat them as arrays, and PyTorch does not."""
    key, arrays = [], rng.random() < 0.5
    for size in shape[: rng.integers(len(shape) + 1)]:
        bounds = [None if rng.random() < 0.3 else int(rng.integers(-7, 8)) for _ in range(2)]
        choices = [slice(*bounds, [None, 1, 2, -1, -2][rng.integers(5)])]
        if arrays:
            choices += [rng.permutation(size)[:2] - size * rng.integers(2), np.arange(size) < 2]
        else:
            choices += [int(rng.integers(-size, size))]
        key += [None] * (rng.random() < 0.15) + [choices[rng.integers(len(choices))]]
    return key[0] if len(key) == 1 else tuple(key)


@pytest.mark.parametrize("seed", range(4))
def test_random_subscripts_read_and_write_as_in_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        array = rng.standard_normal((3, 5, 2, 4))
        x, key = tynx.from_numpy(array), random_key(rng, array.shape)
        np.testing.assert_array_equal(x[key].numpy(), array[key], str(key), strict=True)
        array[key] = x[key] = rng.standard_normal(np.shape(array[key]))
        np.testing.assert_array_equal(x.numpy(), array, str(key))
