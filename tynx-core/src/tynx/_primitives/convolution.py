"""Convolution and its two gradients. Each one's own gradients are the other two."""

from __future__ import annotations

import math
from typing import Any

from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import FLOAT, common_dtype, expect_rank, expect_shape
from tynx._primitives.matmul import matmul, transposed
from tynx._primitives.movement import reshape
from tynx._primitives.windows import Window


def convolved_shape(x: Shape, weight: Shape, groups: int, **window: Shape) -> Shape:
    if len(x) < 3 or len(weight) != len(x):
        raise ShapeError(
            f"expected an input (batch, channels, …) and a weight of the same rank, got {x} and "
            f"{weight}"
        )
    if groups < 1 or weight[0] % groups:
        raise ShapeError(f"expected groups that divide {weight[0]} output channels, got {groups}")
    if x[1] != weight[1] * groups:
        raise ShapeError(
            f"expected {weight[1] * groups} input channels for a weight of shape {weight} and "
            f"groups={groups}, got an input of shape {x}"
        )
    return (x[0], weight[0], *Window(weight[2:], **window).counts(x[2:]))


def _conv_rule(x: Operand, weight: Operand, *bias: Operand, **settings: Any) -> Result:
    shape = convolved_shape(x.shape, weight.shape, **settings)
    if bias:
        expect_shape("a bias", bias[0], weight.shape[:1])
    return shape, common_dtype(FLOAT, x, weight, *bias)


def _input_grad_rule(g: Operand, weight: Operand, size: Shape, **settings: Any) -> Result:
    expect_rank("an input", g, 3)
    expect_rank("a weight", weight, 3)
    shape = (g.shape[0], weight.shape[1] * settings["groups"], *size)
    expect_shape("an input", g, convolved_shape(shape, weight.shape, **settings))
    return shape, common_dtype(FLOAT, g, weight)


def _weight_grad_rule(g: Operand, x: Operand, kernel: Shape, **settings: Any) -> Result:
    expect_rank("a gradient", g, 3)
    expect_rank("an input", x, 3)
    shape = (g.shape[1], x.shape[1] // max(settings["groups"], 1), *kernel)
    expect_shape("a gradient", g, convolved_shape(x.shape, shape, **settings))
    return shape, common_dtype(FLOAT, g, x)


def _patches(x: Tensor, window: Window, groups: int) -> Tensor:
    """`[n, groups, a group's channels × kernel, windows]`."""
    columns = window.unfold(x)
    n, channels, kernel, count = columns.shape
    return reshape(columns, shape=(n, groups, channels // groups * kernel, count))


def _filters(weight: Tensor, groups: int) -> Tensor:
    return reshape(weight, shape=(groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))


def _by_group(g: Tensor, groups: int) -> Tensor:
    return reshape(g, shape=(g.shape[0], groups, g.shape[1] // groups, math.prod(g.shape[2:])))


def _conv(x: Tensor, weight: Tensor, *bias: Tensor, groups: int, **window: Shape) -> Tensor:
    y = matmul(_filters(weight, groups), _patches(x, Window(weight.shape[2:], **window), groups))
    y = reshape(y, shape=convolved_shape(x.shape, weight.shape, groups, **window))
    if bias:
        y = y + reshape(bias[0], shape=(y.shape[1], *(1 for _ in y.shape[2:])))
    return y


def _input_grad(g: Tensor, weight: Tensor, size: Shape, groups: int, **window: Shape) -> Tensor:
    columns = matmul(transposed(_filters(weight, groups)), _by_group(g, groups))
    shape = (g.shape[0], weight.shape[1] * groups, math.prod(weight.shape[2:]), columns.shape[-1])
    return Window(weight.shape[2:], **window).fold(reshape(columns, shape=shape), size)


def _weight_grad(g: Tensor, x: Tensor, kernel: Shape, groups: int, **window: Shape) -> Tensor:
    patches = _patches(x, Window(kernel, **window), groups)
    total = matmul(_by_group(g, groups), transposed(patches)).sum(0)
    return reshape(total, shape=(g.shape[1], x.shape[1] // groups, *kernel))


conv = Primitive(
    "conv",
    _conv_rule,
    each(
        lambda g, y, x, w, *bias, **how: conv_input_grad(g, w, size=x.shape[2:], **how),
        lambda g, y, x, w, *bias, **how: conv_weight_grad(g, x, kernel=w.shape[2:], **how),
        lambda g, *_, **how: g.sum((0, *range(2, len(g.shape)))),
    ),
    Keeps.OTHER_FACTOR,
    decomposition=_conv,
)
conv_input_grad: Primitive = Primitive(
    "conv_input_grad",
    _input_grad_rule,
    each(
        lambda h, y, g, w, size, **how: conv(h, w, **how),
        lambda h, y, g, w, size, **how: conv_weight_grad(g, h, kernel=w.shape[2:], **how),
    ),
    Keeps.OTHER_FACTOR,
    decomposition=_input_grad,
)
conv_weight_grad: Primitive = Primitive(
    "conv_weight_grad",
    _weight_grad_rule,
    each(
        lambda h, y, g, x, kernel, **how: conv(x, h, **how),
        lambda h, y, g, x, kernel, **how: conv_input_grad(g, h, size=x.shape[2:], **how),
    ),
    Keeps.OTHER_FACTOR,
    decomposition=_weight_grad,
)
