"""Datasets, loaders, logs and recomputation."""

from tynx.utils import checkpoint, data, tensorboard

__all__ = ["checkpoint", "data", "tensorboard"]
