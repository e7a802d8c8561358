"""Datasets, loaders and logs."""

from tynx.utils import data, tensorboard

__all__ = ["data", "tensorboard"]
