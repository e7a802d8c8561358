"""Turning `dequantize`, float operations and `quantize` into primitives on 8-bit codes.

Each operation is copied into a new program. Beside the copy goes what is known of its result: that
it is codes times a scale, a function of one tensor of codes, or a layer whose rounding may be yet
to come. An operation that can use such knowledge is also made from it, and dead code goes at the
end. Only a forward pass that writes nothing is rewritten, so training keeps its gradients.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tynx import _dtypes
from tynx._capture.builder import number_in
from tynx._capture.coded import (
    BYTES,
    Blocks,
    Codes,
    Combination,
    Declined,
    Emitter,
    Layer,
    Pending,
    Pool,
    Table,
    require,
)
from tynx._capture.program import Op, Program, Value, used_values
from tynx._dim import is_dynamic, same
from tynx._engine.primitive import Primitive
from tynx._engine.state import using
from tynx._engine.tensor import Shape
from tynx._primitives import activation, blocks, indexing, integer, movement, pooling
from tynx._primitives import elementwise as each
from tynx._primitives.convolution import conv
from tynx._primitives.integer import Output
from tynx._primitives.matmul import matmul, matmul_integer
from tynx._primitives.quantization import dequantize, quantize, quantize_dynamic
from tynx._primitives.reduction import sum_

if TYPE_CHECKING:
    from tynx._capture.capture import Capture

_SIGNS = {dequantize, quantize, matmul_integer, integer.conv_integer, blocks.dequantize_blocks}
_MOVES = (movement.reshape, movement.permute, movement.slice_, movement.flip, indexing.take)
_POINTWISE = {
    *(each.add, each.sub, each.mul, each.div, each.pow_, each.maximum, each.minimum, each.neg),
    *(each.abs_, each.exp, each.log, each.log1p, each.sqrt, each.tanh, each.erf, each.floor),
    *(each.round_, each.eq, each.lt, each.le, each.where, each.cast, quantize, dequantize),
    *(activation.relu, activation.sigmoid, activation.gelu),
}


def with_integers(capture: Capture) -> Capture:
    """The same call on integer primitives, as far as its backend accepts them."""
    program = capture.program
    if (
        capture.has_effects
        or capture.backward
        or _SIGNS.isdisjoint(op.primitive for op in program.ops)
    ):
        return capture
    copies = _Rewriter(program, Emitter(capture.device, capture.fixed)).run()
    changed = copy.copy(capture)
    changed.program = Program(program.inputs, [copies.get(v, v) for v in program.outputs])
    changed.results = [copies.get(r, r) if isinstance(r, Value) else r for r in capture.results]
    return changed


class _Rewriter:
    """The dicts are by the old program's values, and hold the new one's."""

    def __init__(self, program: Program, emit: Emitter) -> None:
        self.program, self.emit = program, emit
        self.uses = used_values(program.ops, program.outputs)
        self.copies: dict[Value, Value] = {}
        self.codes: dict[Value, Codes] = {}
        self.tables: dict[Value, Table] = {}
        self.pending: dict[Value, Pending] = {}
        self.parts: dict[Value, Op] = {}
        """Concatenations, which can be quantised part by part."""
        self.blocks: dict[Value, Blocks] = {}

    def run(self) -> dict[Value, Value]:
        for op in self.program.ops:
            with using(label=op.label):
                made = self.emit.copy(op, list(map(self.new, op.inputs)))
                self.copies.update(zip(op.outputs, made, strict=True))
                if op.primitive in _POINTWISE:
                    self._attempt(_Rewriter._tabulate, op)
                any(self._attempt(rule, op) for rule in _RULES.get(op.primitive, ()))
        return self.copies

    def _attempt(self, rule: Callable[[_Rewriter, Op], None], op: Op) -> bool:
        try:
            rule(self, op)
        except Declined:
            return False
        return True

    def new(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def _codes(self, value: Value) -> Codes:
        require(value in self.codes)
        return self.codes[value]

    def _sole(self, value: Value) -> Pending:
        """The unfinished work behind a value that nothing else reads."""
        require(value in self.pending and self.uses[value] == 1)
        return self.pending[value]

    def _set_codes(self, op: Op, codes: Codes) -> None:
        (result,) = op.outputs
        self.copies[result] = self.emit(dequantize, codes.codes, codes.scale, codes.zero)
        self.codes[result] = codes

    def _set_pending(self, op: Op, pending: Pending) -> None:
        (result,) = op.outputs
        if result.dtype is _dtypes.float32 and (finished := pending.as_floats(self.emit)):
            self.copies[result] = finished
        self.pending[result] = pending

    # Into codes and out of them

    def _table(self, value: Value) -> Table | None:
        if value not in self.tables and value in self.codes:
            return self.codes[value].table(self.emit)
        return self.tables.get(value)

    def _tabulate(self, op: Op) -> None:
        varying = [value for value in op.inputs if number_in(value) is None]
        tables = {value: table for value in varying if (table := self._table(value))}
        require(tables.keys() == set(varying) and len({t.source for t in tables.values()}) == 1)
        require(same(op.outputs[0].shape, varying[0].shape))
        operands = [
            tables[v].entries if v in tables else self.emit(movement.reshape, v, shape=())
            for v in op.inputs
        ]
        entries = self.emit(op.primitive, *operands, **op.settings)
        require(entries.array is not None)
        self.tables[op.outputs[0]] = Table(tables[varying[0]].source, entries)

    def _cast(self, op: Op) -> None:
        (x,), (result,) = op.inputs, op.outputs
        if x.dtype in BYTES and result.dtype is _dtypes.float32:
            self.codes[result] = self.emit.plain(self.new(x))
        elif x.dtype is _dtypes.int32 and result.dtype is _dtypes.float32:
            self._set_pending(op, self._sole(x))
        else:
            codes = self._codes(x)
            require(codes.plain is result.dtype)
            self.copies[result] = self.emit.as_stored(codes)

    def _plain_copy(self, op: Op) -> None:
        """Nothing is differentiated here."""
        self.copies[op.outputs[0]] = self.new(op.inputs[0])
        self.codes[op.outputs[0]] = self._codes(op.inputs[0])

    def _expect_zero_point(self, zero: Value, dtype: _dtypes.DType) -> None:
        if zero.array is None:
            require(self._codes(zero).plain is dtype)
        else:
            whole = np.clip(np.rint(zero.array), _dtypes.lowest(dtype), _dtypes.highest(dtype))
            require(np.array_equal(whole, zero.array))

    def _dequantize(self, op: Op) -> None:
        x, scale, zero = op.inputs
        require(scale.dtype is zero.dtype is _dtypes.float32)
        plain = self.emit.plain(self.new(x)) if x.dtype in BYTES else self._codes(x)
        require(plain.plain is not None)
        assert plain.plain is not None
        self._expect_zero_point(zero, plain.plain)
        moved = self.emit.plus(self.new(zero), plain.zero)
        maker = plain.maker if self.uses[x] == 1 else None
        self._set_codes(op, Codes(plain.codes, self.new(scale), moved, maker=maker))

    def _quantize(self, op: Op) -> None:
        (x, scale, zero), (result,) = op.inputs, op.outputs
        low, high = op.settings["low"], op.settings["high"]
        stored = _dtypes.int8 if low < 0 else _dtypes.uint8
        require(x.dtype is zero.dtype is _dtypes.float32 and result.dtype in (stored, x.dtype))
        require(_dtypes.lowest(stored) <= low and high <= _dtypes.highest(stored))
        self._expect_zero_point(zero, stored)
        x_new, scale, zero = map(self.new, op.inputs)
        if all(map(self.emit.is_fixed, (x_new, scale, zero))):
            codes = self.emit.plain(
                self.emit(quantize, x_new, scale, zero, low=low, high=high, dtype=stored)
            )
        else:
            shift = -_dtypes.lowest(stored)
            zero = self.emit.plus(zero, self.emit.number(shift))
            made, maker = self._unsigned(x, scale, zero, int(low + shift), int(high + shift))
            codes = Codes(made, self.emit.number(1), self.emit.number(shift), stored, maker)
        if result.dtype is stored:
            self.copies[result] = self.emit.as_stored(codes)
        else:
            self._set_codes(op, codes)

    def _unsigned(
        self, x: Value, scale: Value, zero: Value, low: int, high: int
    ) -> tuple[Value, Layer | None]:
        """`x` as uint8 codes by the cheapest means, and the layer that rounds them, if one does."""
        emit, step, origin = self.emit, number_in(scale), number_in(zero)
        bounds: dict[str, Any] = {"low": low, "high": high, "dtype": _dtypes.uint8}
        if scale.op is not None and scale.op.primitive is quantize_dynamic:
            codes, _, own_zero = scale.op.outputs
            given = scale.op.inputs[0], emit(each.cast, own_zero, dtype=zero.dtype), 0, 255
            if given == (self.new(x), zero, low, high):
                return codes, None
        if step is not None and origin is not None and 0 < step < math.inf:
            if table := self._table(x):
                entries = emit(quantize, table.entries, *map(emit.number, (step, origin)), **bounds)
                return emit.looked_up(table.source, entries), None
            if x in self.pending and self.uses[x] == 1:
                output = Output(_dtypes.uint8, low - origin, high - origin, int(origin))
                made = self.pending[x].as_codes(emit, step, output)
                if made is not None:
                    return made
            if x in self.parts and self.uses[x] == 1:
                joined = self.parts[x]
                parts = [self._unsigned(v, scale, zero, low, high)[0] for v in joined.inputs]
                return emit(movement.concat, *parts, **joined.settings), None
        return emit(quantize, self.new(x), scale, zero, **bounds), None

    # Moving codes

    def _move(self, op: Op) -> None:
        codes, others = self._codes(op.inputs[0]), map(self.new, op.inputs[1:])
        scale, zero, rank = codes.scale, codes.zero, len(codes.codes.shape)
        if op.primitive is movement.permute:
            scale, zero = (self.emit.permuted(v, rank, op.settings["axes"]) for v in (scale, zero))
        else:
            scale, zero = map(self.emit.single, (scale, zero))
        moved = self.emit(op.primitive, codes.codes, *others, **op.settings)
        self._set_codes(op, Codes(moved, scale, zero, codes.plain))

    def _pad(self, op: Op) -> None:
        self._padded(op, op.inputs[0], **op.settings)

    def _framed(self, op: Op) -> None:
        """Codes written into one repeated number: padding whose value came as a tensor."""
        (canvas, x), before = op.inputs, op.settings["starts"]
        require(canvas.op is not None and canvas.op.primitive is movement.expand)
        require(all(step == 1 for step in op.settings["steps"]))
        assert canvas.op is not None
        sizes = zip(canvas.shape, before, x.shape, strict=True)
        after = tuple(whole - start - size for whole, start, size in sizes)
        self._padded(op, x, number_in(canvas.op.inputs[0]), before=before, after=after)

    def _padded(self, op: Op, x: Value, value: float | None, **sides: Shape) -> None:
        """Precondition: a code stands for the value. Only 0 is sure to, unless the scale is 1."""
        codes = self._codes(x)
        (scale, zero), dtype = codes.numbers(), codes.codes.dtype
        require(value == 0 or (scale == 1 and value is not None and float(value).is_integer()))
        code = int(value or 0) + zero
        require(_dtypes.lowest(dtype) <= code <= _dtypes.highest(dtype))
        padded = self.emit(movement.pad, codes.codes, value=code, **sides)
        self._set_codes(op, codes._replace(codes=padded, maker=None))

    def _concat(self, op: Op) -> None:
        require(any(value in self.codes or value in self.pending for value in op.inputs))
        self.parts[op.outputs[0]] = op
        parts = list(map(self._codes, op.inputs))
        require(len({(part.numbers(), part.plain) for part in parts}) == 1)
        joined = self.emit(movement.concat, *(part.codes for part in parts), **op.settings)
        self._set_codes(op, parts[0]._replace(codes=joined, maker=None))

    def _max_pool(self, op: Op) -> None:
        x, window = op.inputs[0], op.settings
        codes = self.emit.plain(self.new(x)) if x.dtype in BYTES else self._codes(x)
        codes.numbers()
        # A window of padding alone would be minus infinity, which no code is.
        require(all(size == 1 for size in window["dilations"]))
        for pads in (window["pads_before"], window["pads_after"]):
            require(all(pad < size for pad, size in zip(pads, window["kernel"], strict=True)))
        pooled = Pool(codes.codes, False, 0, 1.0, window).finish(
            self.emit, Output(_dtypes.uint8, 0, 255)
        )
        codes = codes._replace(codes=pooled, maker=None)
        if x.dtype in BYTES:
            self.copies[op.outputs[0]] = self.emit.as_stored(codes)
        else:
            self._set_codes(op, codes)

    # Layers

    def _avg_pool(self, op: Op) -> None:
        codes = self._codes(op.inputs[0])
        scale, zero = codes.numbers()
        self._set_pending(op, Pool(codes.codes, True, zero, scale, op.settings))

    def _spatial_sum(self, op: Op) -> None:
        codes, size = self._codes(op.inputs[0]), op.inputs[0].shape[2:]
        require(size and op.settings["keepdims"] and not is_dynamic(size))
        require(op.settings["axes"] == tuple(range(2, 2 + len(size))))
        (scale, zero), ones, none = codes.numbers(), (1,) * len(size), (0,) * len(size)
        window = {"kernel": size, "strides": ones, "dilations": ones}
        window |= {"pads_before": none, "pads_after": none}
        self._set_pending(op, Pool(codes.codes, True, zero, scale * math.prod(size), window))

    def _product(self, op: Op) -> None:
        emit, is_conv = self.emit, op.primitive is conv
        x, weight = map(self._codes, op.inputs[:2])
        require(x.codes.dtype is _dtypes.uint8)
        shape = weight.codes.shape
        axis = 0 if is_conv else len(shape) - 1
        scales, zeros = (emit.along(value, shape, axis) for value in (weight.scale, weight.zero))
        operands = x.codes, weight.codes, emit.single(x.zero), zeros
        layer = Layer.of(emit, is_conv, operands, op.settings).times(emit, scales)
        layer = layer.times(emit, emit.single(x.scale))
        self._set_pending(op, layer.plus(emit, self.new(op.inputs[2])) if op.inputs[2:] else layer)

    def _integer_product(self, op: Op) -> None:
        emit = self.emit
        x, weight, x_zero, weight_zero = map(self.new, op.inputs)
        unsigned = emit.plain(x)
        require(unsigned.codes.dtype is _dtypes.uint8)
        if unsigned.codes is not x:
            x_zero = emit.plus(emit(each.cast, x_zero, dtype=_dtypes.float32), unsigned.zero)
        operands = unsigned.codes, weight, x_zero, weight_zero
        is_conv = op.primitive is integer.conv_integer
        self._set_pending(op, Layer.of(emit, is_conv, operands, op.settings))

    def _operands(self, op: Op) -> tuple[tuple[Value, Value], ...]:
        first, second = op.inputs
        return (first, second), (second, first)

    def _by_channel(self, op: Op) -> None:
        """A layer's result times, or plus, one number for each channel."""
        require(op.outputs[0].dtype is _dtypes.float32)
        for x, other in self._operands(op):
            layer = self.pending.get(x)
            if (
                isinstance(layer, Layer)
                and self.uses[x] == 1
                and same(x.shape, op.outputs[0].shape)
            ):
                values = self.emit.along(self.new(other), x.shape, layer.channel_axis(x.shape))
                change = layer.times if op.primitive is each.mul else layer.plus
                return self._set_pending(op, change(self.emit, values))
        raise Declined

    def _scaled_weight(self, op: Op) -> None:
        """As batch norm leaves one that it was folded into."""
        codes, factor = self._codes(op.inputs[0]), self.new(op.inputs[1])
        require(self.emit.is_fixed(self.new(op.outputs[0])))
        require(same(op.inputs[0].shape, op.outputs[0].shape))
        self.codes[op.outputs[0]] = Codes(
            codes.codes, self.emit(each.mul, codes.scale, factor), codes.zero
        )

    def _divided_pool(self, op: Op) -> None:
        pool, divisor = self._sole(op.inputs[0]), number_in(op.inputs[1])
        require(
            isinstance(pool, Pool) and divisor and same(op.inputs[0].shape, op.outputs[0].shape)
        )
        self._set_pending(op, pool.divided(self.emit, divisor))

    def _residual(self, op: Op) -> None:
        require(all(same(value.shape, op.outputs[0].shape) for value in op.inputs))
        for x, other in self._operands(op):
            if other in self.codes and self.uses[x] == 1:
                own, layer = self.codes.get(x), self.pending.get(x)
                if own is not None and own.maker is not None:
                    return self._set_pending(op, own.maker.joined(self.codes[other], own))
                if isinstance(layer, Layer):
                    return self._set_pending(op, layer.joined(self.codes[other], None))
        raise Declined

    def _combine(self, op: Op) -> None:
        a, b = (self._unsigned_codes(value) for value in op.inputs)
        self._set_pending(op, Combination.of(a, b, op.primitive))

    def _unsigned_codes(self, value: Value) -> Codes:
        codes = self._codes(value)
        return codes if codes.codes.dtype is _dtypes.uint8 else self.emit.shifted(codes)

    def _clamp(self, op: Op) -> None:
        require(op.outputs[0].dtype is _dtypes.float32)
        bound = 0 if op.primitive is activation.relu else number_in(op.inputs[1])
        require(bound is not None and math.isfinite(bound))
        require(same(op.inputs[0].shape, op.outputs[0].shape))
        bounds = (-math.inf, bound) if op.primitive is each.minimum else (bound, math.inf)
        self._set_pending(op, self._sole(op.inputs[0]).clamped(*bounds))

    # Weights in blocks

    def _unpacked(self, op: Op) -> None:
        weight = tuple(map(self.new, op.inputs))
        self.blocks[op.outputs[0]] = Blocks(weight, op.settings["bits"], False)

    def _turned_blocks(self, op: Op) -> None:
        require(op.inputs[0] in self.blocks)
        weight = self.blocks[op.inputs[0]]
        self.blocks[op.outputs[0]] = weight._replace(is_turned=not weight.is_turned)

    def _block_product(self, op: Op) -> None:
        require(op.inputs[1] in self.blocks and self.blocks[op.inputs[1]].is_turned)
        weight, bits, _ = self.blocks[op.inputs[1]]
        operands = self.new(op.inputs[0]), *weight
        product = self.emit.accepted(blocks.matmul_blocks, *operands, bits=bits, rounds=False)
        self.copies[op.outputs[0]] = product


