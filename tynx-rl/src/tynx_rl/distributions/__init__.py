"""Probability distributions with PyTorch's interface. Every method can be captured."""

from tynx_rl.distributions._base import Distribution, Independent
from tynx_rl.distributions._bounded import Beta, Uniform
from tynx_rl.distributions._continuous import Normal, TanhNormal
from tynx_rl.distributions._discrete import Bernoulli, Categorical
from tynx_rl.distributions._divergence import kl_divergence, register_kl
from tynx_rl.distributions._multivariate import MultivariateNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Distribution",
    "Independent",
    "MultivariateNormal",
    "Normal",
    "TanhNormal",
    "Uniform",
    "kl_divergence",
    "register_kl",
]
