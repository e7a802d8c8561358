"""What each optional primitive must return. Operands are float64, or Python integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from ._data import Array, Ints

_erf = np.vectorize(math.erf, otypes=[np.float64])
_CUBIC = 0.044715
_SLOPE = math.sqrt(2 / math.pi)


def _normal_cdf(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return (1 + np.tanh(_SLOPE * (x + _CUBIC * x**3))) / 2
    return (1 + _erf(x / math.sqrt(2))) / 2


def _gelu_backward(g: Array, x: Array, approximate: str) -> Any:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = 2 * cdf * (1 - cdf) * _SLOPE * (1 + 3 * _CUBIC * x**2)
    else:
        density = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    return g * (cdf + x * density)


def _log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax_backward(g: Array, y: Array, axis: int) -> Any:
    return y * (g - (g * y).sum(axis, keepdims=True))


def _standardize(x: Array, eps: float) -> tuple[Any, Any]:
    deviation = np.sqrt(x.var(-1, keepdims=True) + eps)
    return (x - x.mean(-1, keepdims=True)) / deviation, deviation


def _layer_norm_backward(g: Array, x: Array, weight: Array, eps: float) -> tuple[Any, ...]:
    z, deviation = _standardize(x, eps)
    h = g * weight
    dx = (h - h.mean(-1, keepdims=True) - z * (h * z).mean(-1, keepdims=True)) / deviation
    rows = tuple(range(x.ndim - 1))
    return dx, (g * z).sum(rows), g.sum(rows)


def _batch_norm(x: Array, *statistics: Array, eps: float) -> Any:
    mean, variance, weight, bias = (s.reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
    return (x - mean) / np.sqrt(variance + eps) * weight + bias


def _channel_products(a: Array, b: Array, a_centre: Array, b_centre: Array) -> Any:
    products = (np.moveaxis(a, 1, -1) - a_centre) * (np.moveaxis(b, 1, -1) - b_centre)
    return products.sum(tuple(range(a.ndim - 1)))


def _probabilities(q: Array, k: Array, mask: Any, scale: float) -> Any:
    return np.exp(_log_softmax(q @ k.swapaxes(2, 3) * scale + mask, 3))


def _attention(q: Array, k: Array, v: Array, mask: Any = 0, *, scale: float) -> Any:
    return _probabilities(q, k, mask, scale) @ v


def _attention_backward(
    g: Array, q: Array, k: Array, v: Array, mask: Any = 0, *, scale: float
) -> tuple[Any, ...]:
    p = _probabilities(q, k, mask, scale)
    scores = _softmax_backward(g @ v.swapaxes(2, 3), p, 3) * scale
    return scores @ k, scores.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ g


def _last(slices: Iterator[slice]) -> tuple[slice | EllipsisType, ...]:
    """An index that slices the last axes."""
    return (..., *slices)


class Window(NamedTuple):
    """How a kernel slides over the spatial axes."""

    strides: Ints
    pads_before: Ints
    pads_after: Ints
    dilations: Ints

    def output(self, size: Ints, kernel: Ints) -> Ints:
        return tuple(
            (n + before + after - dilation * (k - 1) - 1) // stride + 1
            for n, k, stride, before, after, dilation in zip(size, kernel, *self, strict=True)
        )

    def pad(self, x: Array, fill: Any) -> Array:
        return _pad(x, (0, 0, *self.pads_before), (0, 0, *self.pads_after), fill)

    def crop(self, padded: Array, size: Ints) -> Array:
        inside = (slice(p, p + n) for p, n in zip(self.pads_before, size, strict=True))
        return padded[_last(inside)]

    def taps(self, padded: Array, kernel: Ints, output: Ints) -> Iterator[tuple[Any, Array]]:
        """Each position in the kernel, and a view of what it meets in every window."""
        for tap in np.ndindex(kernel):
            spans = zip(tap, self.dilations, self.strides, output, strict=True)
            view = (slice(t * d, t * d + n * s, s) for t, d, s, n in spans)
            yield (..., *tap), padded[_last(view)]


def _grouped(x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _filters(tap: Array, groups: int) -> Array:
    return tap.reshape(groups, tap.shape[0] // groups, tap.shape[1])


def _conv(x: Array, weight: Array, bias: Array | None = None, *, groups: int, **how: Ints) -> Any:
    window = Window(**how)
    output = window.output(x.shape[2:], weight.shape[2:])
    y = np.zeros((x.shape[0], weight.shape[0], *output))
    for tap, met in window.taps(window.pad(x, 0), weight.shape[2:], output):
        y += (_filters(weight[tap], groups) @ _grouped(met, groups)).reshape(y.shape)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(output))


def _conv_input_grad(g: Array, weight: Array, *, groups: int, size: Ints, **how: Ints) -> Array:
    window = Window(**how)
    padded = window.pad(np.zeros((g.shape[0], weight.shape[1] * groups, *size)), 0)
    for tap, met in window.taps(padded, weight.shape[2:], g.shape[2:]):
        transposed = _filters(weight[tap], groups).swapaxes(1, 2)
        met += (transposed @ _grouped(g, groups)).reshape(met.shape)
    return window.crop(padded, size)


def _conv_weight_grad(g: Array, x: Array, *, groups: int, kernel: Ints, **how: Ints) -> Array:
    window = Window(**how)
    result = np.zeros((g.shape[1], x.shape[1] // groups, *kernel))
    for tap, met in window.taps(window.pad(x, 0), kernel, g.shape[2:]):
        products = _grouped(g, groups) @ _grouped(met, groups).swapaxes(2, 3)
        result[tap] = products.sum(0).reshape(result.shape[:2])
    return result


def uniform_window(rank: int, stride: int = 1, pad: int = 0, dilation: int = 1) -> Window:
    return Window((stride,) * rank, (pad,) * rank, (pad,) * rank, (dilation,) * rank)


def _windows(x: Array, fill: Any, kernel: Ints, window: Window) -> Array:
    taps = window.taps(window.pad(x, fill), kernel, window.output(x.shape[2:], kernel))
    return np.stack([met for _, met in taps])


def _max_pool_backward(g: Array, x: Array, kernel: Ints, **how: Ints) -> Array:
    window = Window(**how)
    first = _windows(x, -np.inf, kernel, window).argmax(0)
    padded = window.pad(np.zeros(x.shape), 0)
    for position, (_, met) in enumerate(window.taps(padded, kernel, g.shape[2:])):
        met += np.where(first == position, g, 0)
    return window.crop(padded, x.shape[2:])


def _avg_pool_backward(g: Array, kernel: Ints, size: Ints, **how: Ints) -> Array:
    window = Window(**how)
    padded = window.pad(np.zeros((*g.shape[:2], *size)), 0)
    for _, met in window.taps(padded, kernel, g.shape[2:]):
        met += g / math.prod(kernel)
    return window.crop(padded, size)


def _fold(columns: Array, kernel: Ints, size: Ints, **how: Ints) -> Array:
    window = Window(**how)
    padded = window.pad(np.zeros((*columns.shape[:2], *size), columns.dtype), 0)
    for tap, (_, met) in enumerate(window.taps(padded, kernel, window.output(size, kernel))):
        met += columns[:, :, tap].reshape(met.shape)
    return window.crop(padded, size)


def _pad(x: Array, before: Ints, after: Ints, value: Any) -> Array:
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    result = np.full(shape, value, x.dtype)
    result[_last(slice(p, p + n) for p, n in zip(before, x.shape, strict=True))] = x
    return result


def _index_add(x: Array, indices: Array, updates: Array, axis: int) -> Array:
    result = np.moveaxis(x, axis, 0).copy()
    for index, update in zip(indices, np.moveaxis(updates, axis, 0), strict=True):
        result[index] += update
    return np.moveaxis(result, 0, axis)


def threefry(key: tuple[int, int], counter: tuple[int, int]) -> int:
    """The first word of Threefry-2x32 with 20 rounds."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = (counter[0] + key[0]) % 2**32, (counter[1] + key[1]) % 2**32
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = (a + b) % 2**32
            b = ((b << turn | b >> 32 - turn) % 2**32) ^ a
        a, b = (a + keys[block % 3]) % 2**32, (b + keys[(block + 1) % 3] + block) % 2**32
    return a


