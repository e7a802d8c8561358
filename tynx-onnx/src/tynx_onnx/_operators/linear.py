"""Matrix products and determinants."""

from __future__ import annotations

import tynx
from tynx import Tensor, einsum
from tynx.extend import primitives
from tynx.extend.arrays import transposed
from tynx.extend.primitives import add
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import as_float, expect_broadcast, expect_rank


@lowers("MatMul")
def mat_mul(a: Tensor, b: Tensor) -> Tensor:
    return tynx.matmul(a, b)


@lowers("Gemm", ignores=("broadcast",))
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    expect_rank("B", b, 2)
    y = tynx.matmul(transposed(a) if transA and a.ndim > 1 else a, transposed(b) if transB else b)
    if c is not None:
        expect_broadcast("C", c, y.shape)
    if alpha == 1 and (c is None or beta == 1):
        return y if c is None else add(y, c)
    scaled = as_float(y) * alpha
    return (scaled if c is None or beta == 0 else add(scaled, as_float(c) * beta)).to(y.dtype)


@lowers("Einsum", since=12)
def einstein_sum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return einsum(equation, first, *others).to(first.dtype)


@lowers("Det", since=11)
def determinant(x: Tensor) -> Tensor:
    return primitives.determinant(as_float(x)).to(x.dtype)
