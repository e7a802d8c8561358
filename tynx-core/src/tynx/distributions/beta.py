"""Where PyTorch keeps `Beta`."""

from tynx.distributions import Beta

__all__ = ["Beta"]
