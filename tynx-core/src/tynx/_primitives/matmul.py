"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx import _dtypes
from tynx._engine.primitive import Keeps, Operand, Primitive, Result
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._primitives.checks import NUMBER, broadcast_shapes, common_dtype, expect_shape
from tynx._primitives.movement import permute, reshape


def _product_shape(a: Shape, b: Shape) -> Shape:
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        raise ShapeError(f"expected shapes (…, m, k) and (…, k, n), got {a} and {b}")
    return (*broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])


def transposed(x: Tensor) -> Tensor:
    """`x` with its last two axes swapped."""
    rank = len(x.shape)
    return permute(x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _right_gradient(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) == 2 and len(a.shape) > 2:
        # One product over all rows, instead of one per batch entry and then a sum.
        rows = math.prod(a.shape[:-1])
        a, g = reshape(a, shape=(rows, a.shape[-1])), reshape(g, shape=(rows, g.shape[-1]))
    return matmul(transposed(a), g)


def _gradient(
    g: Tensor, y: Tensor, needs: Sequence[bool], a: Tensor, b: Tensor
) -> list[Tensor | None]:
    # The weight's first, which frees `a` before a gradient of its size is made.
    of_b = _right_gradient(g, a, b) if needs[1] else None
    return [matmul(g, transposed(b)) if needs[0] else None, of_b]


def _integer_rule(a: Operand, b: Operand, a_zero: Operand, b_zero: Operand) -> Result:
    for operand, zero in ((a, a_zero), (b, b_zero)):
        if operand.dtype not in (_dtypes.int8, _dtypes.uint8) or zero.dtype is not operand.dtype:
            raise DTypeError(
                f"expected int8 or uint8 with a zero point of the same dtype, got {operand.dtype} "
                f"and {zero.dtype}"
            )
    shape = _product_shape(a.shape, b.shape)
    expect_shape("a_zero", a_zero, ())
    expect_shape("b_zero", b_zero, shape[-1:] if b_zero.shape else ())
    return shape, _dtypes.int32


def _matmul_integer(*operands: Tensor) -> Tensor:
    a, b, a_zero, b_zero = (operand.to(_dtypes.int32) for operand in operands)
    return matmul(a - a_zero, b - b_zero)


matmul: Primitive = Primitive(
    "matmul",
    lambda a, b: (_product_shape(a.shape, b.shape), common_dtype(NUMBER, a, b)),
    _gradient,
    Keeps.OTHER_FACTOR,
)
matmul_integer = Primitive("matmul_integer", _integer_rule, decomposition=_matmul_integer)
