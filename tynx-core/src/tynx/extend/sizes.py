"""Sizes that may be dynamic, and arithmetic on sizes and shapes that does not pin them."""

from tynx._dim import Dim, SizeScope, evaluate, hint, is_dynamic, same, size_max, size_min, source
from tynx._engine.tensor import Shape
from tynx._primitives.checks import broadcast_shapes, broadcasts_to, replaced

__all__ = [
    "Dim",
    "Shape",
    "SizeScope",
    "broadcast_shapes",
    "broadcasts_to",
    "evaluate",
    "hint",
    "is_dynamic",
    "replaced",
    "same",
    "size_max",
    "size_min",
    "source",
]
