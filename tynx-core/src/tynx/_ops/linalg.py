"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx._engine.dispatch import apply
from tynx._engine.shortcuts import pair_shortcut
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives import matmul as products
from tynx._primitives.movement import reshape


@pair_shortcut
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


def _expect_ranks(operation: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    if (a.ndim, b.ndim) != ranks:
        raise ShapeError(
            f"{operation}: expected tensors of {ranks[0]} and {ranks[1]} dims, got shapes "
            f"{a.shape} and {b.shape}"
        )


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _expect_ranks("mm", input, mat2, (2, 2))
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices."""
    _expect_ranks("bmm", input, mat2, (3, 3))
    if input.shape[0] != mat2.shape[0]:
        raise ShapeError(f"bmm: expected one batch size, got {input.shape} and {mat2.shape}")
    return matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _expect_ranks("mv", input, vec, (2, 1))
    return matmul(input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    _expect_ranks("dot", input, tensor, (1, 1))
    return matmul(input, tensor)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The outer product of two vectors."""
    _expect_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


def _added(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    scaled = product if alpha == 1 else product * alpha
    # With a beta of 0 the input is ignored, so that NaN in it doesn't spread.
    return scaled if beta == 0 else scaled.add(input.expand(product.shape), alpha=beta)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added(input, mm(mat1, mat2), beta, alpha)


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added(input, bmm(batch1, batch2), beta, alpha)


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Contract `a`'s last `dims` axes with `b`'s first, or two lists of axes with each other."""
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    count = len(left)
    a, b = a.movedim(left, range(-count, 0)), b.movedim(right, range(count))
    rows, inner, columns = a.shape[: a.ndim - count], b.shape[:count], b.shape[count:]
    if a.shape[a.ndim - count :] != inner:
        raise ShapeError(
            f"tensordot: expected equal contracted sizes, got {a.shape[a.ndim - count :]}, {inner}"
        )
    m, k, n = map(math.prod, (rows, inner, columns))
    return reshape(matmul(a.reshape(m, k), b.reshape(k, n)), shape=rows + columns)


def inner(input: Tensor, other: Tensor) -> Tensor:
    """Contract the last axes."""
    return tensordot(input, other, ([-1], [-1])) if input.shape and other.shape else input * other


def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product."""
    rank = max(input.ndim, other.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (input, other))
    blocks = input.reshape([n for size in first for n in (size, 1)])
    blocks = blocks * other.reshape([n for size in second for n in (1, size)])
    return blocks.reshape([a * b for a, b in zip(first, second, strict=True)])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, by default the first axis of size 3."""
    axis = next((a for a, n in enumerate(input.shape) if n == 3), -1) if dim is None else dim
    if input.ndim != other.ndim or input.size(axis) != 3 or other.size(axis) != 3:
        raise ShapeError(f"cross: expected an axis of size 3, got {input.shape} and {other.shape}")
    return (input * other.roll(-1, axis) - input.roll(-1, axis) * other).roll(-1, axis)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm distance between each row of `x1` and each row of `x2`."""
    if x1.ndim < 2 or x2.ndim < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"cdist: expected (…, m, d) and (…, n, d), got {x1.shape} and {x2.shape}")
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
