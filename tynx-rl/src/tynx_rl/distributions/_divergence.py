"""The Kullback-Leibler divergence, by the types of the two distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product
from typing import Any, TypeVar

from tynx import Tensor
from tynx_rl.distributions._base import Distribution, Independent, sum_last
from tynx_rl.distributions._bounded import Beta, Uniform, log_beta
from tynx_rl.distributions._continuous import Normal, TanhNormal
from tynx_rl.distributions._discrete import Bernoulli, Categorical, finite_part
from tynx_rl.distributions._multivariate import MultivariateNormal

_Rule = TypeVar("_Rule", bound=Callable[[Any, Any], Tensor])
_RULES: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[_Rule], _Rule]:
    """Decorate the function that gives `kl_divergence` for two types and their subclasses."""

    def register(rule: _Rule) -> _Rule:
        _RULES[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p ‖ q) in nats. It is infinite where p can give a value that q cannot."""
    for pair in product(type(p).__mro__, type(q).__mro__):
        if pair in _RULES:
            return _RULES[pair](p, q)
    raise NotImplementedError(
        f"kl_divergence: no rule for {type(p).__name__} and {type(q).__name__}; see register_kl"
    )


def _terms(p: Tensor, log_p: Tensor, log_q: Tensor, q_excludes: Tensor) -> Tensor:
    terms = p * (finite_part(log_p) - finite_part(log_q))
    return terms.masked_fill(q_excludes & (p > 0), math.inf)


@register_kl(Categorical, Categorical)
def _categorical(p: Categorical, q: Categorical) -> Tensor:
    # A probability that has only underflowed excludes nothing: its logit is still exact.
    excluded = q.logits == -math.inf if q._probs is None else q._probs == 0
    return _terms(p.probs, p.logits, q.logits, excluded).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    (p_zero, p_one), (q_zero, q_one) = p._log_probs(), q._log_probs()
    never, always = q._certainties()
    return _terms(p.probs, p_one, q_one, never) + _terms(1 - p.probs, p_zero, q_zero, always)


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return 0.5 * (ratio.square() + gap.square() - 1) - ratio.log()


@register_kl(TanhNormal, TanhNormal)
def _tanh_normal(p: TanhNormal, q: TanhNormal) -> Tensor:
    # One invertible map applied to both changes no divergence.
    alike = (p.low == q.low) & (p.high == q.high)
    divergence = _normal(p.base_dist, q.base_dist)
    return p._valid(divergence, "the same low and high in both distributions", lambda _: alike)


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return (q.entropy() - p.entropy()).masked_fill((q.low > p.low) | (q.high < p.high), math.inf)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    a, b, c, d = p.concentration1, p.concentration0, q.concentration1, q.concentration0
    whole = (a + b).digamma()
    gaps = (a - c) * (a.digamma() - whole) + (b - d) * (b.digamma() - whole)
    return log_beta(c, d) - log_beta(a, b) + gaps


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    return 0.5 * q._spread(p._factor) - q.log_prob(p.loc) - p.entropy()


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    counts = p.reinterpreted_batch_ndims, q.reinterpreted_batch_ndims
    if counts[0] != counts[1]:
        raise NotImplementedError(f"kl_divergence: expected events of one rank, got {counts}")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), counts[0])
