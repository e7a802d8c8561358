"""Where PyTorch keeps `Independent`."""

from tynx.distributions import Independent

__all__ = ["Independent"]
