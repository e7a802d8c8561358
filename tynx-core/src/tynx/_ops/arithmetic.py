"""Arithmetic, comparisons and bitwise operations: what Python's operators stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tynx import _dtypes
from tynx._engine.dispatch import apply
from tynx._engine.primitive import Primitive
from tynx._engine.shortcuts import pair_shortcut, unary_shortcut
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import upload
from tynx._errors import DTypeError
from tynx._ops.promotion import Number, Operand, as_type, is_operand, promoted, result_type
from tynx._primitives import elementwise as primitives
from tynx._primitives.elementwise import keep_where
from tynx._primitives.sources import filled, scalar

_ON_BOOLS = {
    primitives.add: primitives.bitwise_or,
    primitives.maximum: primitives.bitwise_or,
    primitives.mul: primitives.bitwise_and,
    primitives.minimum: primitives.bitwise_and,
}
_PLAIN_NUMBERS = (float, int)
_HALVES = frozenset((_dtypes.float16, _dtypes.bfloat16))


def binary(primitive: Primitive, a: Any, b: Any, floating: bool = False) -> Tensor:
    """Promote two operands, and apply a primitive to them."""
    if isinstance(a, Tensor) and a.dtype.is_floating_point:
        if type(b) in _PLAIN_NUMBERS:
            b = scalar(b, a.dtype, a.device)
        if isinstance(b, Tensor) and b.dtype is a.dtype and b.device is a.device:
            result: Tensor = apply(primitive, (a, b))
            return result
    if primitive is primitives.mul and hasattr(b, "angle"):  # A mask times a spectrum.
        return cast(Tensor, b * a)
    operands = promoted(*_arrays_as_tensors(a, b), floating=floating)
    if operands[0].dtype is _dtypes.bool_:
        primitive = _ON_BOOLS.get(primitive, primitive)
    return primitive(*operands)


def _arrays_as_tensors(a: Any, b: Any) -> tuple[Any, Any]:
    if isinstance(b, np.ndarray) and isinstance(a, Tensor):
        return a, upload(b, a.device)
    if isinstance(a, np.ndarray) and isinstance(b, Tensor):
        return upload(a, b.device), b
    return a, b


def _scaling(primitive: Primitive, a: Operand, b: Operand, floating: bool = False) -> Tensor:
    # A number such as 1e-8 or 70000 is not rounded to 16 bits before it scales a tensor.
    tensor, other = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(tensor, Tensor) and tensor.dtype in _HALVES and isinstance(other, int | float):
        wide = [x.float() if isinstance(x, Tensor) else x for x in (a, b)]
        return as_type(binary(primitive, wide[0], wide[1]), tensor.dtype)
    return binary(primitive, a, b, floating)


@pair_shortcut
def plus(input: Operand, other: Operand) -> Tensor:
    return binary(primitives.add, input, other)


@pair_shortcut
def minus(input: Operand, other: Operand) -> Tensor:
    return binary(primitives.sub, input, other)


@pair_shortcut
def over(input: Operand, other: Operand) -> Tensor:
    return _scaling(primitives.div, input, other, floating=True)


def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    return plus(input, other if alpha == 1 else other * alpha)


def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    return minus(input, other if alpha == 1 else other * alpha)


@pair_shortcut
def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return _scaling(primitives.mul, input, other)


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, or that rounded by "trunc" or "floor", which keep integers integers."""
    if rounding_mode is None:
        return over(input, other)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise ValueError(f"div: expected rounding_mode None, trunc or floor; got {rounding_mode!r}")
    quotient = binary(primitives.div, input, other)
    if not quotient.dtype.is_floating_point:
        return quotient
    return where(quotient < 0, -primitives.floor(-quotient), primitives.floor(quotient))


def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder that has the sign of `input`."""
    return binary(primitives.rem, input, other)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def remainder(input: Operand, other: Operand) -> Tensor:
    """The remainder that has the sign of `other`, as Python's `%` gives."""
    a, b = promoted(input, other)
    rest = primitives.rem(a, b)
    return rest + keep_where(_signs_differ(rest, b), b)


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """The quotient rounded down, as Python's `//` gives."""
    a, b = promoted(input, other)
    rest = primitives.rem(a, b)
    lower = as_type(_signs_differ(rest, b), a.dtype)
    if a.dtype.is_floating_point:
        return where(b == 0, a / b, primitives.round_((a - rest) / b) - lower)
    return primitives.div(a, b) - lower


