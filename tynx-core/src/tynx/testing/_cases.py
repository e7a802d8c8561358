"""The cases for the required primitives: every dtype on one shape, and every shape on a few."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ._data import (
    ALL,
    FLOATS,
    INF,
    INTS,
    NAN,
    NUMBERS,
    SIGNED,
    Case,
    Ints,
    Source,
    Value,
    case,
    extremes,
    failing,
    value,
)

Family: TypeAlias = Callable[[str, Source], Iterator[Case]]

_DEEP = (2, 1, 2, 1, 1, 3, 1, 2, 1)
_DEEPEST = (2, *[1] * 29, 3, 2)
_SHAPES: tuple[Ints, ...] = ((), (0,), (3, 0, 2), (2, 3, 4), (1031,), _DEEP, _DEEPEST)
_BROADCASTS: tuple[tuple[Ints, Ints], ...] = (
    ((), ()),
    ((), (5,)),
    ((3, 4), ()),
    ((2, 1, 4), (3, 1)),
    ((0, 3), (1, 3)),
    ((1,), (2, 0)),
    ((67, 36), (36,)),
    (_DEEP, (2, 1, 2, 1, 2)),
)
_BITS = (*INTS, "bool")
_UNARY = {
    **dict.fromkeys(("neg", "abs"), NUMBERS),
    **dict.fromkeys(("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf"), FLOATS),
    **dict.fromkeys(("floor", "round"), FLOATS),
    "bitwise_not": _BITS,
}
_BINARY = {
    **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum", "div", "rem"), NUMBERS),
    **dict.fromkeys(("pow", "atan2"), FLOATS),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _BITS),
    **dict.fromkeys(("shift_left", "shift_right"), INTS),
    **dict.fromkeys(("eq", "lt", "le"), ALL),
}


def _joined(*values: Value) -> Value:
    return Value(np.concatenate([part.array for part in values]), values[0].dtype)


def _full(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        for item in extremes(dtype).array[-3:].tolist():
            yield case(name, shape=(2, 3), value=item, dtype=dtype)
    for dtype in FLOATS:
        yield case(name, shape=(3,), value=-7, dtype=dtype)
    for shape in _SHAPES:
        yield case(name, shape=shape, value=0.1, dtype="float32")


def _arange(name: str, draw: Source) -> Iterator[Case]:
    for size in (0, 1, 7, 70_001):
        yield case(name, size=size)


def _cast(name: str, draw: Source) -> Iterator[Case]:
    for source in ALL:
        for target in ALL:
            if source in FLOATS and target in INTS:
                limits = np.iinfo(target)
                reach = min(limits.max * 0.9, 6e4 if source == "float16" else INF)
                sign = -1 if target in SIGNED else 0
                x = _joined(*(draw.between(sign * r, r, (12,), source) for r in (3, reach)))
            else:
                x = _joined(extremes(source), draw((16,), source, 100))
            yield case(name, x, dtype=target)
    for shape in _SHAPES:
        yield case(name, draw(shape, scale=50), dtype="int64")


def _unary(name: str, draw: Source) -> Iterator[Case]:
    dtypes = _UNARY[name]
    for dtype in dtypes:
        tiny = 1e-2 if dtype == "float16" else 1e-5
        scales = (draw((24,), dtype, scale) for scale in (tiny, 0.3, 3))
        yield case(name, _joined(extremes(dtype), *scales))
    for shape in _SHAPES:
        yield case(name, draw(shape, dtypes[0]))
    if name in ("sin", "cos", "floor", "round", "log", "sqrt"):
        yield case(name, draw((64,), scale=3000))


def _defined(name: str, a: Value, b: Value) -> tuple[Value, Value]:
    """Replace the integer divisors that would raise."""
    if name not in ("div", "rem") or a.dtype in FLOATS:
        return a, b
    bad = b.array == 0
    if name == "div" and a.dtype in SIGNED:
        x, y = np.broadcast_arrays(a.array, b.array)
        bad = (y == 0) | (x == np.iinfo(a.dtype).min) & (y == -1)
    return a, Value(np.where(bad, b.array.dtype.type(3), b.array), b.dtype)


def _binary(name: str, draw: Source) -> Iterator[Case]:
    dtypes = _BINARY[name]
    for dtype in dtypes:
        a = b = _joined(extremes(dtype), draw((6,), dtype))
        if name.startswith("shift"):
            bits = np.iinfo(dtype).bits
            b = _joined(b, value([bits // 2, bits // 2 + 1, bits - 1, bits, bits + 1], dtype))
        yield case(name, *_defined(name, Value(a.array[:, None], dtype), b))
    for left, right in _BROADCASTS:
        a, b = draw(left, dtypes[0]), draw(right, dtypes[0])
        yield case(name, a, draw.indices(right, 64) if name.startswith("shift") else b)
    if name in ("div", "rem"):
        for dtype in INTS:
            yield failing(ZeroDivisionError, name, draw((3,), dtype), value([1, 0, 2], dtype))
    if name == "div":
        for dtype in SIGNED:
            least = value([1, np.iinfo(dtype).min], dtype)
            yield failing(OverflowError, name, least, value(-1, dtype))


def _where(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        a = extremes(dtype)
        yield case(name, draw((4, a.array.size), "bool"), a, draw((4, 1), dtype))
    for left, right in _BROADCASTS:
        yield case(name, draw(left, "bool"), draw(right), draw(left))
        yield case(name, draw(right, "bool"), draw(()), draw(left))


def _reshape(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        yield case(name, draw((2, 3, 4), dtype), shape=(4, 6))
    pairs: tuple[tuple[Ints, Ints], ...] = (((), (1, 1)), ((1,), ()), ((0, 3), (3, 2, 0)))
    for source, target in (*pairs, ((24,), _DEEP), (_DEEPEST, (3, 4)), ((6, 4), (2, 3, 2, 2))):
        yield case(name, draw(source), shape=target)


def _permute(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        yield case(name, draw((2, 3, 5), dtype), axes=(2, 0, 1))
    for shape in (*_SHAPES, (70, 45)):
        yield case(name, draw(shape), axes=tuple(reversed(range(len(shape)))))


def _expand(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        yield case(name, draw((3, 1), dtype), shape=(2, 3, 5))
    for left, right in _BROADCASTS:
        yield case(name, draw(left), shape=np.broadcast_shapes(left, right))


def _flip(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        yield case(name, draw((2, 3, 5), dtype), axes=(0, 2))
    for shape in _SHAPES:
        yield case(name, draw(shape), axes=tuple(range(len(shape))))


def _slice(name: str, draw: Source) -> Iterator[Case]:
    def sliced(shape: Ints, starts: Ints, sizes: Ints, steps: Ints, dtype: str = "float32") -> Case:
        if name == "slice":
            return case(name, draw(shape, dtype), starts=starts, sizes=sizes, steps=steps)
        return case(name, draw(shape, dtype), draw(sizes, dtype), starts=starts, steps=steps)

    for dtype in ALL:
        yield sliced((4, 9), (1, 2), (2, 3), (1, 3), dtype)
    for shape in _SHAPES:
        yield sliced(shape, (0,) * len(shape), shape, (1,) * len(shape))
    yield sliced((4, 5), (1, 5), (2, 0), (1, 1))
    yield sliced((4, 5), (3, 4), (1, 1), (7, 9))
    yield sliced((6, 40), (2, 0), (3, 40), (1, 1))
    yield sliced((3, 6, 16), (0, 1, 3), (3, 2, 8), (1, 4, 1))


def _concat(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        yield case(name, *(draw((2, size, 3), dtype) for size in (1, 0, 4)), axis=1)
    yield case(name, draw((3,)), axis=0)
    yield case(name, draw((0, 2)), draw((0, 5)), axis=1)
    yield case(name, draw((4, 8)), draw((4, 12)), axis=1)
    yield case(name, *(draw((1, 3)) for _ in range(40)), axis=0)
    yield case(name, draw(_DEEP), draw(_DEEP), axis=4)


def _reduce(name: str, draw: Source) -> Iterator[Case]:
    def operand(shape: Ints, dtype: str = "float32") -> Value:
        near_one = name == "prod" and dtype in FLOATS
        return draw.between(0.9, 1.1, shape, dtype) if near_one else draw(shape, dtype)

    for dtype in NUMBERS:
        yield case(name, operand((3, 7, 5), dtype), axes=(1,), keepdims=False)
    for dtype in FLOATS:
        x = draw.spiked((12, 5), dtype, NAN, INF, -INF)
        yield case(name, x, axes=(1,), keepdims=True)
    shapes: list[tuple[Ints, Ints]] = [
        ((1,), (0,)),
        ((2, 3, 4), (0, 1, 2)),
        ((2, 3, 4), (0, 2)),
        ((0, 3), (1,)),
        ((3, 700), (1,)),
        ((700, 12), (0,)),
        (_DEEP, (0, 1, 5)),
        (_DEEPEST, (30,)),
    ]
    if name in ("sum", "prod"):
        shapes += [((3, 0), (1,)), ((0,), (0,))]
    for position, (shape, axes) in enumerate(shapes):
        yield case(name, operand(shape), axes=axes, keepdims=position % 2 == 1)
    for dtype in ("int64",) if name == "prod" else ("float32", "int64"):
        yield case(
            name, draw((3001 if name == "prod" else 20_011,), dtype), axes=(0,), keepdims=False
        )
    if name == "sum":
        for dtype in ("float16", "bfloat16"):
            yield case(name, value(np.ones(4096), dtype), axes=(0,), keepdims=False)


def _along_axis(name: str, draw: Source) -> Iterator[Case]:
    """argmax, argmin, cumsum and argsort."""
    for extra in ({"descending": False}, {"descending": True}) if name == "argsort" else ({},):
        for dtype in NUMBERS:
            rows = (draw.ties((1, 9), dtype), draw((2, 9), dtype))
            yield case(name, _joined(*rows), axis=1, **extra)
        for dtype in FLOATS:
            yield case(name, draw.spiked((9, 8), dtype, NAN, INF, NAN, -INF), axis=1, **extra)
        yield case(name, value([[0.0, -0.0, 0.0], [-INF] * 3], "float32"), axis=1, **extra)
        shapes: list[tuple[Ints, int]] = [((1,), 0), ((0, 3), 1), ((5, 3, 4), 0), (_DEEP, 5)]
        if name in ("cumsum", "argsort"):
            shapes.append(((3, 0), 1))
        for shape, axis in (*shapes, ((2, 3001), 1)):
            yield case(name, draw.ties(shape), axis=axis, **extra)
    if name == "cumsum":
        yield case(name, value(np.ones(4096), "float16"), axis=0)


def _indexed(name: str, draw: Source) -> Iterator[Case]:
    """gather and scatter."""

    def build(shape: Ints, axis: int, count: int, dtype: str, reduce: str) -> Case:
        picked = (*shape[:axis], count, *shape[axis + 1 :])
        x, indices = draw(shape, dtype), draw.indices(picked, shape[axis])
        if name == "gather":
            return case(name, x, indices, axis=axis)
        return case(name, x, indices, draw(picked, dtype), axis=axis, reduce=reduce)

    for reduce in ("set", "add", "mul", "max", "min") if name == "scatter" else ("set",):
        for dtype in ALL if reduce == "set" else NUMBERS:
            yield build((2, 4, 3), 1, 7, dtype, reduce)
        for shape, axis, count in (((5,), 0, 0), ((0, 3), 1, 2), ((0,), 0, 0), (_DEEP, 5, 2)):
            yield build(shape, axis, count, "float32", reduce)
        if name == "scatter":
            x, updates = draw.spiked((20,), "float32", NAN), draw.spiked((30,), "float32", NAN, INF)
            yield case(name, x, draw.indices((30,), 20), updates, axis=0, reduce=reduce)
    for reduce in ("set", "add"):
        yield build((900,), 0, 3000, "float32", reduce)
    for size, index in ((4, 4), (4, -1), (4, 2**32), (4, -(2**63)), (0, 0)):
        x, indices = draw((size,)), value([0, index], "int64")
        if name == "gather":
            yield failing(IndexError, name, x, indices, axis=0)
        else:
            yield failing(IndexError, name, x, indices, draw((2,)), axis=0, reduce="add")


def _matmul(name: str, draw: Source) -> Iterator[Case]:
    for dtype in NUMBERS:
        yield case(name, draw((2, 3, 5), dtype), draw((5, 4), dtype))
    pairs: tuple[tuple[Ints, Ints], ...] = (
        ((1, 1), (1, 1)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
        ((0, 2, 3), (1, 3, 4)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 4), (2, 4, 5)),
        ((1, 300), (300, 70)),
        ((70, 300), (300, 1)),
        ((67, 131), (131, 73)),
        ((3, 40, 32), (3, 32, 48)),
        ((132, 64), (64, 136)),
        ((8, 2100), (2100, 12)),
    )
    for left, right in pairs:
        yield case(name, draw(left), draw(right))
    yield case(name, draw.spiked((20, 3), "float32", NAN, INF), draw((3, 5)))
    yield case(name, value(np.ones((1, 4096)), "float16"), value(np.ones((4096, 2)), "float16"))


REQUIRED: dict[str, Family] = {
    "full": _full,
    "arange": _arange,
    "cast": _cast,
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    "where": _where,
    "reshape": _reshape,
    "permute": _permute,
    "expand": _expand,
    "flip": _flip,
    **dict.fromkeys(("slice", "slice_assign"), _slice),
    "concat": _concat,
    **dict.fromkeys(("sum", "prod", "max", "min"), _reduce),
    **dict.fromkeys(("argmax", "argmin", "cumsum", "argsort"), _along_axis),
    **dict.fromkeys(("gather", "scatter"), _indexed),
    "matmul": _matmul,
}
