"""Diagonals and triangles."""

from __future__ import annotations

from tynx._dim import size_max, size_min
from tynx._engine.composites import composite
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops import shapes
from tynx._ops.arguments import as_axis
from tynx._ops.promotion import Number
from tynx._primitives.elementwise import keep_where
from tynx._primitives.sources import positions, zeros_as


def _offsets(x: Tensor, operation: str) -> Tensor:
    """The diagonal that each element of a matrix lies on."""
    if x.ndim < 2:
        raise ShapeError(f"{operation}: expected 2 dims or more, got shape {x.shape}")
    return positions(x.shape[-1], x.device) - positions(x.shape[-2], x.device).unsqueeze(1)


@composite
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero above a diagonal of the last two axes."""
    return keep_where(_offsets(input, "tril") <= diagonal, input)


@composite
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero below a diagonal of the last two axes."""
    return keep_where(_offsets(input, "triu") >= diagonal, input)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two axes, along a new last axis."""
    axes = [as_axis(dim, input.ndim, "diagonal") for dim in (dim1, dim2)]
    matrices = shapes.movedim(input, axes, (-2, -1))
    *lead, rows, columns = matrices.shape
    count = size_max(size_min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = shapes.view(matrices, *lead, rows * columns)
    return flat[..., start : start + count * (columns + 1) : columns + 1]


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices that have the last axis of `input` on a diagonal."""
    size = input.shape[-1] + abs(offset)
    matrices = zeros_as(input, (*input.shape[:-1], size, size))
    diagonal(matrices, offset, -2, -1).copy_(input)
    return shapes.movedim(matrices, (-2, -1), (dim1, dim2)).clone()


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag: expected a vector or a matrix, got shape {input.shape}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ShapeError(f"trace: expected a matrix, got shape {input.shape}")
    return diagonal(input).sum()


def fill_diagonal_(self: Tensor, fill_value: Number) -> Tensor:
    """Overwrite a matrix's diagonal."""
    if self.ndim != 2:
        raise ShapeError(f"fill_diagonal_: expected a matrix, got shape {self.shape}")
    diagonal(self).fill_(fill_value)
    return self
