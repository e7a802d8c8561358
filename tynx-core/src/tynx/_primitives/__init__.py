"""The primitives, one file per family. `docs/primitives.md` specifies them.

Rules here are tensor code, so they may use Tensor's operators and methods.
"""

from tynx._engine.primitive import PRIMITIVES
from tynx._primitives import (
    activation,
    attention,
    blocks,
    convolution,
    decoder,
    elementwise,
    elimination,
    indexing,
    integer,
    matmul,
    movement,
    normalization,
    optimizer,
    pooling,
    quantization,
    random,
    recurrent,
    reduction,
    selection,
    sources,
)

__all__ = [
    "PRIMITIVES",
    "activation",
    "attention",
    "blocks",
    "convolution",
    "decoder",
    "elementwise",
    "elimination",
    "indexing",
    "integer",
    "matmul",
    "movement",
    "normalization",
    "optimizer",
    "pooling",
    "quantization",
    "random",
    "recurrent",
    "reduction",
    "selection",
    "sources",
]
