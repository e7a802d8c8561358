import math

import numpy as np
import pytest
from scipy import integrate, stats

import tynx
from tynx.distributions import (
    Bernoulli,
    Categorical,
    Independent,
    Normal,
    TanhNormal,
    kl_divergence,
)

MASK = [[True, False, True], [False, True, False]]
MAKERS = {
    "categorical": lambda x: Categorical(logits=x),
    "categorical probs": lambda x: Categorical(x.exp()),
    "masked": lambda x: Categorical(logits=x, mask=tynx.tensor(MASK)),
    "masked probs": lambda x: Categorical(x.exp(), mask=tynx.tensor(MASK)),
    "bernoulli": lambda x: Bernoulli(logits=x),
    "bernoulli probs": lambda x: Bernoulli(x.sigmoid()),
    "normal": lambda x: Normal(x, x.exp()),
    "independent": lambda x: Independent(Normal(x, 0.5), 1),
    "tanh": lambda x: TanhNormal(x, x.sigmoid(), 0.0, tynx.tensor([1.0, 2.0, 5.0])),
}


def parameters():
    return tynx.tensor([[0.3, -1.0, 1.2], [-0.5, 0.1, 0.7]], requires_grad=True)


@pytest.mark.parametrize("name", MAKERS)
def test_captured_equals_eager_with_fresh_draws(name):
    x = parameters()

    def everything():
        p, q = MAKERS[name](x), MAKERS[name](x * 0.5)
        value = p.rsample((9,)) if p.has_rsample else p.sample((9,))
        figures = [p.log_prob(value), q.log_prob(value), p.entropy(), kl_divergence(p, q)]
        (grad,) = tynx.autograd.grad(sum(figure.sum() for figure in figures), x)
        return [each.detach() for each in (value, p.mode, grad, *figures)]

    runs = []
    for function in (everything, tynx.compile(everything, fullgraph=True)):
        tynx.manual_seed(0)
        runs.append([each.numpy() for _ in range(3) for each in function()])
    for eager, captured in zip(*runs, strict=True):
        assert np.isfinite(eager).all()
        np.testing.assert_allclose(captured, eager, rtol=1e-4, atol=1e-4)
    assert (runs[1][7] != runs[1][14]).any()


@pytest.mark.parametrize("name", MAKERS)
def test_samples_agree_with_the_entropy_and_the_divergence(name):
    tynx.manual_seed(0)
    p, q = MAKERS[name](parameters().detach()), MAKERS[name](parameters().detach() * 0.5)
    value = p.sample((20_000,))
    assert value.shape == (20_000, *p.batch_shape, *p.event_shape)
    for draws, exact in [
        (-p.log_prob(value), p.entropy()),
        (p.log_prob(value) - q.log_prob(value), kl_divergence(p, q)),
    ]:
        error = draws.numpy().std(0) / 20_000**0.5
        assert (abs(draws.numpy().mean(0, np.float64) - exact.numpy()) < 5 * error + 1e-5).all()


def test_densities_against_scipy():
    x = np.float32([-3, 0.2, 4])
    normal = Normal(1, 2)
    np.testing.assert_allclose(normal.log_prob(tynx.tensor(x)), stats.norm(1, 2).logpdf(x), 1e-6)
    np.testing.assert_allclose(normal.cdf(tynx.tensor(x)), stats.norm(1, 2).cdf(x), 1e-5)
    assert Bernoulli(0.2).entropy().item() == pytest.approx(stats.bernoulli(0.2).entropy())
    assert Categorical(tynx.tensor([1.0, 3.0])).log_prob(tynx.tensor(1)).item() == pytest.approx(
        math.log(0.75)
    )


