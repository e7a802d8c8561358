"""Probability distributions with PyTorch's interface. Every method can be captured."""

from tynx_rl.distributions._base import Distribution, Independent
from tynx_rl.distributions._continuous import Normal, TanhNormal
from tynx_rl.distributions._discrete import Bernoulli, Categorical
from tynx_rl.distributions._divergence import kl_divergence, register_kl

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Independent",
    "Normal",
    "TanhNormal",
    "kl_divergence",
    "register_kl",
]
