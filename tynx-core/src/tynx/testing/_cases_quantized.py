"""The cases for the primitives of quantised and language models.

Scales are powers of two and zero points whole, so every correct backend gives the very same codes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._cases import Family
from ._data import FLOATS, INF, NAN, Case, Ints, Source, Value, case, value
from ._reference_optional import Window, uniform_window

_BYTES = ("uint8", "int8")
_ROUNDED_ACTIVATIONS = 2e-2

_OUTPUTS: tuple[dict[str, Any], ...] = (
    {"dtype": "uint8", "low": -120.0, "high": 135.0, "zero": 120},
    {"dtype": "float32", "low": -INF, "high": INF, "zero": 0},
    {"dtype": "uint8", "low": 0.0, "high": 90.0, "zero": 3},
    {"dtype": "float32", "low": 0.0, "high": 6.0, "zero": 0},
)
_JOINING = {"own_low": -50.0, "own_high": 77.0, "own_gain": 0.5, "residual_gain": 0.25}


def _window(*how: int) -> dict[str, Ints]:
    return uniform_window(*how)._asdict()


def _powers(draw: Source, shape: Ints, exponent: int, dtype: str = "float32") -> Value:
    return value(2.0 ** (exponent + draw.random.integers(-1, 2, shape)), dtype)


def _eighths(draw: Source, shape: Ints, reach: int, dtype: str = "float32") -> Value:
    return value(draw.random.integers(-8 * reach, 8 * reach, shape) / 8, dtype)


# The shape of an array, and that of its scales and zero points.
_GRANULARITIES: tuple[tuple[Ints, Ints], ...] = (
    ((), ()),
    ((0, 3), (3,)),
    ((1031,), ()),
    ((2, 5, 6, 7), (5, 1, 1)),
    ((9, 40), (40,)),
    ((4, 3, 16), (4, 3, 1)),
)


def _quantize(name: str, draw: Source) -> Iterator[Case]:
    ranges = (("uint8", 0, 255), ("int8", -128, 127), ("int8", -8, 7), ("int16", -300, 300))
    for (shape, each), (dtype, low, high) in zip(_GRANULARITIES * 2, ranges * 3, strict=True):
        zero = value(draw.random.integers(low, high, each) // 2, dtype)
        zero = value(zero.array, "float32") if dtype == "int8" else zero
        operands = _eighths(draw, shape, 80), _powers(draw, each, -1), zero
        yield case(name, *operands, low=low, high=high, dtype=dtype)
    for floats, dtype in (*((x, "uint8") for x in FLOATS), ("float32", "float32")):
        x = value([NAN, INF, -INF, 1e4, -1e4, 0.25, 0.75, -0.25, -0.75, 1.25, 0], floats)
        yield case(name, x, value(0.5, floats), value(7, "uint8"), low=0, high=255, dtype=dtype)


def _dequantize(name: str, draw: Source) -> Iterator[Case]:
    for (shape, each), dtype in itertools.product(_GRANULARITIES, _BYTES):
        yield case(name, draw(shape, dtype), draw.between(0.01, 1, each), draw(each, dtype))
    yield case(name, draw((9, 40), "uint8"), _powers(draw, (40,), -3), _eighths(draw, (40,), 99))
    for floats in FLOATS[1:]:
        yield case(name, draw((3, 5), "int8"), _powers(draw, (5,), -3, floats), draw((), "int8"))
    yield case(
        name, value([-(2**20), 5, 2**23], "int32"), value(0.25, "float32"), value(0, "int32")
    )


def _quantize_dynamic(name: str, draw: Source) -> Iterator[Case]:
    spans: tuple[tuple[int, int, Ints], ...] = (
        (-64, 191, (3, 7)),
        (-255, 0, (5,)),
        (0, 255, (37, 130)),
    )
    for low, high, shape in spans:
        # Far from halves, since the scale may be off in its last digit.
        steps = draw.random.integers(low + 1, high, shape) + draw.random.uniform(-0.4, 0.4, shape)
        steps.flat[1] = low or high
        steps.flat[-1] = high or low
        yield case(name, value(steps / 4, "float32"))
    for x in (np.zeros((2, 3)), np.zeros((0, 3)), 2.0):
        yield case(name, value(x, "float32"))


def _lookup(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((2, 3, 5), (), (1031,), (0, 2))
    for codes, (dtype, shape) in itertools.product(
        _BYTES, zip(("uint8", "int8", "float32", "uint8"), shapes, strict=True)
    ):
        yield case(name, draw(shape, codes), draw((256,), dtype))
    yield case(name, draw((3, 70), "uint8"), draw((256,), "uint8"))


def _layer(name: str, draw: Source, position: int, sums: Case, shape: Ints, axis: int) -> Case:
    """The integer product `sums`, whose result has `shape`, with one of the ways to finish it."""
    channels = (shape[axis],)
    operands = [*sums.operands, _powers(draw, channels, -11), _eighths(draw, channels, 20)]
    settings = {**sums.settings, **_OUTPUTS[position % 4]}
    if position % 3 == 1:
        operands.append(draw(shape, "uint8"))
        settings |= {**_JOINING, "rounds": position % 2 == 0, "residual_zero": 100}
    return Case(name, tuple(operands), settings)


# The input's shape, the weight's shape, the groups and the window.
_CONVOLUTIONS: tuple[tuple[Ints, Ints, int, dict[str, Ints]], ...] = (
    ((2, 3, 7, 8), (4, 3, 3, 2), 1, Window((2, 1), (1, 0), (2, 1), (1, 2))._asdict()),
    ((1, 32, 9, 10), (48, 32, 3, 3), 1, _window(2, 1, 1)),
    ((2, 4, 11), (6, 2, 3), 2, _window(1, 2, 1, 2)),
    ((0, 2, 4, 4), (3, 2, 3, 3), 1, _window(2)),
    ((2, 24, 6, 7), (70, 24, 1, 1), 1, _window(2)),
    ((1, 3, 20, 20), (16, 3, 7, 7), 1, _window(2, 2, 3)),
    ((2, 35, 9, 9), (35, 1, 3, 3), 35, _window(2, 1, 1)),
    ((1, 16, 9, 8), (16, 1, 3, 3), 16, _window(2, 2, 1)),
    ((1, 2, 4, 5, 4), (3, 2, 2, 3, 2), 1, _window(3, 1, 1)),
)


def _weight_zero(draw: Source, position: int, channels: int, dtype: str) -> Value:
    return (value(0, dtype), draw((), dtype), draw((channels,), dtype))[position // 2 % 3]


def _conv(name: str, draw: Source) -> Iterator[Case]:
    for position, (shape, filters, groups, window) in enumerate(_CONVOLUTIONS * 2):
        left, right = _BYTES[position % 5 == 4], _BYTES[position % 4 != 3]
        zeros = draw((), left), _weight_zero(draw, position, filters[0], right)
        sums = case(name, draw(shape, left), draw(filters, right), *zeros, **window, groups=groups)
        result = (shape[0], filters[0], *Window(**window).output(shape[2:], filters[2:]))
        yield sums if name == "conv_integer" else _layer(name, draw, position, sums, result, 1)
    if name == "conv_integer":
        # Neighbouring products whose sum overflows 16 bits, and a total beyond float32's digits.
        x, weight = (
            value(np.full((1, 1027, 1), 255), "uint8"),
            value(np.full((2, 1027, 1), 127), "int8"),
        )
        yield case(name, x, weight, value(0, "uint8"), value(0, "int8"), **_window(1), groups=1)


def _matmul(name: str, draw: Source) -> Iterator[Case]:
    sizes: tuple[tuple[Ints, int], ...] = (
        ((2, 3, 5), 4),
        ((19, 70), 37),
        ((1, 64), 130),
        ((0, 4), 3),
        ((33, 128), 64),
    )
    for position, (shape, columns) in enumerate(sizes * 3):
        left, right = _BYTES[position % 7 == 4], _BYTES[position % 4 != 3]
        zeros = draw((), left), _weight_zero(draw, position, columns, right)
        sums = case(name, draw(shape, left), draw((shape[-1], columns), right), *zeros)
        yield _layer(name, draw, position, sums, (*shape[:-1], columns), -1)


def _pool(name: str, draw: Source) -> Iterator[Case]:
    pools: tuple[tuple[Ints, Ints, dict[str, Ints]], ...] = (
        ((2, 19, 9, 10), (3, 3), _window(2, 2, 1)),
        ((1, 70, 7, 7), (7, 7), _window(2)),
        ((2, 3, 9), (2,), _window(1, 2, 1)),
        ((0, 2, 4, 4), (2, 2), _window(2, 2)),
        ((1, 4, 6, 6), (2, 2), _window(2, 1, 0, 2)),
    )
    for position, ((shape, kernel, window), mean) in enumerate(
        itertools.product(pools, (False, True))
    ):
        how = {"mean": mean, "x_zero": 110, "gain": 2.0 if mean else 0.5, **_OUTPUTS[position % 3]}
        yield case(name, draw(shape, "uint8"), kernel=kernel, **window, **how)


def _combine(name: str, draw: Source) -> Iterator[Case]:
    pairs: tuple[tuple[Ints, Ints], ...] = (
        ((2, 19, 5, 5),) * 2,
        ((2, 8, 3, 3), (2, 8, 1, 1)),
        ((), (7,)),
        ((0, 3), (3,)),
        ((1031,),) * 2,
    )
    for position, (shapes, multiplies) in enumerate(itertools.product(pairs, (False, True))):
        how = {
            "a_zero": 90,
            "a_gain": 0.5,
            "b_zero": 131,
            "b_gain": 2.0 ** (-5 if multiplies else -2),
        }
        a, b = (draw(shape, "uint8") for shape in shapes)
        yield case(name, a, b, multiplies=multiplies, **how, **_OUTPUTS[position % 3])


def _blocks(name: str, draw: Source) -> Iterator[Case]:
    # The leading axes, the weight's rows and depth, the block, the bits, and what else it has.
    plans: list[tuple[Ints, int, int, int, int, str]] = [
        ((2, 3), 5, 32, 16, 4, ""),
        ((), 37, 96, 32, 4, ""),
        ((1, 1), 70, 576, 32, 4, "uint8"),
        ((3,), 19, 100, 32, 4, "float32"),
        ((2, 20), 33, 256, 128, 4, ""),
        ((35,), 18, 70, 32, 4, "uint8"),
        ((1,), 21, 128, 64, 4, "levels"),
        ((17,), 6, 64, 64, 4, "levels"),
        ((2,), 35, 96, 32, 8, ""),
        ((18,), 9, 40, 16, 8, "uint8"),
        ((1,), 10, 64, 32, 2, ""),
        ((12,), 7, 23, 12, 2, "uint8"),
        ((2,), 3, 11, 6, 4, ""),
        ((0,), 4, 32, 32, 4, ""),
    ]
    for plan, dtype in (*((plans[0], d) for d in FLOATS[1:]), *((p, "float32") for p in plans)):
        lead, rows, depth, block, bits, extra = plan
        blocks = (rows, -(-depth // block))
        weight = [draw((*blocks, block * bits // 8), "uint8"), draw(blocks, dtype, 0.1)]
        if extra == "levels":
            weight.append(draw((1 << bits,), dtype))
        elif extra:
            weight.append(value(draw.random.uniform(0, 1 << bits, blocks), extra))
        if name != "matmul_blocks":
            gradient = [] if name == "dequantize_blocks" else [draw((*lead, rows), dtype)]
            yield case(name, *gradient, *weight, bits=bits, depth=depth)
            continue
        x = draw((*lead, depth), dtype)
        yield case(name, x, *weight, bits=bits, rounds=False)
        if block >= 32:
            rounding = case(name, x, *weight, bits=bits, rounds=True)
            yield dataclasses.replace(rounding, slack=_ROUNDED_ACTIVATIONS)


def _rms_norm(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((5,), (0, 4), (3, 2), (2, 35, 96), (3, 2051))
    # The squares of these overflow float16.
    for x in (*(draw((2, 3, 10), dtype, 300) for dtype in FLOATS), *map(draw, shapes)):
        gradient = (draw(x.array.shape, x.dtype),) if name.endswith("backward") else ()
        yield case(name, *gradient, x, draw(x.array.shape[-1:], x.dtype), eps=1e-3)


def _rotary(name: str, draw: Source) -> Iterator[Case]:
    plans: list[tuple[Ints, int, int, str]] = [((2, 3, 4, 8), 2, 4, dtype) for dtype in FLOATS]
    plans += [((2, 2, 3, 11), 1, 3, "float32"), ((1, 9, 5, 64), 1, 32, "float32")]
    plans += [((1, 2, 0, 4), 1, 2, "float32")]
    for (shape, batch, pairs, dtype), interleaved in itertools.product(plans, (False, True)):
        angles = draw((batch, shape[2], pairs)).array * 3
        turns = value(np.cos(angles), dtype), value(np.sin(angles), dtype)
        yield case(name, draw(shape, dtype), *turns, interleaved=interleaved)


def _causal_attention(name: str, draw: Source) -> Iterator[Case]:
    def build(sizes: Ints, starts: list[int], window: int = 0, dtype: str = "float32") -> Case:
        (h, g, m, n, d, e), b = sizes, len(starts)
        shapes = [(b, h, m, d), (b, g, n, d), (b, g, n, e)]
        if name.endswith("backward"):
            shapes.insert(0, (b, h, m, e))
        operands = (draw(shape, dtype) for shape in shapes)
        return case(name, *operands, value(starts, "int64"), scale=d**-0.5, window=window)

    for dtype in FLOATS:
        yield build((4, 2, 3, 5, 4, 6), [2, 0], 0, dtype)
    yield build((2, 1, 3, 4, 4, 4), [])
    yield build((9, 3, 1, 300, 64, 64), [299])
    yield build((2, 1, 1, 300, 16, 16), [280, 7], 20)
    yield build((2, 2, 80, 80, 16, 16), [0])
    yield build((4, 1, 70, 133, 32, 32), [63, 11], 37)
    yield build((1, 1, 12, 9, 7, 3), [-4, 5, 2**40, -(2**40)], 3)


QUANTIZED: dict[str, Family] = {
    "quantize": _quantize,
    "dequantize": _dequantize,
    "quantize_dynamic": _quantize_dynamic,
    "lookup": _lookup,
    **dict.fromkeys(("conv_integer", "conv_quantized"), _conv),
    "matmul_quantized": _matmul,
    "pool_quantized": _pool,
    "combine_quantized": _combine,
    **dict.fromkeys(("dequantize_blocks", "matmul_blocks", "matmul_blocks_input_grad"), _blocks),
    **dict.fromkeys(("rms_norm", "rms_norm_backward"), _rms_norm),
    "rotary": _rotary,
    **dict.fromkeys(("causal_attention", "causal_attention_backward"), _causal_attention),
}
