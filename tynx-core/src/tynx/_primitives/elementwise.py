"""Elementwise primitives."""

from __future__ import annotations

import math
from collections.abc import Callable

from tynx import _dtypes
from tynx._dtypes import DType
from tynx._engine.aliasing import copy_of
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.state import no_grad
from tynx._engine.tensor import Tensor
from tynx._primitives.checks import (
    ANY,
    BITS,
    FLOAT,
    INTEGER,
    NUMBER,
    broadcast_shapes,
    common_dtype,
    expect_dtype,
)
from tynx._primitives.sources import scalar, zeros_as

_Rule = Callable[..., Tensor]


def unary(
    name: str,
    kinds: str,
    gradient: _Rule | None = None,
    keeps: Keeps = Keeps.NOTHING,
    decomposition: _Rule | None = None,
) -> Primitive:
    def rule(x: Operand, **settings: object) -> Result:
        return x.shape, common_dtype(kinds, x)

    return Primitive(name, rule, gradient and each(gradient), keeps, decomposition=decomposition)


def _binary(
    name: str, kinds: str, *gradients: _Rule, keeps: Keeps = Keeps.NOTHING, to: DType | None = None
) -> Primitive:
    def rule(a: Operand, b: Operand) -> Result:
        dtype = a.dtype
        if b.dtype is not dtype or dtype.kind not in kinds:
            common_dtype(kinds, a, b)
        return broadcast_shapes(a.shape, b.shape), to or dtype

    return Primitive(name, rule, each(*gradients) if gradients else None, keeps)


def keep_where(condition: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    """`x` where `condition` holds, and a number elsewhere."""
    return where(condition, x, scalar(otherwise, x.dtype, x.device))


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is a 16-bit float, for decompositions that accumulate."""
    return x.float() if x.dtype.itemsize == 2 and x.dtype.is_floating_point else x


def _without_history(x: Tensor) -> Tensor:
    with no_grad():
        return copy_of(x)


def _share_of_extreme(g: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return keep_where(~loses, where(ties, g * 0.5, g))


def _pow_base_gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * keep_where(b != 0, b * pow_(a, b - 1))


def _pow_exponent_gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * keep_where((a != 0) | (b < 0), y * log(a))


def _where_rule(condition: Operand, a: Operand, b: Operand) -> Result:
    expect_dtype("a condition", condition, _dtypes.bool_)
    shape = broadcast_shapes(condition.shape, broadcast_shapes(a.shape, b.shape))
    return shape, common_dtype(ANY, a, b)


cast: Primitive = Primitive(
    "cast", lambda x, dtype: (x.shape, dtype), each(lambda g, y, x, dtype: cast(g, dtype=x.dtype))
)
stop_gradient = unary("stop_gradient", ANY, decomposition=_without_history)
"""`detach` in a graph that will be differentiated later. It never reaches a backend."""

neg = unary("neg", NUMBER, lambda g, y, x: -g)
abs_ = unary("abs", NUMBER, lambda g, y, x: where(x < 0, -g, keep_where(x > 0, g)), Keeps.INPUTS)
exp = unary("exp", FLOAT, lambda g, y, x: g * y, Keeps.OUTPUT)
log = unary("log", FLOAT, lambda g, y, x: g / x, Keeps.INPUTS)
log1p = unary("log1p", FLOAT, lambda g, y, x: g / (x + 1), Keeps.INPUTS)
sqrt = unary("sqrt", FLOAT, lambda g, y, x: g / (y * 2), Keeps.OUTPUT)
sin = unary("sin", FLOAT, lambda g, y, x: g * cos(x), Keeps.INPUTS)
cos: Primitive = unary("cos", FLOAT, lambda g, y, x: -g * sin(x), Keeps.INPUTS)
tanh = unary("tanh", FLOAT, lambda g, y, x: g * (1 - y * y), Keeps.OUTPUT)
erf = unary("erf", FLOAT, lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)), Keeps.INPUTS)
floor = unary("floor", FLOAT, lambda g, y, x: zeros_as(g))
round_ = unary("round", FLOAT, lambda g, y, x: zeros_as(g))
bitwise_not = unary("bitwise_not", BITS)

add = _binary("add", NUMBER, lambda g, y, a, b: g, lambda g, y, a, b: g)
sub = _binary("sub", NUMBER, lambda g, y, a, b: g, lambda g, y, a, b: -g)
mul = _binary(
    "mul", NUMBER, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, keeps=Keeps.OTHER_FACTOR
)
div = _binary(
    "div",
    NUMBER,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -g * (a / b / b),
    keeps=Keeps.INPUTS,
)
rem = _binary(
    "rem",
    NUMBER,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g * round_((a - y) / b),
    keeps=Keeps.INPUTS | Keeps.OUTPUT,
)
pow_ = _binary(
    "pow", FLOAT, _pow_base_gradient, _pow_exponent_gradient, keeps=Keeps.INPUTS | Keeps.OUTPUT
)
atan2 = _binary(
    "atan2",
    FLOAT,
    lambda g, y, a, b: g * b / (a * a + b * b),
    lambda g, y, a, b: -g * a / (a * a + b * b),
    keeps=Keeps.INPUTS,
)
maximum = _binary(
    "maximum",
    NUMBER,
    lambda g, y, a, b: _share_of_extreme(g, a < b, a == b),
    lambda g, y, a, b: _share_of_extreme(g, b < a, a == b),
    keeps=Keeps.INPUTS,
)
minimum = _binary(
    "minimum",
    NUMBER,
    lambda g, y, a, b: _share_of_extreme(g, b < a, a == b),
    lambda g, y, a, b: _share_of_extreme(g, a < b, a == b),
    keeps=Keeps.INPUTS,
)
bitwise_and = _binary("bitwise_and", BITS)
bitwise_or = _binary("bitwise_or", BITS)
bitwise_xor = _binary("bitwise_xor", BITS)
shift_left = _binary("shift_left", INTEGER)
shift_right = _binary("shift_right", INTEGER)
eq = _binary("eq", ANY, to=_dtypes.bool_)
lt = _binary("lt", ANY, to=_dtypes.bool_)
le = _binary("le", ANY, to=_dtypes.bool_)

where: Primitive = Primitive(
    "where",
    _where_rule,
    each(None, lambda g, y, c, a, b: keep_where(c, g), lambda g, y, c, a, b: keep_where(~c, g)),
)
