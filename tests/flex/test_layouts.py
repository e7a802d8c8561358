"""Seeded random settings, on operands that are flipped, stepped, broadcast and permuted views."""

import numpy as np
import pytest

from support.flex_cases import assert_close, backend, naive_conv, put, slide, softmax, window


def odd_view(random, *shape):
    """A buffer whose strides may be negative, zero or gapped, and the array that it shows."""
    kinds = random.choice(
        ["plain", "flip", "step", "broadcast"], len(shape), p=[0.5, 0.2, 0.2, 0.1]
    )
    stored = [
        {"step": 2 * n + 1, "broadcast": 1}.get(k, n) for k, n in zip(kinds, shape, strict=True)
    ]
    array = random.standard_normal(stored, np.float32)
    stepped = [int(kind == "step") for kind in kinds]
    sizes = tuple(min(n, held) for n, held in zip(shape, stored, strict=True))
    flipped = tuple(np.flatnonzero(kinds == "flip").tolist())
    part = {"starts": tuple(stepped), "sizes": sizes, "steps": tuple(s + 1 for s in stepped)}
    buffer = backend.run("flip", [backend.run("slice", [put(array)], part)], {"axes": flipped})
    array = np.flip(array[tuple(slice(s, None, s + 1) for s in stepped)], flipped)
    return backend.run("expand", [buffer], {"shape": shape}), np.broadcast_to(array, shape)


def check(primitive, buffers, expected, **settings):
    for _ in range(3):  # The third use packs the weights.
        got = backend.to_numpy(backend.run(primitive, buffers, settings))
        assert got.shape == expected.shape
        # An element of the operands' own size keeps a sum that cancels from setting the scale.
        assert_close(
            np.append(got, np.float32(1)), np.append(expected, 1), (primitive, buffers, settings)
        )


def ints(random, low, high, count):
    return tuple(random.integers(low, high + 1, count).tolist())


