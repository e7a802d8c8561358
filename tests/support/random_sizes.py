"""Seeded random functions that are traced once, and then run at many sizes.

`python -m support.random_sizes FIRST LAST` runs these seeds.
"""

import math
import random
import sys

import numpy as np

import tynx
from support.random_rewrites import drawn
from tynx.extend.graph import Staged
from tynx.nn import functional as F

WIDTH = 16
SIZES = (1, 1, 2, 3, 4, 7, 16, 17, 33, 70)


def _heads(x):
    return x.reshape(x.shape[0], x.shape[1], 2, WIDTH // 2).transpose(1, 2)


def _attend(a, b, weight):
    scores = _heads(a) @ _heads(b).transpose(2, 3) / 8
    hidden = tynx.arange(b.shape[1]) > tynx.arange(a.shape[1])[:, None]
    y = (scores + tynx.where(hidden, -math.inf, 0.0)).softmax(-1) @ _heads(b)
    return y.transpose(1, 2).reshape(a.shape)


def _convolve(a, b, weight):
    kernel = tynx.stack([weight, weight.t(), -weight], 2)
    return F.conv1d(a.transpose(1, 2), kernel, stride=2, padding=1).relu().transpose(1, 2)


def _written(a, b, weight):
    copy = a.clone()
    copy[:, -1] = b[:, 0]
    return copy


# Each takes two tensors `[batch, some length, WIDTH]` and a weight, and gives another such tensor.
STEPS = (
    _attend,
    _convolve,
    _written,
    lambda a, b, w: tynx.cat([a, b], 1),
    lambda a, b, w: tynx.cat([a, b[:, -1:]], 1),
    lambda a, b, w: a[:, a.shape[1] // 2 :],
    lambda a, b, w: a[:, ::3],
    lambda a, b, w: a[:, :5],
    lambda a, b, w: a.flip(1),
    lambda a, b, w: F.gelu(a @ w + w[0]),
    lambda a, b, w: F.layer_norm(a + w[1], (WIDTH,), w[2], w[3]),
    lambda a, b, w: a * (a.square().mean(-1, keepdim=True) + 0.1).rsqrt() * w[4],
    lambda a, b, w: a - b.mean(1, keepdim=True),
    lambda a, b, w: a + b.amax((0, 1)),
    lambda a, b, w: a * b.sum(0, keepdim=True)[:, :1].tanh(),
    lambda a, b, w: a.softmax(1),
    lambda a, b, w: a.cumsum(1) / a.shape[1],
    lambda a, b, w: a + (tynx.arange(a.shape[1]) + b.shape[1]).float().sin()[:, None],
    lambda a, b, w: (a @ b.transpose(1, 2)).tanh() @ b / b.shape[1],
    lambda a, b, w: a.reshape(a.shape[0], WIDTH, -1).transpose(1, 2),
    lambda a, b, w: a[:, :1].expand(b.shape) + b,
    lambda a, b, w: a[:, tynx.arange(b.shape[1]) % a.shape[1]],
    lambda a, b, w: F.pad(a, (0, 0, 1, b.shape[1] % 3)),
    lambda a, b, w: F.max_pool1d(a.transpose(1, 2), 3, 2, 1).transpose(1, 2),
    lambda a, b, w: a.exp() if a.shape[1] > 3 and a is b else a.neg(),
)


def check(seed):
    """Compare with eager operations, and return how many traces the runs took."""
    generator = np.random.default_rng(seed)
    weight = drawn(generator, (WIDTH, WIDTH), 0) / 4

    def function(*inputs):
        choices, values = random.Random(seed), list(inputs)
        for _ in range(choices.choice((2, 4, 7))):
            a, b = choices.choice(values[-2:]), choices.choice(values)
            values.append(choices.choice(STEPS)(a, b, weight))
        return values[-2:]

    staged, earlier = Staged(function, [{0: "batch", 1: "m"}, {0: "batch", 1: "n"}]), []
    for _ in range(8):
        batch, lengths = int(generator.integers(1, 4)), generator.choice(SIZES, 2).tolist()
        share = generator.choice([0, 0, 0.002])
        inputs = [drawn(generator, (batch, length, WIDTH), share) for length in lengths]
        with tynx.no_grad():
            earlier += zip(staged(*inputs), [y.numpy() for y in function(*inputs)], strict=True)
    # Compared last, so that a later run which wrote to an earlier result is caught too.
    for got, expected in earlier:
        peak = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got.numpy(), expected, 1e-3, 2e-4 * peak, strict=True)
    return staged.trace_count


if __name__ == "__main__":
    seeds, traces, wrong = range(*map(int, sys.argv[1:3])), 0, {}
    for number in seeds:
        try:
            traces += check(number)
        except (AssertionError, RuntimeError, ValueError, TypeError, IndexError) as error:
            wrong[number] = " ".join(str(error).split())[:200]
    summary = f"{len(seeds)} graphs, {8 * len(seeds)} runs, {traces} traces, {len(wrong)} wrong"
    print(summary, *list(wrong.items())[:12], sep="\n")