def _random_uniform(state: Array, shape: Ints) -> Any:
    words = [threefry((state[0], state[1]), (i, state[2])) for i in range(math.prod(shape))]
    return np.array([(word >> 8) / 2**24 for word in words]).reshape(shape)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def cell_parts(cell: str) -> tuple[str, Callable[[Any], Any], Callable[[Any], Any]]:
    """A cell's kind, the function of its gates, and its other function."""
    gate = (lambda x: np.clip(0.2 * x + 0.5, 0, 1)) if cell.endswith("hard") else _sigmoid
    squash = (lambda x: np.maximum(x, 0)) if cell.endswith("relu") else np.tanh
    return cell.partition("+")[0], gate, squash


def _cell(cell: str, a: Array, h: Array, c: Array, weight: Array, bias: Array) -> tuple[Any, Any]:
    """One sample's next states. `a` and `bias` have a row for each gate, and `weight` a matrix."""
    r, (kind, gate, squash) = weight @ h + bias, cell_parts(cell)
    if kind == "lstm":
        c = gate(a[1] + r[1]) * c + gate(a[0] + r[0]) * squash(a[2] + r[2])
        return gate(a[3] + r[3]) * squash(c), c
    if kind.startswith("gru"):
        reset, z = gate(a[:2] + r[:2])
        carried = reset * r[2] if kind == "gru" else weight[2] @ (reset * h) + bias[2]
        return (1 - z) * squash(a[2] + carried) + z * h, c
    return squash(a[0] + r[0]), c