def random_window(random, kernel):
    """Settings, and a spatial size that the kernel fits."""
    rank = len(kernel)
    settings = window(
        rank, *(ints(random, *ends, rank) for ends in [(1, 4), (0, 4), (0, 4), (1, 3)])
    )
    _, before, after, dilations = map(np.array, settings.values())
    least = np.maximum(1, (np.array(kernel) - 1) * dilations + 1 - before - after)
    return settings, tuple((least + ints(random, 0, 24 // rank, rank)).tolist())


def convolution(random):
    kernel = ints(random, 1, 4, random.integers(1, 4))
    settings, size = random_window(random, kernel)
    batch, groups, inputs, outputs = ints(random, 1, 3, 2) + ints(random, 1, 19, 2)
    if (kind := random.random()) < 0.25:
        groups, inputs, outputs = inputs, 1, 1
    elif kind < 0.3:
        groups, inputs, outputs, size = 1, 1, 1, (*size[:-1], size[-1] + 90)
        settings["strides"] = (1,) * len(kernel)
    elif kind < 0.4:
        kernel, size, groups = (3, 3), ints(random, 8, 24, 2), 1
        settings = window(2, 1, ints(random, 0, 3, 2), ints(random, 0, 3, 2))
        inputs, outputs = ints(random, 40, 90, 2)
    elif kind < 0.55:
        groups, inputs = 1, int(random.integers(1, 5))
    settings["groups"] = groups
    xb, x = odd_view(random, batch, groups * inputs, *size)
    wb, w = odd_view(random, groups * outputs, inputs, *kernel)
    y, g, dx, dw = naive_conv(x, w, settings)
    check("conv", [xb, wb], y, **settings)
    check("conv_input_grad", [put(g), wb], dx, size=size, **settings)
    check("conv_weight_grad", [put(g), xb], dw, kernel=kernel, **settings)


def pooling(random):
    kernel = ints(random, 1, 4, random.integers(1, 4))
    settings, size = random_window(random, kernel)
    buffer, x = odd_view(random, 2, int(random.integers(1, 20)), *size)
    for name, fill, reduce in [("max_pool", -np.inf, np.max), ("avg_pool", 0, np.mean)]:
        padded, _, parts = slide(x, kernel, settings, fill)
        expected = reduce([padded[part] for part in parts.values()], 0)
        check(name, [buffer], expected, kernel=kernel, **settings)


def folding(random):
    kernel = ints(random, 1, 4, random.integers(1, 4))
    settings, size = random_window(random, kernel)
    padded, inside, parts = slide(np.zeros((2, 3, *size)), kernel, settings, 0)
    counts = padded[next(iter(parts.values()))].shape[2:]
    buffer, columns = odd_view(random, 2, 3, len(parts), int(np.prod(counts)))
    for tap, part in enumerate(parts.values()):
        padded[part] += columns[:, :, tap].reshape(2, 3, *counts)
    check("fold", [buffer], padded[inside], kernel=kernel, size=size, **settings)


def elimination(random):
    size = int(random.integers(1, 40))
    x = np.linalg.qr(random.standard_normal((3, size, size)))[0].astype(np.float32)
    check("inverse", [put(x)], np.linalg.inv(x.astype(float)))
    check("determinant", [put(x)], np.linalg.det(x.astype(float)))


def product(random):
    m, k, n = (int(random.choice([1, 2, 7, 16, 64, 65, 400])) for _ in range(3))
    left, right = (
        [int(random.choice([1, size])) for size in (2, 3)][random.integers(3) :] for _ in range(2)
    )
    (ab, a), (bb, b) = odd_view(random, *left, m, k), odd_view(random, *right, k, n)
    check("matmul", [ab, bb], a.astype(float) @ b)


def other_dtypes(random):
    dtype = random.choice(["uint8", "int32", "int64", "float64"])
    rows, depth, columns = (int(random.choice([1, 3, 17, 70, 150])) for _ in range(3))
    a, b = random.integers(-99, 99, (2, 2, rows, depth)).astype(dtype)
    w = random.integers(-9, 9, (*[2] * random.integers(2), depth, columns)).astype(dtype)
    k, descending = int(random.integers(1, depth + 1)), bool(random.integers(2))
    order = np.argsort(-a.astype(float) if descending else a, 2, kind="stable")
    for primitive, operands, expected, settings in [
        ("matmul", [a, w], a @ w, {}),
        ("mul", [a, b[0, 0]], a * b[0, 0], {}),
        ("lt", [a, b[0, 0, 0]], a < b[0, 0, 0], {}),
        ("where", [a > 9, a, b[:, :1]], np.where(a > 9, a, b[:, :1]), {}),
        ("cast", [a], a.astype("float64"), {"dtype": "float64"}),
        ("sum", [a], a.sum(2, dtype), {"axes": (2,), "keepdims": False}),
        ("min", [a], a.min(1), {"axes": (1,), "keepdims": False}),
        ("argmax", [a], a.argmax(2), {"axis": 2}),
        ("top_k", [a], order[..., :k], {"k": k, "axis": 2, "descending": descending}),
    ]:
        buffers = [backend.from_numpy(np.array(x)) for x in operands]
        got = backend.to_numpy(backend.run(primitive, buffers, settings))
        np.testing.assert_array_equal(got, expected, primitive, strict=True)


def attention(random):
    b, h, m, n, d, e = ints(random, 1, 2, 2) + ints(random, 1, 40, 4)
    shapes = [(b, h, m, d), (b, h, n, d), (b, h, n, e), (b, 1, m, n)]
    buffers, (q, k, v, mask) = zip(*(odd_view(random, *shape) for shape in shapes), strict=True)
    expected = softmax(0.2 * q.astype(float) @ k.swapaxes(2, 3) + mask) @ v
    check("attention", buffers, expected, scale=0.2)


def pointwise_and_rows(random):
    shape = ints(random, 1, 14, random.integers(1, 5))
    (ab, a), (bb, b) = odd_view(random, *shape), odd_view(random, *shape[random.integers(2) :])
    axis = int(random.integers(len(shape)))
    indices = random.integers(shape[axis], size=ints(random, 1, 3, random.integers(3)))
    check("sub", [ab, bb], a - b)
    check("sum", [ab], a.sum(axis, float), axes=(axis,), keepdims=False)
    check("softmax", [ab], softmax(a, axis), axis=axis)
    check("take", [ab, put(indices)], a.take(indices, axis), axis=axis)
    check("concat", [ab, put(a)], np.concatenate([a, a], axis), axis=axis)
    check("reshape", [ab], a.reshape(shape[::-1]), shape=shape[::-1])


@pytest.mark.parametrize(
    "case",
    [
        convolution,
        pooling,
        folding,
        elimination,
        product,
        other_dtypes,
        attention,
        pointwise_and_rows,
    ],
)
def test_any_layout_gives_the_naive_answer(case):
    for seed in range(150):
        case(np.random.default_rng(seed))
