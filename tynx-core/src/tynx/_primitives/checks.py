"""What shape rules share. They compare sizes sparingly: comparing a `Dim` records a guard."""

from __future__ import annotations

from typing import Any

from tynx._dim import same
from tynx._dtypes import DType
from tynx._engine.primitive import Operand, Result
from tynx._engine.tensor import Shape
from tynx._engine.transfer import MAX_RANK
from tynx._errors import DTypeError, ShapeError

ANY, NUMBER, FLOAT, INTEGER, BITS = "biuf", "iuf", "f", "iu", "biu"
_KIND_NAMES = {
    NUMBER: "an integer or floating-point",
    FLOAT: "a floating-point",
    INTEGER: "an integer",
    BITS: "an integer or bool",
}


def common_dtype(kinds: str, first: Operand, *others: Operand) -> DType:
    """The one dtype of these operands, which must be of the given kinds."""
    dtype = first.dtype
    if dtype.kind not in kinds:
        raise DTypeError(f"expected {_KIND_NAMES[kinds]} tensor, got {dtype}")
    for other in others:
        if other.dtype is not dtype:
            raise DTypeError(f"expected tensors of one dtype, got {dtype} and {other.dtype}")
    return dtype


def expect_dtype(what: str, operand: Operand, dtype: DType) -> None:
    if operand.dtype is not dtype:
        raise DTypeError(f"expected {what} of dtype {dtype}, got {operand.dtype}")


def expect_shape(what: str, operand: Operand, shape: Shape) -> None:
    if operand.shape != shape:
        raise ShapeError(f"expected {what} of shape {shape}, got {operand.shape}")


def expect_rank(what: str, operand: Operand, least: int) -> None:
    if len(operand.shape) < least:
        raise ShapeError(f"expected {what} of rank {least} or more, got shape {operand.shape}")


def expect_axis(axis: int, operand: Operand) -> None:
    if not 0 <= axis < len(operand.shape):
        raise ShapeError(f"axis {axis} is out of range for shape {operand.shape}")


def valid_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"expected a rank of at most {MAX_RANK}, got {len(shape)}")
    for size in shape:
        if size < 0:
            raise ShapeError(f"expected sizes that are not negative, got {shape}")
    return shape


def is_one(size: int) -> bool:
    """Whether a size is 1 whatever the dynamic sizes are."""
    return type(size) is int and size == 1


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """The shape that both broadcast to."""
    if first is second or not second:
        return first
    if not first:
        return second
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    result = []
    for a, b in zip(*padded, strict=True):
        if is_one(a):
            result.append(b)
        elif is_one(b):
            result.append(a)
        elif a == b:
            result.append(b if type(b) is int else a)
        elif a == 1 or b == 1:
            result.append(b if a == 1 else a)
        else:
            raise ShapeError(f"expected shapes that broadcast, got {first} and {second}")
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        is_one(a) or same(a, b) or a == b or a == 1
        for a, b in zip(shape[::-1], target[::-1], strict=False)
    )


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def float_like(x: Operand, *others: Operand, **settings: Any) -> Result:
    """The rule of a float primitive whose operands and result all have one shape."""
    for other in others:
        expect_shape("every operand", other, x.shape)
    if "axis" in settings:
        expect_axis(settings["axis"], x)
    return x.shape, common_dtype(FLOAT, x, *others)
