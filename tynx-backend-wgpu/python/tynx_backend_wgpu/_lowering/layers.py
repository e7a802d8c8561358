"""Matrix products, softmax and layer norm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _values as values
from .._kernels.gemm import gemm
from .._kernels.reduce import map_rows, reduce
from .._planner import Planner
from .._values import Value
from .arrays import axis_last

ROW_KERNELS = {"softmax", "log_softmax", "softmax_backward", "layer_norm", "layer_norm_backward"}


def _matmul(plan: Planner, a: Value, b: Value) -> Value:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b, rank = plan.plain(a), plan.plain(b), len(batch)
    a, b = (values.expand(x, (*batch, *x.shape[-2:])) for x in (a, b))
    b = plan.plain(values.permute(b, [*range(rank), rank + 1, rank]))
    # The last batch axes along which b does not vary are just more rows of a.
    while rank and (b.shape[rank - 1] == 1 or b.address.strides[rank - 1] == 0):
        rank -= 1
        single = values.narrow(b, rank, 0, 1)
        b = plan.plain(values.reshape(single, values.replaced(b.shape, rank)))
    return gemm(plan, a, b, rank, 1)


def _along_rows(
    stages: Sequence[tuple[str, str]], result: str, plan: Planner, *operands: Value, axis: int
) -> Value:
    _, turn = axis_last(operands[0], axis)
    laid = [values.permute(plan.widen(x), turn) for x in operands]
    rows = map_rows(plan, laid, stages, result)
    return plan.cast(values.permute(rows, values.inverse(turn)), operands[0].dtype)


_SOFTMAX = (("maximum", "x0"), ("add", "exp_f32(x0 - s0)"))
# Counting the maxima apart keeps the tiny log-probability of a confident class.
_PEAKS_APART = (
    ("maximum", "x0"),
    ("add", "select(exp_f32(x0 - s0), 0.0, is_finite_f32(x0) & (x0 == s0))"),
    ("add", "f32(x0 == s0)"),
)
_LOG_SOFTMAX = "x0 - s0 - log1p_f32(s1 + max(s2 - 1.0, 0.0))"
_MOMENTS = (("add", "x0"), ("add", "(x0 - s0 / n) * (x0 - s0 / n)"))
_INVERSE_DEVIATION = "inverseSqrt(s1 / n + number)"
_STANDARD = f"(x0 - s0 / n) * {_INVERSE_DEVIATION}"


def _layer_norm(plan: Planner, x: Value, weight: Value, bias: Value, eps: float) -> Value:
    operands = [plan.expand(plan.widen(operand), x.shape) for operand in (x, weight, bias)]
    return plan.cast(map_rows(plan, operands, _MOMENTS, f"{_STANDARD} * x1 + x2", eps), x.dtype)


def _layer_norm_backward(
    plan: Planner, g: Value, x: Value, weight: Value, eps: float
) -> list[Value]:
    dtype, rows = x.dtype, range(len(x.shape) - 1)
    g, x = plan.plain(plan.widen(g)), plan.plain(plan.widen(x))
    operands = [x, g, plan.expand(plan.widen(weight), x.shape)]
    stages = (*_MOMENTS, ("add", "x1 * x2"), ("add", f"x1 * x2 * {_STANDARD}"))
    result = f"(x1 * x2 - s2 / n - {_STANDARD} * s3 / n) * {_INVERSE_DEVIATION}"
    products = map_rows(plan, operands[:2], _MOMENTS, f"x1 * {_STANDARD}", eps)
    sums = [reduce(plan, "add", terms, rows) for terms in (products, g)]
    return [plan.cast(y, dtype) for y in (map_rows(plan, operands, stages, result, eps), *sums)]


LOWERINGS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "softmax": functools.partial(_along_rows, _SOFTMAX, "exp_f32(x0 - s0) / s1"),
    "log_softmax": functools.partial(_along_rows, _PEAKS_APART, _LOG_SOFTMAX),
    "softmax_backward": functools.partial(_along_rows, [("add", "x0 * x1")], "x1 * (x0 - s0)"),
    "layer_norm": _layer_norm,
    "layer_norm_backward": _layer_norm_backward,
}
