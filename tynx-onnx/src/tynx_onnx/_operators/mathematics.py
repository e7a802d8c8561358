"""Mathematical functions of each element."""

from __future__ import annotations

import math
from collections.abc import Callable

import tynx
from tynx import Tensor
from tynx.extend import primitives
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import as_float


def _unary(
    name: str, function: Callable[[Tensor], Tensor], *, since: int = 1, gradient: bool = True
) -> None:
    @lowers(name, since=since, gradient=gradient)
    def lowering(x: Tensor) -> Tensor:
        return function(x)


_unary("Abs", primitives.abs_)
_unary("Neg", primitives.neg)
_unary("Exp", primitives.exp)
_unary("Log", primitives.log)
_unary("Log1p", primitives.log1p, since=29)
_unary("Sqrt", primitives.sqrt)
_unary("Sin", primitives.sin, since=7)
_unary("Cos", primitives.cos, since=7)
_unary("Expm1", tynx.expm1, since=29)
_unary("Tan", tynx.tan, since=7)
_unary("Asin", tynx.asin, since=7)
_unary("Acos", tynx.acos, since=7)
_unary("Atan", tynx.atan, since=7)
_unary("Sinh", tynx.sinh, since=9)
_unary("Cosh", tynx.cosh, since=9)
_unary("Asinh", tynx.asinh, since=9)
_unary("Acosh", tynx.acosh, since=9)
_unary("Atanh", tynx.atanh, since=9)
_unary(
    "Sign", lambda x: primitives.where(x == x, tynx.sign(x), x.detach()), since=9, gradient=False
)
_unary("Reciprocal", lambda x: 1 / x)
_unary("Floor", primitives.floor, gradient=False)
_unary("Ceil", lambda x: -primitives.floor(-x), gradient=False)
_unary("Round", primitives.round_, since=11, gradient=False)


@lowers("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    return (
        primitives.erf(x) if x.dtype.is_floating_point else primitives.erf(as_float(x)).to(x.dtype)
    )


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