# The first rule that doesn't decline is the one that applies.
_RULES: dict[Primitive, tuple[Callable[[_Rewriter, Op], None], ...]] = {
    **dict.fromkeys(_MOVES, (_Rewriter._move,)),
    **dict.fromkeys((activation.relu, each.maximum, each.minimum), (_Rewriter._clamp,)),
    **dict.fromkeys((matmul_integer, integer.conv_integer), (_Rewriter._integer_product,)),
    movement.permute: (_Rewriter._move, _Rewriter._turned_blocks),
    movement.pad: (_Rewriter._pad,),
    movement.slice_assign: (_Rewriter._framed,),
    movement.concat: (_Rewriter._concat,),
    each.cast: (_Rewriter._cast,),
    each.stop_gradient: (_Rewriter._plain_copy,),
    each.add: (_Rewriter._by_channel, _Rewriter._residual, _Rewriter._combine),
    each.sub: (_Rewriter._combine,),
    each.mul: (_Rewriter._by_channel, _Rewriter._scaled_weight, _Rewriter._combine),
    each.div: (_Rewriter._divided_pool,),
    quantize: (_Rewriter._quantize,),
    dequantize: (_Rewriter._dequantize,),
    blocks.dequantize_blocks: (_Rewriter._unpacked,),
    pooling.max_pool: (_Rewriter._max_pool,),
    pooling.avg_pool: (_Rewriter._avg_pool,),
    sum_: (_Rewriter._spatial_sum,),
    conv: (_Rewriter._product,),
    matmul: (_Rewriter._product, _Rewriter._block_product),
}
