"""The primitives that compute each element by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import _values as values
from .._dtypes import FORMS, least
from .._planner import Planner
from .._values import Shape, Term, Value


def _apply(name: str, plan: Planner, *operands: Value, approximate: str = "") -> Value:
    return plan.apply(f"{name} {approximate}".strip(), *operands)


def _divide(name: str, plan: Planner, a: Value, b: Value) -> Value:
    dtype = a.dtype
    if FORMS[dtype].kind == "f":
        return plan.apply(name, a, b)

    def equals(value: Value, number: float) -> Value:
        return plan.apply("eq", value, values.constant(number, dtype))

    def unless(failed: Value, error: type[Exception], message: str) -> Value:
        code = "select({0}, {1}, report({2} != 0u, {3}, vec2(0u)))"
        return plan.term(
            code, dtype, b, values.constant(1, dtype), failed, plan.fault(error, message)
        )

    a, b = (x if values.cost_of(x) == 0 else plan.plain(x) for x in (a, b))
    zero = equals(b, 0)
    overflow = (
        plan.apply("bitwise_and", equals(a, least(dtype)), equals(b, -1))
        if FORMS[dtype].kind == "i"
        else None
    )
    b = unless(zero, ZeroDivisionError, "integer division by zero")
    if name == "div" and overflow is not None:
        b = unless(overflow, OverflowError, f"{least(dtype)} / -1 does not fit {dtype}")
    return plan.checked(plan.apply(name, a, b))


def _batch_norm(plan: Planner, x: Value, *statistics: Value, eps: float) -> Value:
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    mean, variance, weight, bias = (plan.reshape(plan.widen(s), shape) for s in statistics)
    deviation = plan.apply("sqrt", plan.apply("add", variance, values.constant(eps, mean.dtype)))
    scaled = plan.apply(
        "mul", plan.apply("sub", plan.widen(x), mean), plan.apply("div", weight, deviation)
    )
    return plan.cast(plan.apply("add", scaled, bias), x.dtype)


def _element(vector: Value, position: int) -> Value:
    return values.reshape(values.narrow(vector, 0, position, 1), ())


def _random_uniform(plan: Planner, state: Value, shape: Shape) -> Value:
    words = [_element(plan.plain(state), position) for position in range(3)]
    code = "f32(threefry(vec2({1}, {2}), vec2({0}, {3})) >> 8u) * 5.9604644775390625e-8"
    term = plan.term(code, "float32", values.counting(shape), *words)
    term.cost += 8  # Dear enough not to be computed twice.
    return term


def _adam_update(
    plan: Planner, param: Value, grad: Value, m: Value, v: Value, step: Value, rates: Value
) -> list[Value]:
    dtype, shape, wide = param.dtype, param.shape, step.dtype
    next_step = plan.apply("add", step, values.constant(1, wide))
    order = values.memory_order(param)
    param, grad, m, v = (plan.widen(x) for x in plan.fit(param, grad, m, v))
    lr, rate1, rate2, eps, l2, decay = (_element(plan.plain(rates), i) for i in range(6))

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
    return [*plan.together([plan.cast(x, dtype) for x in (param, m, v)], order), next_step]


_DIRECT = (
    *("neg", "abs", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "round"),
    *("add", "sub", "mul", "maximum", "minimum", "pow", "atan2", "eq", "lt", "le", "where"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"),
    *("relu", "relu_backward", "sigmoid", "gelu", "gelu_backward"),
)

LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_apply, name) for name in _DIRECT},
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    "full": lambda plan, shape, value, dtype: values.constant(value, str(dtype), tuple(shape)),
    "arange": lambda plan, size: plan.cast(values.counting((size,)), "int64"),
    "cast": lambda plan, x, dtype: plan.cast(x, str(dtype)),
    "batch_norm": _batch_norm,
    "random_uniform": _random_uniform,
    "adam_update": _adam_update,
}
