"""Matrix products."""

from __future__ import annotations

from tynx import Tensor
from tynx._ops import linalg
from tynx._primitives.elementwise import add
from tynx._primitives.matmul import matmul, transposed
from tynx_onnx._operators.common import as_float, expect_broadcast, expect_rank
from tynx_onnx._registry import lowers


@lowers("MatMul")
def mat_mul(a: Tensor, b: Tensor) -> Tensor:
    return linalg.matmul(a, b)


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
    expect_rank("A", a, 2)
    expect_rank("B", b, 2)
    y = matmul(transposed(a) if transA else a, transposed(b) if transB else b)
    if c is not None:
        expect_broadcast("C", c, y.shape)
    if alpha == 1 and (c is None or beta == 1):
        return y if c is None else add(y, c)
    scaled = as_float(y) * alpha
    return (scaled if c is None or beta == 0 else add(scaled, as_float(c) * beta)).to(y.dtype)
