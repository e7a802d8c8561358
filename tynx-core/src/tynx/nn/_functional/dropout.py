"""Dropout of elements and of whole channels."""

from __future__ import annotations

from tynx._engine.tensor import Shape, Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._random import uniform
from tynx.nn._functional.activation import delivered


def expect_probability(p: float) -> float:
    """A dropout probability, checked."""
    if not 0 <= p <= 1:
        raise ValueError(f"expected a dropout probability in [0, 1], got {p}")
    return p


def _dropped(input: Tensor, shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not expect_probability(p) or not training:
        return input
    if not input.dtype.is_floating_point:
        raise DTypeError(f"dropout: expected a floating-point tensor, got {input.dtype}")
    kept = (uniform(shape, input.device) >= p).to(input.dtype)
    return delivered(input, input * (kept * (1 / (1 - p)) if p < 1 else kept), inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    return _dropped(input, input.shape, p, training, inplace)


def _channels(input: Tensor, rank: int, unbatched: bool = True) -> Shape:
    if input.ndim < 2:
        raise ShapeError(f"dropout{rank}d: expected channels and more dims, got {input.shape}")
    lead = 1 if unbatched and input.ndim == rank + 1 else 2
    return input.shape[:lead] + (1,) * (input.ndim - lead)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, length)."""
    return _dropped(input, _channels(input, 1), p, training, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (batch, channels, …)."""
    return _dropped(input, _channels(input, 2, unbatched=False), p, training, inplace)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of ([batch,] channels, depth, height, width)."""
    return _dropped(input, _channels(input, 3), p, training, inplace)
