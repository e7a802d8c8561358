"""The primitives that compute each element by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import _values as values
from .._dtypes import FORMS, least
from .._planner import Planner
from .._scalars import cast_template
from .._values import Load, Shape, Term, Value


def _apply(name: str, planner: Planner, *operands: Value, approximate: str = "") -> Value:
    return planner.apply(f"{name} {approximate}".strip(), *operands)


def _span(value: Value) -> tuple[int, int] | None:
    """The least and the greatest element of an int64 constant or range."""
    if not isinstance(value, Term) or value.dtype != "int64":
        return None
    if value.words:
        low, high = value.words
        return ((high << 32 | low) - (high >> 31 << 64),) * 2
    counted = value.args[0] if value.code == cast_template("uint32", "int64") else None
    if isinstance(counted, Load) and counted.slot is None:
        return counted.address.bounds(counted.shape)
    return None


def _compare(name: str, planner: Planner, a: Value, b: Value) -> Value:
    """Exporters spell "every query" as positions >= 0, which would make a mask quadratic."""
    result, left, right = planner.apply(name, a, b), _span(a), _span(b)
    if left and right and left[1] < right[0] + (name == "le"):
        return values.constant(1, "bool", result.shape)
    return result


def _divide(name: str, planner: Planner, a: Value, b: Value) -> Value:
    dtype = a.dtype
    if FORMS[dtype].kind == "f":
        return planner.apply(name, a, b)

    def equals(value: Value, number: float) -> Value:
        return planner.apply("eq", value, values.constant(number, dtype))

    def unless(failed: Value, error: type[Exception], message: str) -> Value:
        code = "select({0}, {1}, report({2} != 0u, {3}, vec2(0u)))"
        return planner.term(
            code, dtype, b, values.constant(1, dtype), failed, planner.fault(error, message)
        )

    a, b = (x if values.cost_of(x) == 0 else planner.plain(x) for x in (a, b))
    zero = equals(b, 0)
    overflow = (
        planner.apply("bitwise_and", equals(a, least(dtype)), equals(b, -1))
        if FORMS[dtype].kind == "i"
        else None
    )
    b = unless(zero, ZeroDivisionError, "integer division by zero")
    if name == "div" and overflow is not None:
        b = unless(overflow, OverflowError, f"{least(dtype)} / -1 does not fit {dtype}")
    return planner.checked(planner.apply(name, a, b))


def _batch_norm(planner: Planner, x: Value, *statistics: Value, eps: float) -> Value:
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    mean, variance, weight, bias = (planner.reshape(planner.widen(s), shape) for s in statistics)
    deviation = planner.apply(
        "sqrt", planner.apply("add", variance, values.constant(eps, mean.dtype))
    )
    scaled = planner.apply(
        "mul", planner.apply("sub", planner.widen(x), mean), planner.apply("div", weight, deviation)
    )
    return planner.cast(planner.apply("add", scaled, bias), x.dtype)


def _element(vector: Value, position: int) -> Value:
    return values.reshape(values.narrow(vector, 0, position, 1), ())


def _random_uniform(planner: Planner, state: Value, shape: Shape) -> Value:
    words = [_element(planner.plain(state), position) for position in range(3)]
    code = "f32(threefry(vec2({1}, {2}), vec2({0}, {3})) >> 8u) * 5.9604644775390625e-8"
    term = planner.term(code, "float32", values.counting(shape), *words)
    term.cost += 8  # Dear enough not to be computed twice.
    return term


def _adam_update(
    planner: Planner, param: Value, grad: Value, m: Value, v: Value, step: Value, rates: Value
) -> list[Value]:
    dtype, shape, wide = param.dtype, param.shape, step.dtype
    next_step = planner.apply("add", step, values.constant(1, wide))
    order = values.memory_order(param)
    param, grad, m, v = (planner.widen(x) for x in planner.fit(param, grad, m, v))
    lr, rate1, rate2, eps, l2, decay = (_element(planner.plain(rates), i) for i in range(6))

    def formula(code: str, *operands: Value) -> Term:
        # Built directly: each thread repeats the scalar part, which is cheaper than a dispatch.
        code = code.replace("FLOAT", FORMS[wide].wgsl)
        return Term(shape, wide, code, [values.expand(x, shape) for x in operands])

    unbias = "-1.0 / expm1_FLOAT({0} * log1p_FLOAT(-{1}))"
    grad = formula("{1} + {2} * {0}", param, grad, l2)
    m = formula("{0} + {2} * ({1} - {0})", m, grad, rate1)
    v = formula("{0} + {2} * ({1} * {1} - {0})", v, grad, rate2)
    scales = [formula(unbias, next_step, rate) for rate in (rate1, rate2)]
    code = "{0} * (1.0 - {3} * {4}) - {3} * {6} * {1} / (sqrt({2} * {7}) + {5})"
    param = formula(code, param, m, v, lr, decay, eps, *scales)
    return [*planner.together([planner.cast(x, dtype) for x in (param, m, v)], order), next_step]


_DIRECT = (
    *("neg", "abs", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "round"),
    *("add", "sub", "mul", "maximum", "minimum", "pow", "atan2", "eq", "where"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"),
    *("relu", "relu_backward", "sigmoid", "gelu", "gelu_backward"),
)

LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_apply, name) for name in _DIRECT},
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    **{name: functools.partial(_compare, name) for name in ("lt", "le")},
    "full": lambda planner, shape, value, dtype: values.constant(value, str(dtype), tuple(shape)),
    "arange": lambda planner, size: planner.cast(values.counting((size,)), "int64"),
    "cast": lambda planner, x, dtype: planner.cast(x, str(dtype)),
    "batch_norm": _batch_norm,
    "random_uniform": _random_uniform,
    "adam_update": _adam_update,
}
