"""Where PyTorch keeps `Bernoulli`."""

from tynx.distributions import Bernoulli

__all__ = ["Bernoulli"]
