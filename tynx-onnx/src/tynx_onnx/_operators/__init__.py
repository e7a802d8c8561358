"""The lowerings, one file per family. Importing a family registers it."""

from tynx_onnx._operators import (
    activations,
    arithmetic,
    casts,
    convolution,
    indexing,
    linear,
    mathematics,
    normalization,
    pooling,
    reductions,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "casts",
    "convolution",
    "indexing",
    "linear",
    "mathematics",
    "normalization",
    "pooling",
    "reductions",
    "shapes",
]
