import numpy as np
import pytest
import torch

import tynx

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 4, 5)).astype(np.float32) * 2
CLASSES, REALS = RANDOM.integers(5, size=(3, 4)), RANDOM.normal(size=(3, 4, 5)).astype(np.float32)
BITS = (REALS > 0).astype(np.float32)

SHARES = 1 / (1 + np.exp(-REALS))


def spread(x):
    """A positive-definite matrix."""
    return x.T @ x / 9 + (x[0].exp()).diag()


CASES = {
    "uniform": (lambda d, x: d.Uniform(-x.exp(), 1 + x[0].exp()), SHARES),
    "beta": (lambda d, x: d.Beta(x.exp(), x[0].abs() + 0.5), SHARES),
    "covariance": (lambda d, x: d.MultivariateNormal(x, spread(x)), REALS),
    "precision": (lambda d, x: d.MultivariateNormal(x, precision_matrix=spread(x)), REALS),
    "scale_tril": (
        lambda d, x: d.MultivariateNormal(x[0], scale_tril=x.abs().diag_embed() + spread(x).tril()),
        REALS,
    ),
    "categorical logits": (lambda d, x: d.Categorical(logits=x), CLASSES),
    "categorical probs": (lambda d, x: d.Categorical(x.exp()), CLASSES[0]),
    "bernoulli logits": (lambda d, x: d.Bernoulli(logits=x), BITS),
    "bernoulli probs": (lambda d, x: d.Bernoulli(x.sigmoid()), BITS),
    "normal": (lambda d, x: d.Normal(x, x[0].sigmoid()), REALS),
    "independent normal": (lambda d, x: d.Independent(d.Normal(x, 1.5), 1), REALS),
    "independent categorical": (lambda d, x: d.Independent(d.Categorical(logits=x), 1), CLASSES),
}


def with_gradient(library, function):
    x = library.tensor(X, requires_grad=True)
    result = function(x)
    if not result.requires_grad:
        return [result.numpy()]
    weights = library.arange(result.numel()).reshape(result.shape).float().cos()
    return [result.detach().numpy(), library.autograd.grad((result * weights).sum(), x)[0].numpy()]


def assert_same(ours, theirs):
    for got, expected in zip(with_gradient(tynx, ours), with_gradient(torch, theirs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    make, value = CASES[name]

    def methods(library):
        d = library.distributions
        other = make(d, library.tensor(Y))
        yield lambda x: make(d, x).log_prob(library.tensor(value))
        yield lambda x: make(d, x).entropy()
        yield lambda x: d.kl_divergence(make(d, x), other)
        yield lambda x: d.kl_divergence(other, make(d, x))
        yield lambda x: make(d, x).mode
        yield lambda x: make(d, x).sample((2, 3)) * 0 + 1
        for attribute in (
            "probs",
            "logits",
            "covariance_matrix",
            "precision_matrix",
            *("mean", "stddev") * ("categorical" not in name),
        ):
            if hasattr(other, attribute):
                yield lambda x, attribute=attribute: getattr(make(d, x), attribute)

    for ours, theirs in zip(methods(tynx), methods(torch), strict=True):
        assert_same(ours, theirs)


def test_a_mask_is_a_logit_of_minus_infinity():
    mask = np.sort(Y)[:, 1:2] < Y
    assert_same(
        lambda x: tynx.distributions.Categorical(logits=x, mask=tynx.tensor(mask)).entropy(),
        lambda x: torch.distributions.Categorical(
            logits=x.masked_fill(torch.tensor(~mask), -np.inf)
        ).entropy(),
    )


def test_tanh_normal_is_a_transformed_normal():
    d, value = torch.distributions, 2 * np.tanh(REALS) + 1
    transforms = [d.TanhTransform(), d.AffineTransform(1, 2)]
    assert_same(
        lambda x: tynx.distributions.TanhNormal(x, x.sigmoid() + 1, -1, 3).log_prob(
            tynx.tensor(value)
        ),
        lambda x: d.TransformedDistribution(d.Normal(x, x.sigmoid() + 1), transforms).log_prob(
            torch.tensor(value)
        ),
    )
