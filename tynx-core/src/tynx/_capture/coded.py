"""What the integer pass knows of a value, and how it makes operations from that."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tynx import _dtypes
from tynx._capture.builder import Builder, number_in
from tynx._capture.program import Op, Value
from tynx._devices import Device
from tynx._dim import hint, is_dynamic, same
from tynx._dtypes import DType
from tynx._engine.primitive import Primitive
from tynx._engine.tensor import Shape
from tynx._primitives import elementwise as each
from tynx._primitives import integer, movement
from tynx._primitives.integer import Output, Residual
from tynx._primitives.quantization import dequantize
from tynx.backend import Settings, Spec

BYTES = (_dtypes.int8, _dtypes.uint8)
_ALL_CODES = np.arange(256, dtype=np.uint8)


class Declined(Exception):
    """A precondition does not hold, or the backend has no kernel: the float operations stay."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


class Table(NamedTuple):
    """A value that is `entries[source]`."""

    source: Value
    entries: Value


class Codes(NamedTuple):
    """A value that is `(codes - zero) * scale`, with a whole `zero` in the codes' range.

    Only weights keep signed codes: the kernels take activations unsigned.
    """

    codes: Value
    scale: Value
    zero: Value
    plain: DType | None = None
    """Set if the value is just the integers of this dtype."""
    maker: Layer | None = None
    """The layer that rounds to these codes, if nothing else reads them."""

    def numbers(self) -> tuple[float, int]:
        """The one scale and zero point of unsigned codes."""
        scale, zero = number_in(self.scale), number_in(self.zero)
        require(self.codes.dtype is _dtypes.uint8 and None not in (scale, zero))
        require(0 < scale < math.inf)
        return scale, int(zero)

    def table(self, emit: Emitter) -> Table | None:
        numbers = number_in(self.scale), number_in(self.zero)
        if self.codes.dtype is not _dtypes.uint8 or None in numbers or emit.is_fixed(self.codes):
            return None
        every = emit.builder.constant(_ALL_CODES)
        return Table(self.codes, emit(dequantize, every, *map(emit.number, numbers)))


class Blocks(NamedTuple):
    """A weight in blocks, or its transpose."""

    weight: tuple[Value, ...]
    bits: int
    is_turned: bool


