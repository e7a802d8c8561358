"""Primitives that rearrange elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx._engine.primitive import Operand, Primitive, Result, each
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import (
    ANY,
    broadcasts_to,
    common_dtype,
    expect_axis,
    replaced,
    valid_shape,
)
from tynx._primitives.sources import filled, zeros_as


def _reshape_rule(x: Operand, shape: Shape) -> Result:
    if math.prod(valid_shape(shape)) != math.prod(x.shape):
        raise ShapeError(
            f"expected a shape of {math.prod(x.shape)} elements, as {x.shape} has; got {shape}"
        )
    return shape, x.dtype


def _permute_rule(x: Operand, axes: Shape) -> Result:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"expected each axis of shape {x.shape} once, got {axes}")
    return tuple([x.shape[axis] for axis in axes]), x.dtype


def _unpermute(x: Tensor, axes: Shape) -> Tensor:
    return permute(x, axes=tuple(sorted(range(len(axes)), key=axes.__getitem__)))


def _expand_rule(x: Operand, shape: Shape) -> Result:
    if not broadcasts_to(x.shape, valid_shape(shape)):
        raise ShapeError(f"expected a shape that {x.shape} broadcasts to, got {shape}")
    return shape, x.dtype


def _write_through_expand(parent: Tensor, value: Tensor, shape: Shape) -> Tensor:
    if math.prod(shape) != math.prod(parent.shape):
        raise RuntimeError(
            f"cannot write to a tensor expanded from {parent.shape} to {shape}, whose elements "
            "share storage; clone() it first"
        )
    return reshape(value, shape=parent.shape)


def _flip_rule(x: Operand, axes: Shape) -> Result:
    for axis in axes:
        expect_axis(axis, x)
    return x.shape, x.dtype


def _slice_rule(x: Operand, starts: Shape, sizes: Shape, steps: Shape) -> Result:
    fits = len(starts) == len(sizes) == len(steps) == len(x.shape) and all(
        step >= 1 and size >= 0 and start >= 0 and start + (size - 1) * step < limit
        for limit, start, size, step in zip(x.shape, starts, sizes, steps, strict=True)
    )
    if not fits:
        raise ShapeError(
            f"expected a region inside shape {x.shape}, got starts {starts}, sizes {sizes} and "
            f"steps {steps}"
        )
    return sizes, x.dtype


def _slice_assign_rule(x: Operand, update: Operand, starts: Shape, steps: Shape) -> Result:
    _slice_rule(x, starts, update.shape, steps)
    return x.shape, common_dtype(ANY, x, update)


def _put_slice(parent: Tensor, value: Tensor, starts: Shape, sizes: Shape, steps: Shape) -> Tensor:
    return slice_assign(parent, value, starts=starts, steps=steps)


def _concat_rule(first: Operand, *others: Operand, axis: int) -> Result:
    expect_axis(axis, first)
    for other in others:
        if len(other.shape) != len(first.shape) or (
            replaced(other.shape, axis) != replaced(first.shape, axis)
        ):
            raise ShapeError(
                f"expected shapes that differ only along axis {axis}, got {first.shape} and "
                f"{other.shape}"
            )
    size = sum(part.shape[axis] for part in (first, *others))
    return replaced(first.shape, axis, size), common_dtype(ANY, first, *others)


def slice_axis(x: Tensor, axis: int, start: int, size: int, step: int = 1) -> Tensor:
    """`size` elements along one axis, as a tensor that is no alias."""
    rank = len(x.shape)
    return slice_(
        x,
        starts=replaced((0,) * rank, axis, start),
        sizes=replaced(x.shape, axis, size),
        steps=replaced((1,) * rank, axis, step),
    )


def _concat_gradient(
    g: Tensor, y: Tensor, needs: Sequence[bool], *parts: Tensor, axis: int
) -> list[Tensor | None]:
    gradients, start = [], 0
    for part, need in zip(parts, needs, strict=True):
        gradients.append(slice_axis(g, axis, start, part.shape[axis]) if need else None)
        start += part.shape[axis]
    return gradients


def _pad_rule(x: Operand, before: Shape, after: Shape, value: float) -> Result:
    if not len(before) == len(after) == len(x.shape) or any(n < 0 for n in before + after):
        raise ShapeError(
            f"expected an amount of 0 or more for each side of each axis of {x.shape}, got "
            f"{before} and {after}"
        )
    return tuple(map(sum, zip(before, x.shape, after, strict=True))), x.dtype


def _pad(x: Tensor, before: Shape, after: Shape, value: float) -> Tensor:
    shape, _ = _pad_rule(x, before, after, value)
    if shape == x.shape:
        return reshape(x, shape=shape)
    canvas = filled(shape, value, x.dtype, x.device)
    return slice_assign(canvas, x, starts=before, steps=(1,) * len(shape))


def unpad(x: Tensor, before: Shape, shape: Shape) -> Tensor:
    """The part of a padded tensor that was there before."""
    return slice_(x, starts=before, sizes=shape, steps=(1,) * len(shape))


reshape: Primitive = Primitive(
    "reshape",
    _reshape_rule,
    each(lambda g, y, x, shape: reshape(g, shape=x.shape)),
    write_back=lambda parent, value, shape: reshape(value, shape=parent.shape),
)
permute = Primitive(
    "permute",
    _permute_rule,
    each(lambda g, y, x, axes: _unpermute(g, axes)),
    write_back=lambda parent, value, axes: _unpermute(value, axes),
)
expand = Primitive(
    "expand", _expand_rule, each(lambda g, y, x, shape: g), write_back=_write_through_expand
)
flip: Primitive = Primitive(
    "flip",
    _flip_rule,
    each(lambda g, y, x, axes: flip(g, axes=axes)),
    write_back=lambda parent, value, axes: flip(value, axes=axes),
)
slice_ = Primitive(
    "slice",
    _slice_rule,
    each(lambda g, y, x, **region: _put_slice(zeros_as(x), g, **region)),
    write_back=_put_slice,
)
slice_assign: Primitive = Primitive(
    "slice_assign",
    _slice_assign_rule,
    each(
        lambda g, y, x, update, **region: slice_assign(g, zeros_as(update), **region),
        lambda g, y, x, update, **region: slice_(g, sizes=update.shape, **region),
    ),
)
concat = Primitive("concat", _concat_rule, _concat_gradient)
pad = Primitive(
    "pad",
    _pad_rule,
    each(lambda g, y, x, before, after, value: unpad(g, before, x.shape)),
    decomposition=_pad,
)
