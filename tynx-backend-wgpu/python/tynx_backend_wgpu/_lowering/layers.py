"""Matrix products, softmax, norms and rotary embedding."""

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
from .arrays import axis_last, concat, flip

ROW_KERNELS = {"softmax", "log_softmax", "softmax_backward", "layer_norm", "layer_norm_backward"}
ROW_KERNELS |= {"rms_norm", "rms_norm_backward"}


def matmul(planner: Planner, a: Value, b: Value, bytewise: bool = False) -> Value:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b, rank = planner.plain(a), planner.plain(b), len(batch)
    a, b = (values.expand(x, (*batch, *x.shape[-2:])) for x in (a, b))
    b = planner.plain(values.permute(b, [*range(rank), rank + 1, rank]))
    # The last batch axes along which b does not vary are just more rows of a.
    while rank and (b.shape[rank - 1] == 1 or b.address.strides[rank - 1] == 0):
        rank -= 1
        single = values.narrow(b, rank, 0, 1)
        b = planner.plain(values.reshape(single, values.replaced(b.shape, rank)))
    return gemm(planner, a, b, rank, 1, bytewise)


def _along_rows(
    stages: Sequence[tuple[str, str]], result: str, planner: Planner, *operands: Value, axis: int
) -> Value:
    _, turn = axis_last(operands[0], axis)
    laid = [values.permute(planner.widen(x), turn) for x in operands]
    rows = map_rows(planner, laid, stages, result)
    return planner.cast(values.permute(rows, values.inverse(turn)), operands[0].dtype)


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


softmax = functools.partial(_along_rows, _SOFTMAX, "exp_f32(x0 - s0) / s1")
softmax_backward = functools.partial(_along_rows, [("add", "x0 * x1")], "x1 * (x0 - s0)")


def _layer_norm(planner: Planner, x: Value, weight: Value, bias: Value, eps: float) -> Value:
    operands = [planner.expand(planner.widen(operand), x.shape) for operand in (x, weight, bias)]
    return planner.cast(
        map_rows(planner, operands, _MOMENTS, f"{_STANDARD} * x1 + x2", eps), x.dtype
    )


def _layer_norm_backward(
    planner: Planner, g: Value, x: Value, weight: Value, eps: float
) -> list[Value]:
    dtype, rows = x.dtype, range(len(x.shape) - 1)
    g, x = planner.plain(planner.widen(g)), planner.plain(planner.widen(x))
    operands = [x, g, planner.expand(planner.widen(weight), x.shape)]
    stages = (*_MOMENTS, ("add", "x1 * x2"), ("add", f"x1 * x2 * {_STANDARD}"))
    result = f"(x1 * x2 - s2 / n - {_STANDARD} * s3 / n) * {_INVERSE_DEVIATION}"
    products = map_rows(planner, operands[:2], _MOMENTS, f"x1 * {_STANDARD}", eps)
    sums = [reduce(planner, "add", terms, rows) for terms in (products, g)]
    return [
        planner.cast(y, dtype) for y in (map_rows(planner, operands, stages, result, eps), *sums)
    ]


_INVERSE_ROOT = "inverseSqrt(s0 / n + number)"


def _rms_norm(planner: Planner, x: Value, weight: Value, eps: float) -> Value:
    operands = [planner.expand(planner.widen(operand), x.shape) for operand in (x, weight)]
    rows = map_rows(planner, operands, [("add", "x0 * x0")], f"x0 * {_INVERSE_ROOT} * x1", eps)
    planner.norms[rows.slot] = operands[0], operands[1], eps
    return planner.cast(rows, x.dtype)


def _rms_norm_backward(planner: Planner, g: Value, x: Value, weight: Value, eps: float) -> Value:
    operands = [planner.expand(planner.widen(operand), x.shape) for operand in (x, g, weight)]
    stages = (("add", "x0 * x0"), ("add", "x0 * x1 * x2"))
    result = f"(x1 * x2 - x0 * s1 / (s0 + n * number)) * {_INVERSE_ROOT}"
    return planner.cast(map_rows(planner, operands, stages, result, eps), x.dtype)


def _rotary(planner: Planner, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """With each pair on an axis of its own, an element's partner is the flip of that axis."""
    (batch, rows, pairs), axis = cos.shape, 4 if interleaved else 3
    if pairs == 0:
        return x
    split = values.replaced((*x.shape[:3], pairs), axis, 2, *[pairs] * (not interleaved))
    turning = values.reshape(values.narrow(planner.plain(x), 3, 0, 2 * pairs), split)
    angles = values.replaced((batch, 1, rows, pairs, pairs), axis, 1)
    operands = [turning, flip(planner, turning, (axis,))]
    operands += [planner.reshape(part, angles) for part in (cos, sin)]
    second = values.counting((2, *[1] * (4 - axis)))
    code = "{0} * {2} + select(-{1}, {1}, {4} != 0u) * {3}"
    wide = list(map(planner.widen, operands))
    turned = planner.cast(planner.term(code, wide[0].dtype, *wide, second), x.dtype)
    parts = [planner.reshape(turned, (*x.shape[:3], 2 * pairs))]
    if rest := x.shape[3] - 2 * pairs:
        parts.append(values.narrow(planner.plain(x), 3, 2 * pairs, rest))
    return concat(planner, *parts, axis=3)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "softmax": softmax,
    "log_softmax": functools.partial(_along_rows, _PEAKS_APART, _LOG_SOFTMAX),
    "softmax_backward": softmax_backward,
    "rms_norm": _rms_norm,
    "rms_norm_backward": _rms_norm_backward,
    "rotary": _rotary,
    "layer_norm": _layer_norm,
    "layer_norm_backward": _layer_norm_backward,
}
