"""Where PyTorch keeps `kl_divergence`."""

from tynx.distributions import kl_divergence, register_kl

__all__ = ["kl_divergence", "register_kl"]
