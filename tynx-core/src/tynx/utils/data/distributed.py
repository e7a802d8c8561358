"""Where PyTorch keeps `DistributedSampler`."""

from tynx.utils.data._samplers import DistributedSampler

__all__ = ["DistributedSampler"]
