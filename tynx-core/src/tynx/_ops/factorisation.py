"""Cholesky's factorisation and triangular systems, a row or a column at a time."""

from __future__ import annotations

from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.shapes import broadcast_shapes, cat
from tynx._ops.validation import checked


def _order(A: Tensor, operation: str) -> int:
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ShapeError(f"{operation}: expected square matrices, got shape {A.shape}")
    if not A.dtype.is_floating_point:
        raise DTypeError(f"{operation}: expected a floating-point tensor, got {A.dtype}")
    return A.shape[-1]


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.mT` is `A`, whose lower triangle alone is read."""
    if upper:
        return cholesky(A.mT).mT
    size = _order(A, "cholesky")
    lower = A.tril() + A.tril(-1).mT
    # The values of the lower triangle, with the symmetric gradient that PyTorch gives.
    mirrored = (A + A.mT) / 2
    A = lower.detach() + (mirrored - mirrored.detach()) if A.requires_grad else lower
    factor = A[..., :0]
    for j in range(size):
        column = A[..., j : j + 1]
        column = column - factor @ factor[..., j : j + 1, :].mT if j else column
        factor = cat([factor, column / column[..., j : j + 1, :].sqrt()], -1)
    positive = (factor.diagonal(0, -2, -1) > 0).all()
    return checked(factor.tril(), positive, "cholesky: expected a positive-definite matrix")


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The `X` for which `A @ X` is `B`, or without `left` `X @ A`. One triangle of `A` is read."""
    size = _order(A, "solve_triangular")
    if B.ndim < 2 or B.shape[-2 if left else -1] != size:
        raise ShapeError(f"solve_triangular: expected a B that fits {A.shape}, got {B.shape}")
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        turned = A.flip(-2, -1), B.flip(-2)
        return solve_triangular(*turned, upper=False, unitriangular=unitriangular).flip(-2)
    B = B.expand(*broadcast_shapes(A.shape[:-2], B.shape[:-2]), *B.shape[-2:])
    solved = B[..., :0, :]
    for i in range(size):
        row = B[..., i : i + 1, :]
        row = row - A[..., i : i + 1, :i] @ solved if i else row
        solved = cat([solved, row if unitriangular else row / A[..., i : i + 1, i : i + 1]], -2)
    return solved
