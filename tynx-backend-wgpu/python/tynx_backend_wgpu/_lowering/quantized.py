"""Products of integer codes, and with weights that are packed in blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

from .. import _values as values
from .._kernels import blocks
from .._kernels.reduce import reduce
from .._planner import Planner
from .._values import Load, Shape, Term, Value
from . import windows
from .arrays import concat, look_up
from .layers import matmul

_FEW_ROWS = 8
_PANEL_ELEMENTS = 1 << 25


def _extra(planner: Planner, more: tuple[Value, ...], scales: Value, bits: int) -> Value:
    """The levels, or each block's zero point, as floats."""
    dtype = planner.widen(scales).dtype
    if not more:
        return values.constant(1 << bits - 1, dtype, scales.shape)
    return planner.cast(planner.plain(more[0]), dtype)


def _panels(
    planner: Planner, codes: Value, scales: Value, *more: Value, bits: int, depth: int, half: bool
) -> Iterator[tuple[int, Value]]:
    """The weight in floats, some of its rows at a time, each panel with its first row."""
    (rows, count, size), per_byte = codes.shape, 8 // bits
    codes, extra = planner.plain(codes), _extra(planner, more, scales, bits)
    room = min(_PANEL_ELEMENTS, planner.adapter.max_buffer_bytes // 8)
    height = max(room // (count * size * per_byte) // 128 * 128, 4)
    for first in range(0, rows, height):
        shape = (min(height, rows - first), count, size, per_byte)

        def spread(x: Value, first: int = first, shape: Shape = shape) -> Value:
            part = values.narrow(x, 0, first, shape[0])
            return values.expand(values.reshape(part, (*part.shape, 1, 1)[:4]), shape)

        place = values.expand(values.counting((per_byte,)), shape)
        code = f"({{0}} >> ({{1}} * {bits}u)) & {(1 << bits) - 1}u"
        steps: Value = Term(shape, "uint32", code, [spread(codes), place])
        if len(extra.shape) == 1:
            levels = planner.plain(extra)
            steps = look_up(planner, levels, steps, 0, shape)
        else:
            steps = planner.apply("sub", planner.cast(steps, extra.dtype), spread(extra))
        weight = planner.apply("mul", steps, spread(planner.widen(planner.plain(scales))))
        panel = planner.target(weight, range(4), half)
        planner.store((panel, weight), name="unpack")
        planner.steps[-1].transient = True
        flat = values.reshape(panel, (shape[0], math.prod(shape[1:])))
        yield first, values.narrow(flat, 1, 0, depth)


def _rows(planner: Planner, x: Value) -> Value:
    return planner.reshape(planner.widen(x), (math.prod(x.shape[:-1]), x.shape[-1]))


def _rounds_weights(planner: Planner, rows: Value) -> bool:
    return planner.multiplies_in_half(rows) and rows.shape[0] >= 4


def _matmul_blocks(
    planner: Planner, x: Value, codes: Value, scales: Value, *more: Value, bits: int, rounds: bool
) -> Value:
    shape, depth, rows = (*x.shape[:-1], codes.shape[0]), x.shape[-1], _rows(planner, x)
    if depth == 0:
        return values.constant(0, x.dtype, shape)
    if rows.shape[0] <= _FEW_ROWS and rows.dtype == "float32" and blocks.reads_words(codes):
        unused = math.prod(codes.shape[1:]) * 8 // bits - depth
        padded = values.pad(planner.plain(rows), (0, 0), (0, unused), 0)
        wide, extra = planner.widen(planner.plain(scales)), _extra(planner, more, scales, bits)
        y: Value = blocks.few_rows(planner, padded, cast(Load, codes), wide, extra, bits)
    else:
        half = _rounds_weights(planner, rows)
        panels = _panels(planner, codes, scales, *more, bits=bits, depth=depth, half=half)
        parts = [matmul(planner, rows, values.permute(panel, (1, 0))) for _, panel in panels]
        y = concat(planner, *parts, axis=1)
    return planner.cast(planner.reshape(y, shape), x.dtype)


def _matmul_blocks_input_grad(
    planner: Planner, g: Value, *weight: Value, bits: int, depth: int
) -> Value:
    shape = (*g.shape[:-1], depth)
    if g.shape[-1] == 0:
        return values.constant(0, g.dtype, shape)
    rows = planner.plain(_rows(planner, g))
    panels = _panels(planner, *weight, bits=bits, depth=depth, half=_rounds_weights(planner, rows))
    parts = (matmul(planner, values.narrow(rows, 1, at, x.shape[0]), x) for at, x in panels)
    total = functools.reduce(lambda a, b: planner.apply("add", a, b), parts)
    return planner.cast(planner.reshape(total, shape), g.dtype)


def _signed(planner: Planner, codes: Value) -> Value:
    """8-bit codes as int32 from -128 to 127. Moving a zero point alike changes no difference."""
    return planner.term("i32({0}) - 128" if codes.dtype == "uint8" else "{0}", "int32", codes)


def _in_fours(planner: Planner, codes: Value) -> tuple[Value, Value]:
    """Each four signed bytes along the last axis as one word, and that axis's sums."""
    *outer, depth = codes.shape
    if depth % 4:
        after, middle = [*[0] * len(outer), -depth % 4], 128 * (codes.dtype == "uint8")
        codes = values.pad(planner.plain(codes), [0] * len(after), after, middle)
    split = planner.reshape(codes, (*outer, codes.shape[-1] // 4, 4))
    lanes = [values.narrow(split, len(outer) + 1, lane, 1) for lane in range(4)]
    code = " | ".join(f"(({{{lane}}} & 255) << {8 * lane}u)" for lane in range(4))
    word = planner.term(code, "int32", *(_signed(planner, lane) for lane in lanes))
    words = planner.row_major(values.reshape(word, split.shape[:-1]))
    own = planner.term("dot4I8Packed(bitcast<u32>({0}), 0x01010101u)", "int32", words)
    return words, reduce(planner, "add", own, [len(outer)])


def _matmul_integer(planner: Planner, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """Σ (a - x)(b - y) is Σ a b - y Σ a - x (Σ b - k y), and a GPU sums a b in fours."""
    depth, apply = a.shape[-1], planner.apply
    turn = [*range(len(b.shape) - 2), len(b.shape) - 1, len(b.shape) - 2]
    if depth == 0:
        return matmul(planner, planner.cast(a, "int32"), planner.cast(b, "int32"))
    (left, left_sums), (right, right_sums) = (
        _in_fours(planner, x) for x in (a, values.permute(b, turn))
    )
    products = matmul(planner, left, values.permute(right, turn), bytewise=True)
    x, y = _signed(planner, a_zero), _signed(planner, b_zero)
    left_sums = planner.reshape(left_sums, (*left_sums.shape, 1))
    right_sums = planner.reshape(right_sums, (*b.shape[:-2], 1, b.shape[-1]))
    centred = apply("sub", right_sums, apply("mul", y, values.constant(depth, "int32")))
    return apply(
        "sub", apply("sub", products, apply("mul", left_sums, y)), apply("mul", centred, x)
    )


def _conv_integer(
    planner: Planner, x: Value, weight: Value, x_zero: Value, weight_zero: Value, **how: Any
) -> Value:
    weight_zero = planner.reshape(weight_zero, (*weight_zero.shape, *[1] * (len(x.shape) - 1)))
    x, weight = (
        planner.apply("sub", planner.cast(codes, "int32"), planner.cast(zero, "int32"))
        for codes, zero in ((x, x_zero), (weight, weight_zero))
    )
    return windows.conv(planner, x, weight, **how)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "matmul_blocks": _matmul_blocks,
    "matmul_blocks_input_grad": _matmul_blocks_input_grad,
    "matmul_integer": _matmul_integer,
    "conv_integer": _conv_integer,
}
