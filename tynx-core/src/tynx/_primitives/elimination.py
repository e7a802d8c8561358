"""Inverses and determinants of a batch of matrices, with the largest pivot of each column."""

from __future__ import annotations

from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import FLOAT, common_dtype
from tynx._primitives.elementwise import keep_where, where, widened
from tynx._primitives.indexing import gather
from tynx._primitives.matmul import transposed
from tynx._primitives.movement import concat, expand, reshape
from tynx._primitives.reduction import argmax
from tynx._primitives.sources import filled, positions


def _inverse_rule(x: Operand) -> Result:
    if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"expected square matrices, got shape {list(x.shape)}")
    return x.shape, common_dtype(FLOAT, x)


def _rows(size: int, like: Tensor) -> Tensor:
    return reshape(positions(size, like.device), shape=(size, 1))


def _inverse(x: Tensor) -> Tensor:
    size, axis, wide = int(x.shape[-1]), x.ndim - 2, widened(x)
    rows = _rows(size, x)
    identity = expand((rows == positions(size, x.device)).to(wide.dtype), shape=x.shape)
    both = concat(wide, identity, axis=axis + 1)
    for column in range(size):
        candidates = keep_where(rows >= column, both[..., column : column + 1].abs(), -1)
        best = argmax(candidates.detach(), axis=axis).unsqueeze(-1)
        pivot = gather(both, expand(best, shape=(*x.shape[:-2], 1, 2 * size)), axis=axis)
        both = where(rows == best, both[..., column : column + 1, :], both)
        pivot = pivot / pivot[..., column : column + 1]
        both = where(rows == column, pivot, both - both[..., column : column + 1] * pivot)
    return both[..., size:].to(x.dtype)


def _determinant(x: Tensor) -> Tensor:
    rest, axis = widened(x), x.ndim - 2
    product = filled((*x.shape[:-2], 1, 1), 1, rest.dtype, x.device)
    for size in range(x.shape[-1], 0, -1):
        best = argmax(rest[..., :1].detach().abs(), axis=axis).unsqueeze(axis)
        rows = _rows(size, x)
        swapped = where(rows == 0, best, keep_where(rows != best, rows))
        rest = gather(rest, expand(swapped, shape=rest.shape), axis=axis)
        pivot = rest[..., :1, :1]
        product = product * where(best == 0, pivot, -pivot)
        factors = rest[..., 1:, :1] / keep_where(pivot != 0, pivot, 1)
        rest = rest[..., 1:, 1:] - factors * rest[..., :1, 1:]
    return product[..., 0, 0].to(x.dtype)


inverse = Primitive(
    "inverse",
    _inverse_rule,
    each(lambda g, y, x: -(transposed(y) @ g @ transposed(y))),
    Keeps.OUTPUT,
    decomposition=_inverse,
)
determinant = Primitive(
    "determinant", lambda x: (x.shape[:-2], _inverse_rule(x)[1]), decomposition=_determinant
)
