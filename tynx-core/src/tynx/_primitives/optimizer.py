"""Optimizer updates, each one pass over a parameter and its state."""

from __future__ import annotations

from tynx import _dtypes
from tynx._engine.primitive import Operand, Primitive, Result
from tynx._engine.tensor import Tensor
from tynx._primitives.checks import FLOAT, common_dtype, expect_dtype, expect_shape
from tynx._primitives.elementwise import keep_where, log1p, sqrt, tanh, widened


def _adam_rule(
    param: Operand, grad: Operand, m: Operand, v: Operand, step: Operand, rates: Operand
) -> list[Result]:
    dtype = common_dtype(FLOAT, param, grad, m, v)
    for operand in (grad, m, v):
        expect_shape("a gradient and moments", operand, param.shape)
    for what, operand, shape in (("a step", step, ()), ("rates", rates, (6,))):
        expect_shape(what, operand, shape)
        expect_dtype(what, operand, _dtypes.promote_types(dtype, _dtypes.float32))
    return [(param.shape, dtype)] * 3 + [((), step.dtype)]


def _bias_correction(rate: Tensor, step: Tensor) -> Tensor:
    # 1 - (1 - rate)^step, through tanh because the direct form cancels in the first steps.
    half = tanh(log1p(-rate) * step * -0.5)
    return 2 * half / (1 + half)


def _adam_update(*operands: Tensor) -> list[Tensor]:
    param, grad, m, v, step, rates = map(widened, operands)
    lr, first_rate, second_rate, eps, l2, decay = (rates[index] for index in range(6))
    step = step + 1
    grad = grad + keep_where(l2 != 0, l2 * param)
    m = m + first_rate * (grad - m)
    v = v + second_rate * (grad * grad - v)
    spread = sqrt(v / _bias_correction(second_rate, step)) + eps
    param = param * (1 - lr * decay) - lr / _bias_correction(first_rate, step) * m / spread
    return [*(result.to(operands[0].dtype) for result in (param, m, v)), step]


adam_update = Primitive(
    "adam_update", _adam_rule, decomposition=_adam_update, results=4, updates=(0, 2, 3, 4)
)
