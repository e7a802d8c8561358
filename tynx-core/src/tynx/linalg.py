"""Norms, products and triangular systems under the names of `torch.linalg`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.arguments import Axes, as_axes, numpy_names
from tynx._ops.factorisation import cholesky, solve_triangular
from tynx._ops.linalg import matmul

__all__ = ["cholesky", "cross", "matmul", "matrix_norm", "norm", "solve_triangular", "vector_norm"]


@numpy_names
def vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The `ord`-norm of the elements along some axes, or all."""
    return x.norm(ord, dim, keepdim)


@numpy_names
def matrix_norm(
    A: Tensor, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> Tensor:
    """The Frobenius norm, or the extreme sum of a column (`ord` ±1) or of a row (±inf)."""
    if len(as_axes(dim, A.ndim, "matrix_norm")) != 2:
        raise ShapeError(f"matrix_norm: expected two dims of shape {A.shape}, got {dim}")
    if ord == "fro":
        return A.norm(2, dim, keepdim)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotImplementedError(f'matrix_norm: expected an ord of "fro", ±1 or ±inf, got {ord!r}')
    sums = A.abs().sum(dim[0] if abs(ord) == 1 else dim[1], keepdim=True)
    return sums.amax(dim, keepdim) if ord > 0 else sums.amin(dim, keepdim)


@numpy_names
def norm(
    A: Tensor, ord: float | str | None = None, dim: Axes = None, keepdim: bool = False
) -> Tensor:
    """`vector_norm` over one axis, `matrix_norm` over two, or with no `ord` the 2-norm of all."""
    axes = range(A.ndim) if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return A.norm(ord, dim, keepdim)
    return matrix_norm(A, ord, axes, keepdim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along `dim`."""
    return input.cross(other, dim)
