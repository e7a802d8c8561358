"""Where PyTorch keeps `Distribution`."""

from tynx.distributions import Distribution

__all__ = ["Distribution"]
