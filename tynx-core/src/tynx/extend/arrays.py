"""Tensor code for lowerings and gradient rules. A dynamic size passes through it unpinned."""

from tynx._dtypes import highest, lowest
from tynx._ops.subscripts import from_front
from tynx._primitives.blocks import unpacked
from tynx._primitives.elementwise import keep_where, widened
from tynx._primitives.indexing import spread
from tynx._primitives.matmul import transposed
from tynx._primitives.movement import slice_axis
from tynx._primitives.sources import filled, fit, positions, scalar, zeros_as
from tynx._primitives.splitting import pieces
from tynx._primitives.windows import Window

__all__ = [
    "Window",
    "filled",
    "fit",
    "from_front",
    "highest",
    "keep_where",
    "lowest",
    "pieces",
    "positions",
    "scalar",
    "slice_axis",
    "spread",
    "transposed",
    "unpacked",
    "widened",
    "zeros_as",
]
