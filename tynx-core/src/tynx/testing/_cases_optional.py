"""The cases for the optional primitives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._cases import Family
from ._cases_quantized import QUANTIZED
from ._cases_sequential import GATES, SEQUENTIAL
from ._data import ALL, FLOATS, INF, NAN, NUMBERS, Case, Ints, Source, case, failing, value
from ._reference_optional import Window, uniform_window


def _activation(name: str, draw: Source) -> Iterator[Case]:
    spikes = (
        NAN,
        0.0,
        30,
        -30,
        200,
        -200,
        *(() if "gelu" in name or "swish" in name else (INF, -INF)),
    )
    variants = ({"approximate": "none"}, {"approximate": "tanh"}) if "gelu" in name else ({},)
    for settings in variants:
        shapes: tuple[Ints, ...] = ((), (0, 2), (2, 3, 4), (1031,))
        # The cube of 200 overflows float16.
        operands = [draw.spiked((80,), d, *spikes[: 4 if d == "float16" else None]) for d in FLOATS]
        for x in (*operands, *(draw(shape, scale=2) for shape in shapes)):
            gradient = (draw(x.array.shape, x.dtype),) if name.endswith("backward") else ()
            yield case(name, *gradient, x, **settings)


def _softmax(name: str, draw: Source) -> Iterator[Case]:
    shapes: list[tuple[Ints, int, str]] = [((3, 10), 1, dtype) for dtype in FLOATS]
    others: tuple[Ints, ...] = ((1,), (0, 4), (2, 5, 3), (7, 128), (2, 5003))
    shapes += [(shape, min(len(shape) - 1, 1), "float32") for shape in others]
    for shape, axis, dtype in shapes:
        x = draw(shape, dtype, 2)
        if name == "softmax_backward":
            yield case(name, x, draw.between(0, 2 / shape[axis], shape, dtype), axis=axis)
        else:
            yield case(name, x, axis=axis)
    if name != "softmax_backward":
        rows = [[1000, 1001, 999], [-1000, -1001, -INF], [-INF] * 3, [1, NAN, 2], [1, INF, 2]]
        yield case(name, value(rows, "float32"), axis=1)


def _layer_norm(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((5,), (0, 4), (3, 1), (2, 35, 96), (3, 2051))
    operands = [*(draw((2, 3, 10), dtype) for dtype in FLOATS), *map(draw, shapes)]
    # A variance taken as the mean square minus the squared mean loses its digits here.
    operands.append(value(draw((3, 64)).array + 30, "float32"))
    for x in operands:
        weight, bias = (draw(x.array.shape[-1:], x.dtype) for _ in range(2))
        if name == "layer_norm":
            yield case(name, x, weight, bias, eps=1e-3)
        else:
            yield case(name, draw(x.array.shape, x.dtype), x, weight, eps=1e-3)


def _batch_norm(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((4, 3), (0, 3, 2), (2, 8, 5), (1, 2, 3, 2, 3))
    for x in (*(draw((2, 3, 4, 5), dtype) for dtype in FLOATS), *map(draw, shapes)):
        channels = x.array.shape[1:2]
        mean, weight, bias = (draw(channels, x.dtype) for _ in range(3))
        yield case(name, x, mean, draw.between(0.1, 2, channels, x.dtype), weight, bias, eps=1e-2)


def _channel_products(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((300, 19), (0, 3, 2), (2, 8, 37), (1, 2, 3, 2, 3))
    for a in (*(draw((2, 3, 4, 5), dtype) for dtype in FLOATS), *map(draw, shapes)):
        shape = a.array.shape
        yield case(name, a, *(draw(each, a.dtype) for each in (shape, shape[1:2], shape[1:2])))


def _attention(name: str, draw: Source) -> Iterator[Case]:
    def build(sizes: Ints, mask: Any = None, dtype: str = "float32") -> Case:
        b, h, m, n, d, e = sizes
        shapes = [(b, h, m, d), (b, h, n, d), (b, h, n, e)]
        if name == "attention_backward":
            shapes.insert(0, (b, h, m, e))
        masks = () if mask is None else (value(mask, dtype),)
        return case(name, *(draw(shape, dtype) for shape in shapes), *masks, scale=d**-0.5)

    for dtype in FLOATS:
        yield build((2, 2, 3, 5, 4, 6), draw((2, 1, 1, 5)).array, dtype)
    yield build((1, 1, 1, 1, 1, 1))
    yield build((0, 2, 3, 4, 4, 4))
    yield build((2, 3, 1, 37, 64, 64))
    yield build((1, 2, 70, 133, 32, 32), draw((1, 2, 70, 133)).array)
    yield build((2, 2, 9, 11, 7, 3), draw((1, 2, 9, 1)).array)
    causal = np.triu(np.full((1, 1, 80, 80), -INF), 1)
    yield build((2, 2, 80, 80, 16, 16), causal)
    yield build((1, 1, 80, 80, 16, 16), causal[..., ::-1])


_UNEVEN = Window((2, 1), (1, 0), (2, 1), (1, 2))

# The input's shape, the weight's shape, the groups and the window.
_CONVOLUTIONS: tuple[tuple[Ints, Ints, int, Window], ...] = (
    ((2, 3, 7, 8), (4, 3, 3, 2), 1, _UNEVEN),
    ((2, 4, 11), (6, 2, 3), 2, uniform_window(1, 2, 1, 2)),
    ((1, 2, 4, 5, 4), (3, 2, 2, 3, 2), 1, uniform_window(3, 1, 1)),
    ((0, 2, 4, 4), (3, 2, 3, 3), 1, uniform_window(2)),
    ((2, 3, 20, 20), (16, 3, 7, 7), 1, uniform_window(2, 2, 3)),
    ((2, 32, 13, 14), (48, 32, 3, 3), 1, uniform_window(2, 1, 1)),
    ((3, 16, 10, 9), (24, 16, 3, 3), 1, uniform_window(2, 2, 1)),
    ((2, 24, 6, 7), (40, 24, 1, 1), 1, uniform_window(2)),
    ((2, 16, 8, 8), (32, 16, 1, 1), 1, uniform_window(2, 2)),
    ((2, 16, 9, 9), (16, 1, 3, 3), 16, uniform_window(2, 1, 1)),
    ((1, 3, 9, 8), (6, 1, 3, 3), 3, uniform_window(2, 2, 1)),
    ((1, 16, 6, 6), (16, 8, 3, 3), 2, uniform_window(2, 1, 2, 2)),
    ((1, 2, 2, 2), (2, 2, 2, 2), 1, uniform_window(2, 3, 3)),
)


def _conv(name: str, draw: Source) -> Iterator[Case]:
    plans = [(_CONVOLUTIONS[0], dtype) for dtype in FLOATS[1:]]
    plans += [(plan, "float32") for plan in _CONVOLUTIONS]
    for position, ((shape, filters, groups, window), dtype) in enumerate(plans):
        settings = {**window._asdict(), "groups": groups}
        x, weight = draw(shape, dtype), draw(filters, dtype)
        g = draw((shape[0], filters[0], *window.output(shape[2:], filters[2:])), dtype)
        if name == "conv":
            bias = (draw(filters[:1], dtype),) if position % 2 == 0 else ()
            yield case(name, x, weight, *bias, **settings)
        elif name == "conv_input_grad":
            yield case(name, g, weight, **settings, size=shape[2:])
        else:
            yield case(name, g, x, **settings, kernel=filters[2:])


_POOLS: tuple[tuple[Ints, Ints, Window], ...] = (
    ((2, 3, 7, 8), (3, 2), _UNEVEN),
    ((2, 2, 9), (3,), uniform_window(1, 1, 1)),
    ((1, 2, 4, 5, 4), (2, 2, 2), uniform_window(3, 2)),
    ((0, 2, 4, 4), (2, 2), uniform_window(2, 2)),
    ((2, 16, 11, 12), (3, 3), uniform_window(2, 2, 1)),
    ((1, 4, 7, 7), (7, 7), uniform_window(2)),
    ((2, 2, 6, 37), (3, 2), _UNEVEN),
    ((1, 3, 5, 41), (3, 3), uniform_window(2, 2, 1)),
)


def _pool(name: str, draw: Source) -> Iterator[Case]:
    dtypes = NUMBERS if name == "max_pool" else FLOATS
    plans = [(_POOLS[0], draw(_POOLS[0][0], dtype)) for dtype in dtypes]
    plans += [(plan, draw.ties(plan[0])) for plan in _POOLS]
    if not name.endswith("backward"):
        plans.append((_POOLS[0], draw.spiked(_POOLS[0][0], "float32", NAN, -INF)))
    for (shape, kernel, window), x in plans:
        settings = {"kernel": kernel, **window._asdict()}
        g = draw((*shape[:2], *window.output(shape[2:], kernel)), x.dtype)
        if name == "max_pool_backward":
            yield case(name, g, x, **settings)
        elif name == "avg_pool_backward":
            yield case(name, g, **settings, size=shape[2:])
        elif name == "fold":
            columns = (*shape[:2], math.prod(kernel), math.prod(g.array.shape[2:]))
            yield case(name, draw(columns, x.dtype), **settings, size=shape[2:])
        else:
            yield case(name, x, **settings)


def _pad(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        fill = True if dtype == "bool" else 7
        yield case(name, draw((2, 3), dtype), before=(1, 0), after=(2, 3), value=fill)
    yield case(name, draw(()), before=(), after=(), value=0.0)
    yield case(name, draw((0, 2)), before=(1, 1), after=(0, 0), value=1.5)
    yield case(name, draw((2, 3, 8)), before=(0, 2, 0), after=(0, 1, 0), value=-INF)


def _take(name: str, draw: Source) -> Iterator[Case]:
    for dtype in ALL:
        yield case(name, draw((2, 5, 3), dtype), draw.indices((2, 4), 5), axis=1)
    picks: tuple[tuple[Ints, Ints, int], ...] = (
        ((5,), (), 0),
        ((4, 3), (0, 2), 0),
        ((50, 32), (3, 7), 0),
        ((3, 9), (20,), 1),
    )
    for shape, picked, axis in picks:
        yield case(name, draw(shape), draw.indices(picked, shape[axis]), axis=axis)
    for index in (4, -1, 2**32):
        yield failing(IndexError, name, draw((4, 2)), value([1, index], "int64"), axis=0)


def _index_add(name: str, draw: Source) -> Iterator[Case]:
    for dtype in NUMBERS:
        x, updates = draw((2, 4, 3), dtype), draw((2, 6, 3), dtype)
        yield case(name, x, draw.indices((6,), 4), updates, axis=1)
    for rows, count, width in ((4, 0, 3), (300, 500, 8), (2, 700, 5)):
        indices = draw.indices((count,), rows)
        yield case(name, draw((rows, width)), indices, draw((count, width)), axis=0)
    for index in (4, -1, 2**32):
        indices = value([1, index], "int64")
        yield failing(IndexError, name, draw((4, 2)), indices, draw((2, 2)), axis=0)


def _matmul_integer(name: str, draw: Source) -> Iterator[Case]:
    for left in ("uint8", "int8"):
        for right in ("uint8", "int8"):
            for shape, columns, zeros in (((2, 3, 5), 4, ()), ((19, 70), 37, (37,))):
                a, b = draw(shape, left), draw((shape[-1], columns), right)
                yield case(name, a, b, draw((), left), draw(zeros, right))


def _random_uniform(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((), (0, 2), (2, 3, 4), (1031,))
    for shape in shapes:
        yield case(name, draw((3,), "uint32"), shape=shape)
    yield case(name, value([-1, -1, -1], "uint32"), shape=(5,))


def _recurrent(name: str, draw: Source) -> Iterator[Case]:
    plans = [(cell, "float32", reverse, 5) for cell in GATES for reverse in (False, True)]
    plans += [("lstm", dtype, False, 5) for dtype in FLOATS[1:]] + [("lstm", "float32", False, 40)]
    for cell, dtype, reverse, size in plans:
        rows = GATES[cell] * size
        shapes = [(4, 3, 6), (rows, 6), (rows, size), (rows,), (rows,), (3, size), (3, size)]
        operands = [draw(shape, dtype, 0.4) for shape in shapes]
        yield case(name, *operands, cell=cell, reverse=reverse)
        if dtype == "float32":
            yield case(name, *operands, value([2, 4, 0], "int64"), cell=cell, reverse=reverse)


def _adam_update(name: str, draw: Source) -> Iterator[Case]:
    shapes: tuple[Ints, ...] = ((), (0, 2), (12, 8), (1031,))
    params = [*(draw((3, 5), dtype) for dtype in FLOATS), *map(draw, shapes)]
    for position, param in enumerate(params):
        shape, dtype = param.array.shape, param.dtype
        wide = "float64" if dtype == "float64" else "float32"
        state = (draw(shape, dtype), draw(shape, dtype), draw.between(0.5, 2, shape, dtype))
        rates = value([0.1, 0.1, 0.001, 1e-3, 0.2, 0.3], wide)
        yield case(name, param, *state, value((0, 3, 5000)[position % 3], wide), rates)


OPTIONAL: dict[str, Family] = {
    **dict.fromkeys(("relu", "sigmoid", "relu_backward", "gelu", "gelu_backward"), _activation),
    **dict.fromkeys(("softmax", "log_softmax", "softmax_backward"), _softmax),
    **dict.fromkeys(("layer_norm", "layer_norm_backward"), _layer_norm),
    **dict.fromkeys(("swish", "swish_backward"), _activation),
    "batch_norm": _batch_norm,
    "channel_products": _channel_products,
    **dict.fromkeys(("attention", "attention_backward"), _attention),
    **dict.fromkeys(("conv", "conv_input_grad", "conv_weight_grad"), _conv),
    **dict.fromkeys(("max_pool", "max_pool_backward", "avg_pool", "avg_pool_backward"), _pool),
    "fold": _pool,
    "pad": _pad,
    "take": _take,
    "index_add": _index_add,
    "matmul_integer": _matmul_integer,
    "random_uniform": _random_uniform,
    "recurrent": _recurrent,
    "adam_update": _adam_update,
    **QUANTIZED,
    **SEQUENTIAL,
}