@pytest.mark.parametrize(("loc", "scale"), [(0.0, 0.01), (0.7, 1.0), (-3.0, 7.5)])
def test_tanh_normal_against_adaptive_quadrature(loc, scale):
    def expected(function):
        def integrand(z):
            return stats.norm.pdf(z) * function(loc + scale * z)

        return integrate.quad(integrand, -9, 9, points=[-loc / scale], limit=200)[0]

    squashed = TanhNormal(loc, scale)
    entropy = stats.norm(loc, scale).entropy() + expected(lambda x: -2 * math.log(math.cosh(x)))
    mean = expected(math.tanh)
    variance = expected(lambda x: (math.tanh(x) - mean) ** 2)
    got = [x.item() for x in (squashed.entropy(), squashed.mean, squashed.variance)]
    np.testing.assert_allclose(got, [entropy, mean, variance], atol=1e-4)


def test_masked_actions_are_never_drawn_and_get_no_gradient():
    x = parameters()
    policy = Categorical(logits=x * 50, mask=tynx.tensor(MASK))
    assert set(map(tuple, policy.sample((5000,)).tolist())) == {(2, 1)}
    assert policy.log_prob(tynx.tensor([1, 1])).tolist() == [-math.inf, 0]
    (policy.entropy() * 1e3 + policy.log_prob(tynx.tensor([0, 1]))).sum().backward()
    np.testing.assert_allclose(x.grad, [[50, 0, -50], [0, 0, 0]], atol=1e-3)
    assert kl_divergence(Categorical(logits=x), policy).tolist() == [math.inf] * 2


def test_extremes_stay_finite():
    x = tynx.tensor([-1e4, -30.0, 0.0, 30.0, 1e4], requires_grad=True)
    squashed = TanhNormal(x, 0.5)
    figures = [
        Categorical(logits=x).entropy(),
        kl_divergence(Categorical(logits=x), Categorical(logits=-x)),
        kl_divergence(Bernoulli(logits=x), Bernoulli(logits=-x)),
        Bernoulli(logits=x).entropy(),
        Bernoulli(logits=x).log_prob(tynx.ones(5)),
        Normal(x, 1e-25).log_prob(x.detach()),
        squashed.log_prob(squashed.rsample()),
        squashed.log_prob(tynx.ones(5)),
    ]
    for figure in figures:
        (grad,) = tynx.autograd.grad(figure.sum(), x)
        assert figure.isfinite().all() and grad.isfinite().all()
    assert figures[6][3].item() == pytest.approx(58, abs=6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Categorical(), "one of probs and logits"),
        (lambda: Categorical(tynx.tensor([-1.0, 2.0])), "probs of 0 or more"),
        (lambda: Categorical(logits=tynx.ones(2), mask=tynx.zeros(2).bool()), "a possible class"),
        (lambda: Categorical(logits=tynx.ones(2), mask=tynx.ones(2)), "bool mask"),
        (lambda: Categorical(tynx.ones(2)).log_prob(tynx.tensor(2)), "2"),
        (lambda: Normal(0, 0), "positive scale"),
        (lambda: Normal(math.nan, 1), "not NaN"),
        (lambda: Bernoulli(1.5), r"in \[0, 1\]"),
        (lambda: TanhNormal(0, 1).log_prob(tynx.tensor(1.5)), "from low to high"),
        (lambda: TanhNormal(0, 1, 2, 1), "low below high"),
        (lambda: Independent(Normal(0, 1), 1), "at most 0"),
        (lambda: kl_divergence(Normal(0, 1), Bernoulli(0.5)), "no rule"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        make()


@pytest.mark.parametrize("name", MAKERS)
def test_a_replay_checks_its_parameters(name):
    draw = tynx.compile(lambda x: MAKERS[name](x).sample(), fullgraph=True)
    good = parameters().detach()
    draw(good)
    with pytest.raises(IndexError, match="expected"):
        draw(good * math.nan)
    assert draw(good).isfinite().all()


def test_pytorchs_module_paths():
    from tynx.distributions.categorical import Categorical as ByPath

    assert (ByPath, tynx.distributions.kl.kl_divergence) == (Categorical, kl_divergence)