def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    if type(exponent) is int and exponent == 2 and getattr(input, "dtype", None) is _dtypes.float32:
        return mul(input, input)
    dtype = result_type(input, exponent)
    if isinstance(input, Tensor) and not isinstance(exponent, Tensor):
        base = as_type(input, dtype)
        if exponent in (2, 3):
            return base * base if exponent == 2 else base * base * base
        if exponent == 0.5:
            return primitives.sqrt(base)
        if exponent < 0 and not dtype.is_floating_point:
            raise DTypeError(f"pow: expected an exponent of 0 or more for {dtype}, got {exponent}")
        if dtype.is_integer:
            return _repeated_product(base, int(exponent))
    if dtype.is_floating_point:
        return binary(primitives.pow_, input, exponent)
    return _integer_power(*promoted(input, exponent))


def _repeated_product(base: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return filled(base.shape, 1, base.dtype, base.device)
    half = _repeated_product(base * base, exponent // 2)
    return half * base if exponent % 2 else half


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    result, square = filled((), 1, base.dtype, base.device), base
    for bit in range(8 * base.dtype.itemsize - base.dtype.is_signed):
        result = where((exponent >> bit) & 1 == 1, result * square, result)
        square = square * square
    # A negative power truncates to 0, unless the base is 1 or -1.
    return keep_where((exponent >= 0) | (primitives.abs_(base) == 1), result)


@unary_shortcut
def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return primitives.neg(input)


@unary_shortcut
def abs(input: Tensor) -> Tensor:
    """The absolute values."""
    return primitives.abs_(input) if isinstance(input, Tensor) else input.abs()  # A spectrum.


@pair_shortcut
def maximum(input: Operand, other: Operand) -> Tensor:
    """The greater of each pair. NaN wins."""
    return binary(primitives.maximum, input, other)


@pair_shortcut
def minimum(input: Operand, other: Operand) -> Tensor:
    """The lesser of each pair. NaN wins."""
    return binary(primitives.minimum, input, other)


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        input = scalar(input, result_type(input, other), condition.device)
    return primitives.where(condition, *promoted(input, other))


@pair_shortcut
def eq(input: Operand, other: Operand) -> Tensor:
    """`input == other`."""
    return binary(primitives.eq, input, other)


def ne(input: Operand, other: Operand) -> Tensor:
    """`input != other`."""
    return bitwise_not(eq(input, other))


@pair_shortcut
def lt(input: Operand, other: Operand) -> Tensor:
    """`input < other`."""
    return binary(primitives.lt, input, other)


@pair_shortcut
def le(input: Operand, other: Operand) -> Tensor:
    """`input <= other`."""
    return binary(primitives.le, input, other)


@pair_shortcut
def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`."""
    return binary(primitives.lt, other, input)


@pair_shortcut
def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`."""
    return binary(primitives.le, other, input)


@unary_shortcut
def bitwise_not(input: Tensor) -> Tensor:
    """`~input`."""
    return primitives.bitwise_not(input)


@pair_shortcut
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`."""
    return binary(primitives.bitwise_and, input, other)


@pair_shortcut
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`."""
    return binary(primitives.bitwise_or, input, other)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`."""
    return binary(primitives.bitwise_xor, input, other)


def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`."""
    return binary(primitives.shift_left, input, other)


def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`."""
    return binary(primitives.shift_right, input, other)


def reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    """The `__radd__` to a function's `__add__`."""

    def method(self: Tensor, other: Operand) -> Tensor:
        return function(other, self)

    return pair_shortcut(method)


def equality(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """`==` or `!=`, which leave what is no operand, such as None, to Python."""

    def method(self: Tensor, other: Any) -> Any:
        unrelated = not is_operand(other) and not hasattr(other, "__array__")
        return NotImplemented if unrelated else function(self, other)

    return pair_shortcut(method)
