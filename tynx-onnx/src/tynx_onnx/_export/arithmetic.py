"""Elementwise primitives and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tynx.extend.graph import Value
from tynx_onnx._export.writer import PRINTERS, Operand, Writer, prints
from tynx_onnx._ir.dtypes import dtype_code

_DIRECT = {
    **{name: name.capitalize() for name in ("abs", "add", "cos", "div", "erf", "exp", "floor")},
    **{name: name.capitalize() for name in ("log", "mul", "pow", "relu", "round", "sigmoid")},
    **{name: name.capitalize() for name in ("sin", "softmax", "sqrt", "sub", "tanh")},
    "eq": "Equal",
    "log_softmax": "LogSoftmax",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
}
_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "bitwise_not": "Not"}


def _direct(op_type: str, write: Writer, y: Value, *operands: Value, **attributes: Any) -> str:
    return write(op_type, *operands, **attributes)


def _logical(op_type: str, write: Writer, y: Value, *operands: Value) -> str:
    if y.dtype == "bool":
        return write(op_type, *operands)
    write.require(18, "a bitwise operation on integers")
    return write(f"Bitwise{op_type}", *operands)


def _ordering(op_type: str, write: Writer, y: Value, a: Value, b: Value) -> str:
    return write(op_type, *(write.cast(x, "int32") if x.dtype == "bool" else x for x in (a, b)))


PRINTERS.update({name: partial(_direct, op_type) for name, op_type in _DIRECT.items()})
PRINTERS.update({name: partial(_logical, op_type) for name, op_type in _LOGICAL.items()})
PRINTERS.update(lt=partial(_ordering, "Less"), le=partial(_ordering, "LessOrEqual"))


@prints("stop_gradient")
def _stop_gradient(write: Writer, y: Value, x: Value) -> str:
    return write.name(x)


@prints("cast")
def _cast(write: Writer, y: Value, x: Value, dtype: str) -> str:
    return write.cast(x, dtype)


@prints("neg")
def _neg(write: Writer, y: Value, x: Value) -> str:
    return write("Neg", x) if x.dtype.is_signed else write("Sub", write.number(0, x.dtype), x)


@prints("rem")
def _rem(write: Writer, y: Value, a: Value, b: Value) -> str:
    if y.dtype.is_floating_point:
        return write("Mod", a, b, fmod=1)
    # ONNX Runtime takes fmod through double, which is not exact for large integers.
    return write("Sub", a, write("Mul", write("Div", a, b), b))


@prints("where")
def _where(write: Writer, y: Value, condition: Value, a: Value, b: Value) -> str:
    if y.dtype != "bool":
        return write("Where", condition, a, b)
    # ONNX Runtime has no Where for bools.
    return write("Or", write("And", condition, a), write("And", write("Not", condition), b))


@prints("log1p")
def _log1p(write: Writer, y: Value, x: Value) -> str:
    # The logarithm of the rounded sum, corrected by how far it was rounded.
    zero, one = write.number(0, x.dtype), write.number(1, x.dtype)
    total = write("Add", x, one)
    added = write("Sub", total, one)
    correction = write("Where", write("Equal", added, x), one, write("Div", x, added))
    corrected = write("Mul", write("Log", total), correction)
    return write("Where", write("Equal", added, zero), x, corrected)


@prints("atan2")
def _atan2(write: Writer, y: Value, a: Value, b: Value) -> str:
    zero, pi = write.number(0, y.dtype), write.number(math.pi, y.dtype)

    def is_negative(x: Value) -> str:  # -0.0 counts.
        return write("Less", write("Add", x, write("Reciprocal", x)), zero)

    # 0 / 0 and inf / inf have an angle too.
    diagonal = write("Mul", write("Sign", a), write("Sign", b))
    is_diagonal = write("Equal", write("Abs", a), write("Abs", b))
    angle = write("Atan", write("Where", is_diagonal, diagonal, write("Div", a, b)))
    half_turn = write("Where", is_negative(a), write("Neg", pi), pi)
    return write("Where", is_negative(b), write("Add", angle, half_turn), angle)


def _shift(direction: str, write: Writer, y: Value, x: Value, count: Value) -> str:
    # BitShift takes unsigned integers only, and leaves a count beyond their width undefined.
    wide, by = write.cast(x, "int64"), write.cast(count, "int64")
    zero, ones = write.number(0), write.number(-1)
    negative = write("Less", wide, zero) if direction == "RIGHT" and y.dtype.is_signed else None

    def complemented(value: str) -> str:
        return write("Where", negative, write("Sub", ones, value), value) if negative else value

    operands = write.cast(complemented(wide), "uint64"), write.cast(by, "uint64")
    shifted = write.cast(write("BitShift", *operands, direction=direction), "int64")
    width = write.number(8 * y.dtype.itemsize)
    fits = write("And", write("GreaterOrEqual", by, zero), write("Less", by, width))
    return write.cast(complemented(write("Where", fits, shifted, zero)), y.dtype)


PRINTERS.update(shift_left=partial(_shift, "LEFT"), shift_right=partial(_shift, "RIGHT"))


@prints("gelu")
def _gelu(write: Writer, y: Value, x: Value, approximate: str) -> str | None:
    return write("Gelu", x, approximate=approximate) if write.opset >= 20 else None


@prints("random_uniform")
def _random_uniform(write: Writer, y: Value, shape: Sequence[int]) -> str:
    blank = write("ConstantOfShape", write.sizes(shape))
    return write("RandomUniformLike", blank, dtype=dtype_code(y.dtype))


def reduce(
    op_type: str, write: Writer, y: Value, x: Operand, axes: Sequence[int], keepdims: bool
) -> str:
    if write.opset >= 18 or op_type == "ReduceSum":
        return write(op_type, x, write.sizes(axes), keepdims=int(keepdims))
    return write(op_type, x, axes=axes, keepdims=int(keepdims))


for _name in ("sum", "prod", "max", "min"):
    PRINTERS[_name] = partial(reduce, f"Reduce{_name.capitalize()}")


@prints("mean")
def _mean(write: Writer, y: Value, x: Value, axes: Sequence[int], keepdims: bool) -> str:
    rank = len(x.shape)
    if keepdims and rank > 3 and tuple(axes) == tuple(range(2, rank)) and x.dtype != "float64":
        return write("GlobalAveragePool", x)
    return reduce("ReduceMean", write, y, x, axes, keepdims)


def _position(op_type: str, write: Writer, y: Value, x: Value, axis: int) -> str:
    return write(op_type, x, axis=axis, keepdims=0)


PRINTERS.update(argmax=partial(_position, "ArgMax"), argmin=partial(_position, "ArgMin"))


@prints("cumsum")
def _cumsum(write: Writer, y: Value, x: Value, axis: int) -> str:
    return write("CumSum", x, write.number(axis))


@prints("argsort")
def _argsort(write: Writer, y: Value, x: Value, axis: int, descending: bool) -> str:
    count = write.sizes([x.shape[axis]])
    return write.many(2, "TopK", x, count, axis=axis, largest=int(descending))[1]
