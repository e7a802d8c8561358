"""Image transforms, datasets and models, with torchvision's names. Image files need Pillow."""

from tynx.vision import datasets, models, transforms, utils

__all__ = ["datasets", "models", "transforms", "utils"]