def _recurrent(x: Array, *operands: Array, cell: str, reverse: bool) -> tuple[Any, ...]:
    input_weight, hidden_weight, input_bias, hidden_bias, h, c, *lengths = operands
    h, c, size = h.copy(), c.copy(), h.shape[1]
    weight, bias = hidden_weight.reshape(-1, size, size), hidden_bias.reshape(-1, size)
    outputs = np.zeros((len(x), *h.shape))
    for sample in range(len(h)):
        steps = range(lengths[0][sample] if lengths else len(x))
        for step in reversed(steps) if reverse else steps:
            a = (input_weight @ x[step, sample] + input_bias).reshape(-1, size)
            h[sample], c[sample] = _cell(cell, a, h[sample], c[sample], weight, bias)
            outputs[step, sample] = h[sample]
    return outputs, h, c


def _adam_update(
    param: Array, grad: Array, m: Array, v: Array, step: Array, rates: Array
) -> tuple[Any, ...]:
    lr, rate1, rate2, eps, l2, decay = rates
    step = step + 1
    grad = grad + l2 * param
    m = m + rate1 * (grad - m)
    v = v + rate2 * (grad * grad - v)
    change = lr / (1 - (1 - rate1) ** step) * m / (np.sqrt(v / (1 - (1 - rate2) ** step)) + eps)
    return param * (1 - lr * decay) - change, m, v, step


OPTIONAL: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "relu_backward": lambda g, y: np.where(y > 0, g, 0),
    "swish": lambda x: x * _sigmoid(x),
    "swish_backward": lambda g, x: g * _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "gelu": lambda x, approximate: x * _normal_cdf(x, approximate),
    "gelu_backward": _gelu_backward,
    "softmax": lambda x, axis: np.exp(_log_softmax(x, axis)),
    "log_softmax": _log_softmax,
    "softmax_backward": _softmax_backward,
    "layer_norm": lambda x, weight, bias, eps: _standardize(x, eps)[0] * weight + bias,
    "layer_norm_backward": _layer_norm_backward,
    "batch_norm": _batch_norm,
    "channel_products": _channel_products,
    "attention": _attention,
    "attention_backward": _attention_backward,
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "max_pool": lambda x, kernel, **how: _windows(x, -np.inf, kernel, Window(**how)).max(0),
    "max_pool_backward": _max_pool_backward,
    "avg_pool": lambda x, kernel, **how: _windows(x, 0, kernel, Window(**how)).mean(0),
    "avg_pool_backward": _avg_pool_backward,
    "fold": _fold,
    "pad": _pad,
    "take": lambda x, indices, axis: x.take(indices.astype(np.int64), axis),
    "index_add": _index_add,
    "matmul_integer": lambda a, b, a_zero, b_zero: (
        (a - a_zero).astype(np.int64) @ (b - b_zero).astype(np.int64)
    ),
    "random_uniform": _random_uniform,
    "recurrent": _recurrent,
    "adam_update": _adam_update,
}