class Emitter:
    """Makes the new program's values, and knows which depend on weights alone."""

    def __init__(self, device: Device, fixed: Collection[Value]) -> None:
        self.builder, self._device, self._fixed = Builder(), device, set(fixed)

    def is_fixed(self, value: Value) -> bool:
        return value.array is not None or value in self._fixed

    def _noted(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Sequence[Value]:
        if inputs and all(map(self.is_fixed, inputs)):
            self._fixed.update(outputs)
        return outputs

    def copy(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        results = [(value.shape, value.dtype) for value in op.outputs]
        made = self.builder.emit(op.primitive, inputs, op.settings, results, self._device)
        return self._noted(inputs, made)

    def __call__(self, primitive: Primitive, *inputs: Value, **settings: Any) -> Value:
        made = self.builder.call(primitive, self._device, *inputs, **settings)
        return self._noted(inputs, [made])[0]

    def accepted(self, primitive: Primitive, *inputs: Value, **settings: Any) -> Value:
        """An operation that is only worth having if the backend runs it whole."""
        specs = [Spec(tuple(map(hint, value.shape)), value.dtype) for value in inputs]
        plain = {k: tuple(map(hint, v)) if is_dynamic(v) else v for k, v in settings.items()}
        require(self._device._backend.accepts(primitive.name, specs, plain))
        return self(primitive, *inputs, **settings)

    def number(self, number: float) -> Value:
        return self.builder.constant(np.array(number, np.float32))

    def plus(self, value: Value, term: Value) -> Value:
        return value if number_in(term) == 0 else self(each.add, value, term)

    def single(self, value: Value) -> Value:
        require(all(same(size, 1) for size in value.shape))
        return self(movement.reshape, value, shape=())

    def along(self, value: Value, shape: Shape, axis: int) -> Value:
        """One number, or one for each place along `axis`, of a value that broadcasts to `shape`."""
        if all(same(size, 1) for size in value.shape):
            return self.single(value)
        sizes = (1,) * (len(shape) - len(value.shape)) + value.shape
        require(same(sizes, tuple(size if a == axis else 1 for a, size in enumerate(shape))))
        return self(movement.reshape, value, shape=(shape[axis],))

    def permuted(self, value: Value, rank: int, axes: Shape) -> Value:
        if not value.shape:
            return value
        whole = self(movement.reshape, value, shape=(1,) * (rank - len(value.shape)) + value.shape)
        return self(movement.permute, whole, axes=axes)

    def looked_up(self, codes: Value, entries: Value) -> Value:
        assert entries.array is not None
        if entries.dtype is codes.dtype and np.array_equal(entries.array, _ALL_CODES):
            return codes
        return self.accepted(integer.lookup, codes, entries)

    def shifted(self, signed: Codes) -> Codes:
        codes = self.looked_up(signed.codes, self.builder.constant(_ALL_CODES ^ 128))
        return signed._replace(codes=codes, zero=self(each.add, signed.zero, self.number(128)))

    def plain(self, integers: Value) -> Codes:
        codes = Codes(integers, self.number(1), self.number(0), integers.dtype)
        stays = integers.dtype is _dtypes.uint8 or self.is_fixed(integers)
        return codes if stays else self.shifted(codes)

    def as_stored(self, plain: Codes) -> Value:
        """The integers that plain codes stand for."""
        if plain.codes.dtype is plain.plain:
            return plain.codes
        return self.looked_up(plain.codes, self.builder.constant((_ALL_CODES ^ 128).view(np.int8)))


@dataclass(frozen=True)
class Pending:
    """Work on codes that is not emitted yet, since a clamp or a `quantize` may still join it."""

    low: float = field(default=-math.inf, kw_only=True)
    high: float = field(default=math.inf, kw_only=True)

    def finish(self, emit: Emitter, output: Output) -> Value:
        raise NotImplementedError

    def _over(self, emit: Emitter, divisor: float) -> Self:
        raise NotImplementedError

    def divided(self, emit: Emitter, divisor: float) -> Self:
        require((self.low, self.high) == (-math.inf, math.inf))
        return self._over(emit, divisor)

    def clamped(self, low: float, high: float) -> Self:
        low, high = max(self.low, low), min(self.high, high)
        require(low <= high)
        return replace(self, low=low, high=high)

    def as_floats(self, emit: Emitter) -> Value | None:
        try:
            return self.finish(emit, Output(low=self.low, high=self.high))
        except Declined:
            return None

    def as_codes(
        self, emit: Emitter, scale: float, output: Output
    ) -> tuple[Value, Layer | None] | None:
        """The codes of `scale`, and the layer that a residual could still join."""
        # Rounding never changes an order, so a clamp before it is one to the rounded bounds.
        steps = np.rint(np.array([self.low, self.high], np.float32) / np.float32(scale))
        low, high = np.clip(steps, output.low, output.high).tolist()
        output = output._replace(low=low, high=high)
        try:
            scaled = self._over(emit, scale)
            codes = scaled.finish(emit, output)
        except Declined:
            return None
        if isinstance(scaled, Layer) and scaled.residual is None:
            return codes, replace(scaled, rounded=output)
        return codes, None


@dataclass(frozen=True)
class Layer(Pending):
    """An integer product or convolution, times `scale` plus `bias`."""

    primitive: Primitive
    operands: tuple[Value, ...]
    settings: Settings
    channels: int
    scale: Value
    bias: Value
    rounded: Output | None = None
    residual: tuple[Value, Residual] | None = None

    @classmethod
    def of(
        cls, emit: Emitter, is_conv: bool, operands: Sequence[Value], settings: Settings
    ) -> Layer:
        x, weight, *zeros = operands
        zeros = [emit(each.cast, z, dtype=v.dtype) for z, v in zip(zeros, (x, weight), strict=True)]
        primitive = integer.conv_quantized if is_conv else integer.matmul_quantized
        channels = weight.shape[0 if is_conv else -1]
        return cls(
            primitive, (x, weight, *zeros), settings, channels, emit.number(1), emit.number(0)
        )

    def channel_axis(self, shape: Shape) -> int:
        return 1 if self.primitive is integer.conv_quantized else len(shape) - 1

    def _expect_affine(self) -> None:
        require(self.residual is None and (self.low, self.high) == (-math.inf, math.inf))

    def times(self, emit: Emitter, factor: Value) -> Layer:
        self._expect_affine()
        bias = self.bias if number_in(self.bias) == 0 else emit(each.mul, self.bias, factor)
        return replace(self, scale=emit(each.mul, self.scale, factor), bias=bias)

    def plus(self, emit: Emitter, term: Value) -> Layer:
        self._expect_affine()
        return replace(self, bias=emit.plus(term, self.bias))

    def joined(self, other: Codes, own: Codes | None) -> Layer:
        """The sum with `other`: of this layer as it is, or of the codes that it rounds to."""
        gain, zero = other.numbers()
        if own is None:
            self._expect_affine()
            return replace(self, residual=(other.codes, Residual(False, 0, 0, 1.0, gain, zero)))
        assert self.rounded is not None
        own_gain, own_zero = own.numbers()
        require(own_zero == self.rounded.zero)
        joining = Residual(True, self.rounded.low, self.rounded.high, own_gain, gain, zero)
        return replace(self, residual=(other.codes, joining), low=-math.inf, high=math.inf)

    def _over(self, emit: Emitter, divisor: float) -> Self:
        if self.residual is None:
            scale, bias = (emit(each.div, v, emit.number(divisor)) for v in (self.scale, self.bias))
            return replace(self, scale=scale, bias=bias)
        codes, how = self.residual
        how = how._replace(
            own_gain=how.own_gain / divisor, residual_gain=how.residual_gain / divisor
        )
        return replace(self, residual=(codes, how))

    def finish(self, emit: Emitter, output: Output) -> Value:
        affine = [emit(movement.expand, v, shape=(self.channels,)) for v in (self.scale, self.bias)]
        operands, settings = [*self.operands, *affine], {**self.settings, **output._asdict()}
        if self.residual is not None:
            operands.append(self.residual[0])
            settings |= self.residual[1]._asdict()
        return emit.accepted(self.primitive, *operands, **settings)


@dataclass(frozen=True)
class Pool(Pending):
    codes: Value
    mean: bool
    x_zero: int
    gain: float
    window: Settings

    def _over(self, emit: Emitter, divisor: float) -> Self:
        return replace(self, gain=self.gain / divisor)

    def finish(self, emit: Emitter, output: Output) -> Value:
        settings = {"mean": self.mean, "x_zero": self.x_zero, "gain": self.gain, **self.window}
        return emit.accepted(integer.pool_quantized, self.codes, **settings, **output._asdict())


@dataclass(frozen=True)
class Combination(Pending):
    """The sum, the difference or the product of two tensors of codes."""

    operands: tuple[Value, Value]
    multiplies: bool
    zeros: tuple[int, int]
    gains: tuple[float, float]

    @classmethod
    def of(cls, a: Codes, b: Codes, primitive: Primitive) -> Combination:
        (a_gain, a_zero), (b_gain, b_zero) = a.numbers(), b.numbers()
        gains = a_gain, -b_gain if primitive is each.sub else b_gain
        return cls((a.codes, b.codes), primitive is each.mul, (a_zero, b_zero), gains)

    def _over(self, emit: Emitter, divisor: float) -> Self:
        a, b = self.gains
        return replace(self, gains=(a / divisor, b if self.multiplies else b / divisor))

    def finish(self, emit: Emitter, output: Output) -> Value:
        names = "a_zero", "b_zero", "a_gain", "b_gain"
        settings = dict(zip(names, (*self.zeros, *self.gains), strict=True), **output._asdict())
        primitive = integer.combine_quantized
        return emit.accepted(primitive, *self.operands, multiplies=self.multiplies, **settings)
