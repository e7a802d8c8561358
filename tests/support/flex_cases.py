"""The flex backend's tuned kernels against naive NumPy ones, on shapes that reach every edge.

The instruction set is fixed when the backend opens, so `tests/flex/test_kernels.py` runs this
module once for each, in a process of its own.
"""

import itertools
import math

import numpy as np

import tynx_backend_flex
from tynx.backend import Graph, Node, Spec

backend = tynx_backend_flex.tynx_backend(None)
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def put(array, scramble=True):
    """A buffer of `array`, whose axes lie in memory in a random order."""
    order = random.permutation(array.ndim) if scramble else np.arange(array.ndim)
    buffer = backend.from_numpy(array.transpose(order).copy())
    return backend.run("permute", [buffer], {"axes": tuple(np.argsort(order).tolist())})


def assert_close(got, expected, what, tolerance=2e-5):
    assert got.shape == expected.shape, what
    if got.dtype == expected.dtype and np.array_equal(got, expected):
        return
    if got.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        np.testing.assert_allclose(got, expected, 0, tolerance * scale, err_msg=str(what))
    else:
        np.testing.assert_array_equal(got, expected, err_msg=str(what))


def check(primitive, arrays, expected, **settings):
    """Run it plain and scrambled, each time thrice, since the third use packs the weights."""
    what = primitive, [array.shape for array in arrays], settings
    several = isinstance(expected, tuple)
    for scramble in (False, True):
        buffers = [put(array, scramble) for array in arrays]
        for _ in range(3):
            results = backend.run(primitive, buffers, settings)
            pairs = zip(results, expected, strict=True) if several else [(results, expected)]
            for result, answer in pairs:
                assert_close(backend.to_numpy(result), np.asarray(answer), what)


class Builder:
    """Records a graph, and computes each node eagerly to learn its spec."""

    def __init__(self):
        self.buffers, self.values, self.nodes, self.inputs, self.constants = [], [], [], [], {}

    def _define(self, buffer):
        array = backend.to_numpy(buffer)
        self.buffers.append(buffer)
        self.values.append(Spec(array.shape, array.dtype.name))
        return len(self.values) - 1

    def input(self, array, scramble=True):
        self.inputs.append(self._define(put(array, scramble)))
        return self.inputs[-1]

    def constant(self, value):
        index = self._define(put(np.asarray(value, np.float32)))
        self.constants[index] = self.buffers[index]
        return index

    def __call__(self, primitive, *inputs, label="", **settings):
        results = backend.run(primitive, [self.buffers[value] for value in inputs], settings)
        outputs = tuple(map(self._define, results if isinstance(results, tuple) else [results]))
        self.nodes.append(Node(primitive, inputs, outputs, settings, label))
        return outputs if len(outputs) > 1 else outputs[0]

    def graph(self, *outputs):
        return Graph(self.values, self.inputs, self.nodes, outputs, self.constants, self.inputs[1:])

    def arguments(self):
        return [self.buffers[value] for value in self.inputs]

    def check(self, output, expected, steps):
        executable = backend.compile(self.graph(output))
        names = [timing[0] for timing in executable.profile(self.arguments())]
        assert len(names) == steps, names
        (result,) = executable.run(self.arguments(), ())
        assert_close(backend.to_numpy(result), expected, names)


def products():
    sizes = [(1, 1, 1), (1, 401, 77), (7, 3, 17), (8, 64, 64), (13, 800, 129), (271, 37, 5)]
    for m, k, n in [*sizes, (530, 390, 70), (5, 50, 1100), (150, 140, 200)]:
        a, b = normal(m, k), normal(k, n)
        check("matmul", [a, b], a.astype(float) @ b)
    for left, right in [((2, 3), (2, 3)), ((2, 3), ()), ((), (3,)), ((2, 1), (1, 3)), ((4,), (1,))]:
        a, b = normal(*left, 9, 33), normal(*right, 33, 21)
        check("matmul", [a, b], a.astype(float) @ b)


def thin_products():
    for rows in range(1, 7):
        for depth, columns in [(131, 4201), (2051, 131)]:
            a, b, bias = normal(rows, 1, depth) / 50, normal(depth, columns), normal(columns)
            product, residual = a.astype(float) @ b, normal(rows, 1, columns)
            for axes in [(0, 1), (1, 0)]:
                add = Builder()
                weight = add.input(b.transpose(axes), scramble=False)
                y = add("matmul", add.input(a), add("permute", weight, axes=axes))
                y = add("add", add("add", y, add.input(bias)), add.input(residual))
                add.check(add("tanh", y), np.tanh(product + bias + residual), steps=2)


