"""Where PyTorch keeps `MultivariateNormal`."""

from tynx.distributions import MultivariateNormal

__all__ = ["MultivariateNormal"]
