"""Draws of Beta, Uniform and MultivariateNormal follow their laws, and seeds repeat them."""

import numpy as np
import pytest
from scipy import stats

import tynx
from tynx import distributions as d

COUNT = 20_000


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.6), (1, 1), (2, 5), (400, 3e4)])
def test_beta_draws_and_their_gradient(a, b):
    tynx.manual_seed(0)
    shape = tynx.full((COUNT,), float(a), requires_grad=True)
    draws = d.Beta(shape, b).rsample()
    assert stats.kstest(draws.detach().numpy(), stats.beta(a, b).cdf).pvalue > 0.01
    draws.sum().backward()
    slopes = shape.grad.double().numpy()
    assert slopes.mean() == pytest.approx(b / (a + b) ** 2, abs=4 * slopes.std() / COUNT**0.5)


def test_a_beta_draw_at_the_edge_has_a_finite_log_prob():
    sharp = d.Beta(1e-3, 1e-3)
    assert sharp.log_prob(sharp.sample((100,), seed=0)).isfinite().all()


def test_uniform_and_multivariate_draws():
    assert stats.kstest(d.Uniform(2, 5).sample((COUNT,), seed=0), "uniform", (2, 3)).pvalue > 0.01
    covariance = [[2.0, -1.0], [-1.0, 1.0]]
    normal = d.MultivariateNormal(tynx.tensor([1.0, -3.0]), tynx.tensor(covariance))
    draws = normal.sample((COUNT,), seed=0).numpy()
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.06)
    np.testing.assert_allclose(draws.mean(0), [1, -3], atol=0.04)
    expected = stats.multivariate_normal([1, -3], covariance).logpdf(draws[:9])
    np.testing.assert_allclose(normal.log_prob(tynx.tensor(draws[:9])), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: d.Categorical(logits=x),
        lambda x: d.Independent(d.Bernoulli(logits=x), 1),
        lambda x: d.Beta(x + 1, 2),
        lambda x: d.Uniform(x, 2),
        lambda x: d.MultivariateNormal(x, (x + 1).diag()),
    ],
)
def test_a_seed_fixes_one_draw_eager_or_captured(make):
    x = tynx.zeros(3)
    tynx.manual_seed(7)
    expected = make(x).sample((20,))
    state = tynx.get_rng_state()
    draw = tynx.compile(lambda x: make(x).sample((20,), seed=7), fullgraph=True)
    for got in (make(x).sample((20,), seed=7), draw(x), draw(x)):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert not tynx.equal(make(x).sample((20,), seed=8), expected)
    assert tynx.equal(tynx.get_rng_state(), state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: d.Beta(0, 1), "positive"),
        (lambda: d.Uniform(1, 1), "low below high"),
        (lambda: d.Beta(1, 1).log_prob(tynx.tensor(2.0)), "from 0 to 1"),
        (lambda: d.MultivariateNormal(tynx.zeros(2), tynx.ones(2, 2)), "positive-definite"),
        (lambda: d.MultivariateNormal(tynx.zeros(2), tynx.ones(2, 2).tril()), "symmetric"),
        (lambda: d.MultivariateNormal(tynx.zeros(2), scale_tril=tynx.ones(2, 2)), "triangular"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
