"""Mathematical functions of each element."""

from __future__ import annotations

import math
from collections.abc import Callable

import tynx
from tynx import Tensor
from tynx._ops import pointwise
from tynx._primitives import elementwise as each
from tynx_onnx._operators.common import as_float
from tynx_onnx._registry import lowers
from tynx_onnx._values import Narrow


def _unary(
    name: str, function: Callable[[Tensor], Tensor], *, since: int = 1, gradient: bool = True
) -> None:
    @lowers(name, since=since, gradient=gradient)
    def lowering(x: Tensor) -> Tensor:
        return function(x)


_unary("Abs", each.abs_)
_unary("Neg", each.neg)
_unary("Exp", each.exp)
_unary("Log", each.log)
_unary("Log1p", each.log1p, since=29)
_unary("Sqrt", each.sqrt)
_unary("Sin", each.sin, since=7)
_unary("Cos", each.cos, since=7)
_unary("Expm1", pointwise.expm1, since=29)
_unary("Tan", pointwise.tan, since=7)
_unary("Asin", pointwise.asin, since=7)
_unary("Acos", pointwise.acos, since=7)
_unary("Atan", pointwise.atan, since=7)
_unary("Sinh", pointwise.sinh, since=9)
_unary("Cosh", pointwise.cosh, since=9)
_unary("Asinh", pointwise.asinh, since=9)
_unary("Acosh", pointwise.acosh, since=9)
_unary("Atanh", pointwise.atanh, since=9)
_unary("Sign", lambda x: each.where(x == x, pointwise.sign(x), x.detach()), since=9, gradient=False)
_unary("Reciprocal", lambda x: 1 / x)
_unary("Floor", each.floor, gradient=False)
_unary("Ceil", lambda x: -each.floor(-x), gradient=False)
_unary("Round", each.round_, since=11, gradient=False)


@lowers("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    return each.erf(x) if x.dtype.is_floating_point else each.erf(as_float(x)).to(x.dtype)


@lowers("IsNaN", since=9)
def is_nan(x: Tensor | Narrow) -> Tensor:
    values = x.values if isinstance(x, Narrow) else x
    return values != values


@lowers("IsInf", since=10)
def is_inf(x: Tensor | Narrow, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    values = x.values if isinstance(x, Narrow) else x
    if detect_negative and detect_positive:
        return values.abs() == math.inf
    if detect_negative or detect_positive:
        return values == (math.inf if detect_positive else -math.inf)
    return tynx.zeros_like(values, dtype=tynx.bool)
