"""Max and average pooling, and `fold`, which adds windows back into an image."""

from __future__ import annotations

import math

from tynx import _dtypes
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Shape, Tensor
from tynx._primitives.checks import (
    FLOAT,
    NUMBER,
    common_dtype,
    expect_rank,
    expect_shape,
    valid_shape,
)
from tynx._primitives.elementwise import keep_where, widened
from tynx._primitives.movement import expand, reshape
from tynx._primitives.reduction import argmax, max_
from tynx._primitives.sources import positions
from tynx._primitives.windows import Window


def _pooled(shape: Shape, window: dict[str, Shape]) -> Shape:
    return (*shape[:2], *Window(**window).counts(shape[2:]))


def _pool_rule(kinds: str, x: Operand, window: dict[str, Shape]) -> Result:
    expect_rank("an input (batch, channels, …)", x, 3)
    return _pooled(x.shape, window), common_dtype(kinds, x)


def _max_backward_rule(g: Operand, x: Operand, **window: Shape) -> Result:
    expect_shape("a gradient", g, _pool_rule(FLOAT, x, window)[0])
    return x.shape, common_dtype(FLOAT, g, x)


def _avg_backward_rule(g: Operand, size: Shape, **window: Shape) -> Result:
    shape = (*g.shape[:2], *size)
    expect_shape("a gradient", g, _pooled(shape, window))
    return shape, common_dtype(FLOAT, g)


def _fold_rule(columns: Operand, size: Shape, **window: Shape) -> Result:
    counts = math.prod(window["kernel"]), math.prod(Window(**window).counts(size))
    expect_shape("columns", columns, (*columns.shape[:2], *counts))
    return valid_shape((*columns.shape[:2], *size)), common_dtype(NUMBER, columns)


def _per_window(g: Tensor) -> Tensor:
    return reshape(g, shape=(*g.shape[:2], 1, math.prod(g.shape[2:])))


def _max_pool(x: Tensor, **window: Shape) -> Tensor:
    columns = Window(**window).unfold(x, _dtypes.lowest(x.dtype))
    return reshape(max_(columns, axes=(2,), keepdims=False), shape=_pooled(x.shape, window))


def _max_pool_backward(g: Tensor, x: Tensor, **window: Shape) -> Tensor:
    columns = Window(**window).unfold(x.detach(), -math.inf)
    offsets = reshape(positions(columns.shape[2], x.device), shape=(columns.shape[2], 1))
    chosen = argmax(columns, axis=2).unsqueeze(2) == offsets
    return Window(**window).fold(keep_where(chosen, _per_window(g)), x.shape[2:])


def _avg_pool(x: Tensor, **window: Shape) -> Tensor:
    means = Window(**window).unfold(widened(x)).mean(2)
    return reshape(means, shape=_pooled(x.shape, window)).to(x.dtype)


def _avg_pool_backward(g: Tensor, size: Shape, **window: Shape) -> Tensor:
    count = math.prod(window["kernel"])
    share = _per_window(widened(g)) / count
    columns = expand(share, shape=(*g.shape[:2], count, share.shape[3]))
    return Window(**window).fold(columns, size).to(g.dtype)


max_pool = Primitive(
    "max_pool",
    lambda x, **window: _pool_rule(NUMBER, x, window),
    each(lambda g, y, x, **window: max_pool_backward(g, x, **window)),
    Keeps.INPUTS,
    decomposition=_max_pool,
)
max_pool_backward: Primitive = Primitive(
    "max_pool_backward", _max_backward_rule, decomposition=_max_pool_backward
)
avg_pool = Primitive(
    "avg_pool",
    lambda x, **window: _pool_rule(FLOAT, x, window),
    each(lambda g, y, x, **window: avg_pool_backward(g, size=x.shape[2:], **window)),
    decomposition=_avg_pool,
)
avg_pool_backward: Primitive = Primitive(
    "avg_pool_backward",
    _avg_backward_rule,
    each(lambda h, y, g, size, **window: avg_pool(h, **window)),
    decomposition=_avg_pool_backward,
)
fold = Primitive(
    "fold",
    _fold_rule,
    each(lambda g, y, columns, size, **window: Window(**window).unfold(g)),
    decomposition=lambda columns, size, **window: Window(**window).fold(columns, size),
)
