"""Where PyTorch keeps `Uniform`."""

from tynx.distributions import Uniform

__all__ = ["Uniform"]