def integer_products():
    shapes = [
        ((1, 1), (1, 1)),
        ((2, 7, 33), (33, 70)),
        ((50, 801), (801, 19)),
        ((3, 5, 4), (3, 4, 9)),
    ]
    for (left, right), kinds in itertools.product(shapes, [("u1", "i1"), ("i1", "u1")]):
        for zeros in ((), right[-1:]):
            a, b, a_zero, b_zero = (
                random.integers(256, size=shape).astype(kind)
                for shape, kind in zip((left, right, (), zeros), kinds * 2, strict=True)
            )
            expected = (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)
            check("matmul_integer", [a, b, a_zero, b_zero], expected)


def window(rank, stride=1, before=0, after=None, dilation=1):
    each = {
        "strides": stride,
        "pads_before": before,
        "pads_after": before if after is None else after,
        "dilations": dilation,
    }
    return {name: (v,) * rank if isinstance(v, int) else v for name, v in each.items()}


def slide(x, kernel, settings, fill=0.0):
    """The padded input, the part of it that is `x`, and the part under each tap."""
    before, after = settings["pads_before"], settings["pads_after"]
    pads = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    padded = np.pad(x.astype(float), pads, constant_values=fill)
    inside = tuple(slice(b, b + size) for (b, _), size in zip(pads, x.shape, strict=True))
    axes = list(
        zip(padded.shape[2:], kernel, settings["strides"], settings["dilations"], strict=True)
    )
    parts = {
        tap: (
            ...,
            *(
                slice(t * d, n - (k - 1 - t) * d, s)
                for t, (n, k, s, d) in zip(tap, axes, strict=True)
            ),
        )
        for tap in np.ndindex(*kernel)
    }
    return padded, inside, parts


def naive_conv(x, w, settings):
    """The result, a gradient for it, and the gradients of `x` and `w`."""
    padded, inside, parts = slide(x, w.shape[2:], settings)
    size = padded[next(iter(parts.values()))].shape[2:]
    g, groups = normal(len(x), len(w), *size), settings["groups"]
    y, dx, dw = np.zeros(g.shape), np.zeros(padded.shape), np.zeros(w.shape)
    slopes = g.reshape(len(x), groups, -1, math.prod(size))
    for tap, part in parts.items():
        pixels = padded[part].reshape(len(x), groups, w.shape[1], -1)
        weights = w[(..., *tap)].reshape(groups, -1, w.shape[1]).astype(float)
        y += (weights @ pixels).reshape(y.shape)
        dx[part] += (weights.swapaxes(1, 2) @ slopes).reshape(len(x), -1, *size)
        dw[(..., *tap)] = (slopes @ pixels.swapaxes(2, 3)).sum(0).reshape(w.shape[:2])
    return y, g, dx[inside], dw


