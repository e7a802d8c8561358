"""Elementwise operators of several inputs: arithmetic, comparisons, logic and bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend import arrays, primitives
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import as_float, expect_broadcast, operand, reshaped, widest_float

_Binary = Callable[[Tensor, Tensor], Tensor]
_NUMPY_BROADCASTING = 7


def _with_old_broadcasting(function: _Binary) -> Callable[..., Tensor]:
    """Before opset 7 only `b` was broadcast, and `axis` said where its first axis lies."""

    def lowering(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        if broadcast and axis is not None and b.shape:
            start = axis + a.ndim if axis < 0 else axis
            b = reshaped(b, *b.shape, *(1,) * (a.ndim - start - b.ndim))
            expect_broadcast(f"B, from axis {axis} on,", b, a.shape)
        return function(a, b)

    return lowering


def _binary(name: str, function: _Binary, *, since: int = 1, moves: bool = False) -> None:
    def lowering(a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)

    lowers(name, since=max(since, _NUMPY_BROADCASTING), moves=moves)(lowering)
    if since < _NUMPY_BROADCASTING:
        lowers(name, until=_NUMPY_BROADCASTING)(_with_old_broadcasting(function))


_binary("Add", primitives.add)
_binary("Sub", primitives.sub)
_binary("Mul", primitives.mul)
_binary("Div", primitives.div)
_binary("Equal", primitives.eq, moves=True)
_binary("Less", primitives.lt)
_binary("Greater", lambda a, b: primitives.lt(b, a))
_binary("LessOrEqual", primitives.le, since=12)
_binary("GreaterOrEqual", lambda a, b: primitives.le(b, a), since=12)
_binary("And", primitives.bitwise_and)
_binary("Or", primitives.bitwise_or)
_binary("Xor", primitives.bitwise_xor)
_binary("BitwiseAnd", primitives.bitwise_and, since=18)
_binary("BitwiseOr", primitives.bitwise_or, since=18)
_binary("BitwiseXor", primitives.bitwise_xor, since=18)


@lowers("Not")
@lowers("BitwiseNot", since=18)
def invert(x: Tensor) -> Tensor:
    return primitives.bitwise_not(x)


@lowers("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return primitives.shift_left(x, y) if direction == "LEFT" else primitives.shift_right(x, y)


@lowers("Pow", since=_NUMPY_BROADCASTING)
def power(x: Tensor, y: Tensor | float) -> Tensor:
    if isinstance(y, Tensor):
        if x.dtype.is_integer and y.dtype.is_integer:
            return tynx.pow(x, y.to(x.dtype))
        base = as_float(x) if x.dtype.is_floating_point else x.to(widest_float(x))
        return primitives.pow_(base, y.to(base.dtype)).to(x.dtype)
    if x.dtype.is_floating_point or (y >= 0 and isinstance(y, int)):
        return tynx.pow(x, y)
    return tynx.pow(x.to(widest_float(x)), y).to(x.dtype)


lowers("Pow", until=_NUMPY_BROADCASTING)(_with_old_broadcasting(power))


@lowers("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    rest = primitives.rem(a, b)
    if fmod:
        return rest
    rest = primitives.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    if a.dtype.is_floating_point:
        # A zero takes the divisor's sign. Its gradient stays that of `rest`.
        zero = arrays.keep_where(b < 0, operand(-0.0, b)) - (rest.detach() - rest)
        rest = primitives.where(rest == 0, zero, rest)
    return rest


@lowers("Where", since=9, moves=True)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return primitives.where(condition, x, y)


@lowers("Sum")
def sum_(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(primitives.add, others, first)


@lowers("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return (sum_(*map(as_float, (first, *others))) / (1 + len(others))).to(first.dtype)


@lowers("Max")
def max_(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(primitives.maximum, others, first)


@lowers("Min")
def min_(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(primitives.minimum, others, first)
