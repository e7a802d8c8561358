"""Where PyTorch keeps `Categorical`."""

from tynx.distributions import Categorical

__all__ = ["Categorical"]
