"""Matrix products."""

from __future__ import annotations

from tynx._engine.dispatch import apply
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives import matmul as products
from tynx._primitives.movement import reshape


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product. Leading axes broadcast, and a 1-d operand is a row or a column."""
    if not isinstance(input, Tensor) or not isinstance(other, Tensor):
        kinds = f"{type(input).__name__} and {type(other).__name__}"
        raise TypeError(f"matmul: expected two Tensors, got {kinds}")
    if not input.shape or not other.shape:
        raise ShapeError(f"matmul: expected 1 dim or more, got {input.shape} and {other.shape}")
    if len(other.shape) == 1:
        column = matmul(input, reshape(other, shape=(*other.shape, 1)))
        return reshape(column, shape=column.shape[:-1])
    if len(input.shape) == 1:
        row = matmul(reshape(input, shape=(1, *input.shape)), other)
        return reshape(row, shape=row.shape[:-2] + row.shape[-1:])
    result: Tensor = apply(products.matmul, (input, other))
    return result
