"""Where PyTorch keeps `Normal`."""

from tynx.distributions import Normal

__all__ = ["Normal"]