CONVOLUTIONS = [
    # Winograd, with each tile size, clipped tiles and part of a panel.
    ((2, 67, 37, 30), (81, 67, 3, 3), window(2, before=1)),
    ((3, 128, 13, 11), (96, 128, 3, 3), window(2, before=(0, 3), after=(2, 1))),
    ((5, 150, 6, 6), (140, 150, 3, 3), window(2, before=1)),
    # Direct.
    ((2, 3, 31, 29), (21, 3, 7, 7), window(2, 2, 3)),
    ((2, 150, 9, 10), (33, 150, 3, 3), window(2, 2, 1)),
    ((2, 19, 9, 8), (70, 19, 1, 1), window(2, 2)),
    ((1, 12, 11, 13), (18, 4, 2, 3), window(2, (3, 2), (4, 0), (1, 5), (2, 3))),
    ((2, 5, 8, 8), (10, 1, 3, 3), window(2, before=1)),
    ((1, 33, 300), (17, 33, 7), window(1, 1, 9, dilation=3)),
    ((2, 1, 700), (35, 1, 64), window(1, 32)),
    ((1, 9, 83), (6, 9, 16), window(1, 8, 4)),
    ((1, 1, 40), (1, 1, 5), window(1, 4, 2, dilation=2)),
    ((1, 4, 5, 6, 7), (5, 4, 2, 3, 2), window(3, (1, 2, 1), 1)),
    # Depthwise.
    ((2, 1, 5, 150), (1, 1, 3, 7), window(2, before=2)),
    ((2, 37, 23, 21), (37, 1, 3, 3), window(2, before=1)),
    ((2, 48, 15, 30), (48, 1, 5, 5), window(2, 2, 1, 2)),
    ((1, 21, 50), (21, 1, 3), window(1, 3, 9, dilation=9)),
    # Depthwise, by blocks of seven and of eight positions.
    *(
        ((2, 19, 4, step * count), (19, 1, 3, width), window(2, step, width // 2))
        for width, step in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        for count in (13, 23)
    ),
    ((1, 40, 2001), (40, 1, 5), window(1, before=9, after=0)),
    ((1, 16, 3, 4, 7), (16, 1, 2, 3, 3), window(3, before=1)),
]


def convolutions():
    for image, filters, settings in CONVOLUTIONS:
        x, w, bias = normal(*image), normal(*filters), normal(filters[0])
        w *= 3 / math.sqrt(w[0].size)  # So that results straddle the clamp below.
        settings = {**settings, "groups": image[1] // filters[1]}
        y, g, dx, dw = naive_conv(x, w, settings)
        check("conv", [x, w, bias], y + bias.reshape(-1, *[1] * (x.ndim - 2)), **settings)
        check("conv_input_grad", [g, w], dx, size=image[2:], **settings)
        check("conv_weight_grad", [g, x], dw, kernel=filters[2:], **settings)
        for name, source, result in [("conv", x, y), ("conv_input_grad", g, dx)]:
            residual, bias = normal(*result.shape), normal(result.shape[1], *[1] * (x.ndim - 2))
            for clamps in (True, False):
                add, expected = Builder(), result + bias + residual
                z = add(name, add.input(source), add.input(w), size=image[2:], **settings)
                z = add("add", add.input(residual), add("add", z, add.input(bias)))
                z = add("minimum", add("relu", z), add.constant(6)) if clamps else z
                add.check(z, expected.clip(0, 6) if clamps else expected, steps=1)


def pooling():
    for image, kernel, settings in [
        ((2, 70, 13, 12), (3, 3), window(2, 2, 1)),
        ((1, 3, 40), (4,), window(1, 3, 1, 2, 2)),
        ((2, 2, 70, 75), (3, 3), window(2, 2, 1)),
        ((1, 5, 9, 43), (2, 5), window(2, 1, 1, 2, 2)),
        ((2, 17, 4, 5, 6), (2, 3, 2), window(3, (2, 1, 2), (0, 1, 1))),
    ]:
        x = normal(*image).round()  # Ties show which maximum gets the gradient.
        x.flat[::97] = np.nan
        padded, inside, parts = slide(x, kernel, settings, -np.inf)
        taps = np.stack([padded[part] for part in parts.values()])
        g, dx, spread = normal(*taps.shape[1:]), np.zeros(padded.shape), np.zeros(padded.shape)
        for index, part in enumerate(parts.values()):
            dx[part] += g * (taps.argmax(0) == index)
            spread[part] += g / len(parts)
        settings = {**settings, "kernel": kernel}
        check("max_pool", [x], taps.max(0), **settings)
        check("max_pool_backward", [g, x], dx[inside], **settings)
        check("avg_pool", [x], np.where(np.isinf(taps), 0, taps).mean(0), **settings)
        check("avg_pool_backward", [g], spread[inside], size=image[2:], **settings)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True), dtype=float)
    return weights / weights.sum(axis, keepdims=True)


def attention():
    for b, h, m, n, d, e in [(2, 3, 1, 19, 5, 7), (1, 2, 141, 400, 33, 70), (2, 2, 17, 2, 8, 3)]:
        q, k, v, g = normal(b, h, m, d), normal(b, h, n, d), normal(b, h, n, e), normal(b, h, m, e)
        causal = np.triu(np.full((1, 1, m, n), -np.inf, np.float32), 2)
        for mask in ([], [normal(b, 1, 1, n)], [normal(1, h, m, 1)], [causal]):
            p = softmax(0.3 * q.astype(float) @ k.swapaxes(2, 3) + sum(mask))
            dp = g @ v.swapaxes(2, 3)
            ds = 0.3 * p * (dp - (dp * p).sum(-1, keepdims=True))
            check("attention", [q, k, v, *mask], p @ v, scale=0.3)
            gradients = ds @ k, ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ g
            check("attention_backward", [g, q, k, v, *mask], gradients, scale=0.3)


def rows():
    for shape in [(3, 5), (2, 70, 387), (2, 1500)]:
        x, g, w, b = 3 * normal(*shape) + 1, normal(*shape), normal(shape[-1]), normal(shape[-1])
        for axis in range(x.ndim):
            y = softmax(x, axis)
            check("softmax", [x], y, axis=axis)
            check("log_softmax", [x], np.log(y), axis=axis)
            dx = y * (g - (g * y).sum(axis, keepdims=True))
            check("softmax_backward", [g, y.astype(np.float32)], dx, axis=axis)
        deviation = np.sqrt(x.var(-1, float, keepdims=True) + 1e-5)
        z, gw = (x - x.mean(-1, float, keepdims=True)) / deviation, g * w
        check("layer_norm", [x, w, b], z * w + b, eps=1e-5)
        dx = (gw - gw.mean(-1, keepdims=True) - z * (gw * z).mean(-1, keepdims=True)) / deviation
        sums = [term.reshape(-1, shape[-1]).sum(0, float) for term in (g * z, g)]
        check("layer_norm_backward", [g, x, w], (dx, *sums), eps=1e-5)


def reductions():
    for shape in [(70_001,), (3, 131, 1, 67), (4500, 19)]:
        x = normal(*shape)
        for count in range(x.ndim):
            for axes in itertools.combinations(range(x.ndim), count + 1):
                check("sum", [x], x.sum(axes, float), axes=axes, keepdims=False)
                check("max", [x], x.max(axes, keepdims=True), axes=axes, keepdims=True)
                check("min", [x], x.min(axes), axes=axes, keepdims=False)
                near = 1 + x / 1024
                if x.size < 100 * near.prod(axes).size:
                    check("prod", [near], near.prod(axes, float), axes=axes, keepdims=False)
            check("argmax", [x.round()], x.round().argmax(count), axis=count)
            check("argmin", [x.round()], x.round().argmin(count), axis=count)


def transcendentals():
    """Each element is held to its own relative error, over the whole useful range."""
    sizes = np.concatenate([np.geomspace(1e-30, 1, 500), np.linspace(0, 12, 4001), [50, 79]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    wide, erfc = x.astype(float), np.vectorize(math.erfc)
    gate = 1 / (1 + np.exp(np.minimum(700, -math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))))
    for name, settings, expected, floor in [
        ("exp", {}, np.exp(wide), 0),
        ("tanh", {}, np.tanh(wide), 0),
        ("sigmoid", {}, 1 / (1 + np.exp(-wide)), 0),
        ("erf", {}, np.vectorize(math.erf)(wide), 0),
        ("gelu", {"approximate": "none"}, wide * erfc(-wide / math.sqrt(2)) / 2, 2e-8),
        ("gelu", {"approximate": "tanh"}, wide * gate, 2e-8),
    ]:
        got = backend.to_numpy(backend.run(name, [put(x)], settings))
        np.testing.assert_allclose(got, expected, 5e-7, floor, err_msg=name)
    peaked = put(np.array([0, -18, -18], np.float32))
    got = backend.to_numpy(backend.run("log_softmax", [peaked], {"axis": 0}))
    np.testing.assert_allclose(got[0], -2 * math.exp(-18), 1e-6)
    ends = np.array([88.7, 88.8, -100, -104.5, np.inf, -np.inf, np.nan], np.float32)
    with np.errstate(over="ignore"):
        expected = np.exp(ends.astype(float)).astype(np.float32)
    np.testing.assert_allclose(
        backend.to_numpy(backend.run("exp", [put(ends)], {})), expected, 5e-7
    )


def half_floats():
    """Every float16, and the float32 at, beside and halfway between each pair of them."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    steps = np.array([[0], [0xFFF], [0x1000], [0x1001], [0x8000], [0x18000]], np.uint32)
    finite = np.concatenate([exact[np.isfinite(exact)], np.arange(2048, dtype="f4") * 2**-25])
    near = np.append((finite.view(np.uint32) + steps).view(np.float32), exact)

    def cast(array, *dtypes):
        buffer = put(array)
        for dtype in dtypes:
            buffer = backend.run("cast", [buffer], {"dtype": dtype})
        return backend.to_numpy(buffer)

    np.testing.assert_array_equal(cast(halves, "float32"), exact)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(cast(near, "float16"), near.astype(np.float16))
        fraction, exponent = np.frexp(near[np.abs(near) > 1e-30])
    rounded = np.ldexp(np.round(fraction * 256) / 256, exponent)
    np.testing.assert_array_equal(cast(near[np.abs(near) > 1e-30], "bfloat16", "float32"), rounded)


def chains():
    for shape in [(5,), (3, 70, 11, 19), (300, 257)]:
        x, y, row = normal(*shape), normal(*shape), normal(shape[-1])
        codes = random.integers(-9, 9, (*shape[:-1], 1)).astype(np.int8) + np.zeros(shape, np.int8)
        add = Builder()
        a, b = add.input(x), add.input(y)
        shared = add(
            "mul", add("add", a, add.input(row)), add("cast", add.input(codes), dtype="float32")
        )
        kept = add(
            "bitwise_and", add("lt", a, b), add("bitwise_not", add("le", b, add.constant(0)))
        )
        z = add("where", kept, add("tanh", shared), add("sub", shared, b))
        product = (x + row) * codes
        add.check(z, np.where((x < y) & (y > 0), np.tanh(product), product - y), steps=1)

        add = Builder()
        z = add.input(x)
        for _ in range(40):
            z = add("add", z, add.constant(1))
        z = add("cast", add("floor", add("abs", z)), dtype="uint8")
        add.check(z, sum([1] * 40, x).astype(np.uint8), steps=4)

    # A result may overwrite a temporary at its last use, but not one that a view still shows.
    add, x = Builder(), normal(40, 40)
    y = add("matmul", add.input(x), add.constant(np.eye(40)))
    view = add("permute", y, axes=(1, 0))
    z = add("softmax", add("mul", y, y), axis=1)
    add.check(add("sub", z, view), softmax(x * x) - x.T, steps=5)

    add, x, w, bias = Builder(), normal(3, 47, 500), normal(500, 71) / 20, normal(71)
    z = add("tanh", add("add", add("matmul", add.input(x), add.input(w)), add.input(bias)))
    add.check(z, np.tanh(x.astype(float) @ w + bias), steps=1)


def movement():
    for dtype in ("u1", "f2", "f4", "i8"):
        x = (100 * np.abs(normal(5, 131, 3, 70)) % 200).astype(dtype)
        indices = random.integers(131, size=(2, 9))
        check("reshape", [x], x.reshape(655, 210), shape=(655, 210))
        check("reshape", [x], x.reshape(5, 131, 3, 7, 10), shape=(5, 131, 3, 7, 10))
        check("flip", [x], x[:, ::-1, :, ::-1], axes=(1, 3))
        check("concat", [x, x[:, :7]], np.concatenate([x, x[:, :7]], 1), axis=1)
        check("take", [x, indices], x.take(indices, 1), axis=1)
        check("take", [x, indices % 70], x.take(indices % 70, 3), axis=3)
        check("take", [x, np.array(2)], x[:, :, 2], axis=2)
        check("expand", [x[..., None]], np.stack([x, x], -1), shape=(*x.shape, 2))
        padded = np.pad(x, [(0, 1), (2, 0), (0, 0), (1, 3)], constant_values=7)
        check("pad", [x], padded, before=(0, 2, 0, 1), after=(1, 0, 0, 3), value=7)
    x, indices, updates = normal(3, 11, 301), random.integers(11, size=90), normal(3, 90, 301)
    expected = x.astype(float)
    np.add.at(expected, (slice(None), indices), updates)
    check("index_add", [x, indices, updates], expected, axis=1)


def adam():
    rates = np.array([0.01, 0.1, 0.001, 1e-8, 0.02, 0.3], np.float32)
    lr, m_rate, v_rate, eps, l2, decay = rates.astype(float)
    for shape in [(3,), (33, 70, 3, 7)]:
        param, grad, m, v = normal(*shape), normal(*shape), normal(*shape), normal(*shape) ** 2
        g = grad + l2 * param
        new_m, new_v = m + m_rate * (g - m), v + v_rate * (g * g - v)
        size = np.sqrt(new_v / (1 - (1 - v_rate) ** 5)) + eps
        new = param * (1 - lr * decay) - lr / (1 - (1 - m_rate) ** 5) * new_m / size
        step = np.array(4, np.float32)
        check("adam_update", [param, grad, m, v, step, rates], (new, new_m, new_v, step + 1))


CASES = [products, thin_products, integer_products, convolutions, pooling, attention, rows]
CASES += [reductions, transcendentals, half_floats, chains, movement, adam]

if __name__ == "__main__":
    for case in CASES:
        case()
    print(backend.describe()["instruction set"], backend.get_num_threads())
