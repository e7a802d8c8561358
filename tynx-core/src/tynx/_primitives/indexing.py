"""Primitives that read or write at positions given by a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx import _dtypes
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import OperandError, ShapeError
from tynx._primitives.checks import (
    ANY,
    NUMBER,
    common_dtype,
    expect_axis,
    expect_dtype,
    expect_shape,
    replaced,
    valid_shape,
)
from tynx._primitives.elementwise import keep_where
from tynx._primitives.movement import expand, reshape
from tynx._primitives.sources import filled, positions, zeros_as


def _take_rule(x: Operand, indices: Operand, axis: int) -> Result:
    expect_axis(axis, x)
    expect_dtype("indices", indices, _dtypes.int64)
    return valid_shape(replaced(x.shape, axis, *indices.shape)), x.dtype


def _gather_rule(x: Operand, indices: Operand, axis: int) -> Result:
    expect_axis(axis, x)
    expect_dtype("indices", indices, _dtypes.int64)
    if len(indices.shape) != len(x.shape) or (
        replaced(indices.shape, axis) != replaced(x.shape, axis)
    ):
        raise ShapeError(
            f"expected indices shaped as {x.shape} except along axis {axis}, got {indices.shape}"
        )
    return indices.shape, x.dtype


def _scatter_rule(x: Operand, indices: Operand, updates: Operand, axis: int, reduce: str) -> Result:
    if reduce not in ("set", "add", "mul", "max", "min"):
        raise OperandError(f"expected reduce to be set, add, mul, max or min; got {reduce!r}")
    expect_shape("updates", updates, _gather_rule(x, indices, axis)[0])
    return x.shape, common_dtype(ANY if reduce == "set" else NUMBER, x, updates)


def _index_add_rule(x: Operand, indices: Operand, updates: Operand, axis: int) -> Result:
    if len(indices.shape) != 1:
        raise ShapeError(f"expected 1-d indices, got shape {indices.shape}")
    expect_shape("updates", updates, _take_rule(x, indices, axis)[0])
    return x.shape, common_dtype(NUMBER, x, updates)


def spread(indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """`indices` laid along one axis, and repeated along the other axes of `shape`."""
    count = math.prod(indices.shape)
    column = reshape(indices, shape=replaced((1,) * len(shape), axis, count))
    return expand(column, shape=replaced(shape, axis, count))


def _scatter_gradient(
    g: Tensor,
    y: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    reduce: str,
) -> list[Tensor | None]:
    def at_updates(values: Tensor) -> Tensor:
        return gather(values, indices, axis=axis)

    def combined(base: Tensor, values: Tensor, how: str) -> Tensor:
        return scatter(base, indices, values, axis=axis, reduce=how)

    if reduce == "add":
        return [g, None, at_updates(g)]
    if reduce == "set":
        order = spread(positions(indices.shape[axis], x.device), indices.shape, axis)
        last = combined(filled(x.shape, -1, _dtypes.int64, x.device), order, "set")
        return [keep_where(last < 0, g), None, keep_where(at_updates(last) == order, at_updates(g))]
    if reduce == "mul":
        is_zero = updates == 0
        nonzero, zeros = keep_where(~is_zero, updates, 1), is_zero.to(x.dtype)
        alone = at_updates(combined(zeros_as(x), zeros, "add")) == zeros
        others = keep_where(alone, at_updates(combined(x, nonzero, "mul")) / nonzero)
        return [combined(g, updates, "mul"), None, at_updates(g) * others]
    kept, chosen = x == y, updates == at_updates(y)
    share = g / combined(kept.to(x.dtype), chosen.to(x.dtype), "add")
    return [keep_where(kept, share), None, keep_where(chosen, at_updates(share))]


def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    taken = gather(x, spread(indices, x.shape, axis), axis=axis)
    return reshape(taken, shape=replaced(x.shape, axis, *indices.shape))


def _take_gradient(g: Tensor, y: Tensor, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    count = math.prod(indices.shape)
    rows = reshape(g, shape=replaced(x.shape, axis, count))
    return index_add(zeros_as(x), reshape(indices, shape=(count,)), rows, axis=axis)


def _index_add(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter(x, spread(indices, x.shape, axis), updates, axis=axis, reduce="add")


gather = Primitive(
    "gather",
    _gather_rule,
    each(lambda g, y, x, at, axis: scatter(zeros_as(x), at, g, axis=axis, reduce="add"), None),
)
scatter: Primitive = Primitive(
    "scatter", _scatter_rule, _scatter_gradient, Keeps.INPUTS | Keeps.OUTPUT
)
take = Primitive("take", _take_rule, each(_take_gradient, None), decomposition=_take)
index_add = Primitive(
    "index_add",
    _index_add_rule,
    each(lambda g, *_, axis: g, None, lambda g, y, x, at, updates, axis: take(g, at, axis=axis)),
    decomposition=_index_add,
)
