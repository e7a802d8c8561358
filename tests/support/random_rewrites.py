"""Seeded random functions made of what the passes rewrite, and of near misses.

`python -m support.random_rewrites FIRST LAST` runs these seeds, and counts what was recognised.
"""

import math
import random
import sys
from collections import Counter

import numpy as np

import tynx
from tynx.extend import primitives
from tynx.extend.graph import Staged

SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0]
FUSED = ("layer_norm", "rms_norm", "gelu", "attention", "log_softmax")


class Draws:
    """Choices that repeat for a seed. Each operand that a function asks for becomes an input."""

    def __init__(self, seed, given=None):
        self.random, self.given, self.shapes = random.Random(seed), given, []

    def pick(self, *options):
        return self.random.choice(options)

    def usually(self, usual, *others):
        return self.pick(*others) if self.random.random() < 0.12 else usual

    def operand(self, *shape):
        self.shapes.append(shape)
        return tynx.ones(shape) if self.given is None else self.given[len(self.shapes) - 1]

    def number(self, value):
        """A constant of one element, which now and then has axes."""
        return tynx.full(self.usually((), (1,), (1,) * 5), value)

    def swapped(self, operation, a, b):
        return operation(*self.pick((a, b), (b, a)))


def norm(draw):
    width = draw.pick(1, 3, 8, 19, 40)
    x = draw.operand(*draw.pick((), (2,), (2, 3), (width,)), width)

    def mean(y):
        return y.mean(draw.usually(-1, 0), keepdim=True)

    centred = draw.pick(lambda: x - mean(x), lambda: x)()
    squares = draw.pick(lambda: centred * centred, lambda: centred ** draw.usually(2, 4))()
    total = draw.swapped(tynx.add, mean(squares), draw.number(draw.usually(1e-3, math.inf, -9.0)))
    y = draw.pick(
        lambda: centred / total.sqrt(),
        lambda: draw.swapped(tynx.mul, centred, 1 / total.sqrt()),
        lambda: draw.swapped(tynx.mul, centred, total**-0.5),
    )()
    for operation in draw.pick((), (tynx.mul,), (tynx.add,), *[(tynx.mul, tynx.add)] * 3):
        size = draw.pick(1, 4) if y.shape[-1] == 1 else y.shape[-1]
        shape = draw.usually((size,), (1,), (1, size), (2, 1, 1, size))
        y = draw.swapped(operation, y, draw.operand(*shape))
    return [y, *draw.usually([], [centred], [total])]


def gelu(draw):
    x = draw.operand(*draw.pick((), (5,), (3, 17)))
    if draw.pick(True, False):
        curve = (x / draw.number(draw.usually(math.sqrt(2), 1.5, math.inf))).erf()
    else:
        cube = draw.pick(lambda: x**3, lambda: x * x * x)() * draw.number(0.044715)
        curve = ((x + cube) * draw.number(math.sqrt(2 / math.pi))).tanh()
    factors = [draw.usually(x, -x), curve + draw.number(1.0), draw.number(draw.usually(0.5, 2.0))]
    draw.random.shuffle(factors)
    return [factors[0] * factors[1] * factors[2], *draw.usually([], [curve])]


def attention(draw):
    m, n, d = draw.pick(1, 3, 20), draw.pick(1, 5, 70), draw.pick(2, 16)
    q, k = draw.operand(2, 2, m, d), draw.operand(2, draw.usually(2, 1), d, n)
    v = draw.operand(draw.usually(2, 1), 2, n, draw.pick(d, 3))

    def scaled(y):
        number = draw.number(draw.usually(0.5, -0.5, 0.0, math.inf, math.nan))
        return draw.pick(lambda: y, lambda: y * number, lambda: y / (4 * number))()

    scores = scaled(scaled(q) @ scaled(k))
    if draw.usually(True, False):
        mask = draw.operand(*draw.pick((), (n,), (m, 1), (m, n), (2, 1, 1, n), (2, 2, m, n)))
        # The log of a negative number is NaN, and here that of a small one is -inf.
        mask = draw.pick(lambda: mask, lambda: (mask + 1).relu().log(), lambda: (mask + 2).log())()
        scores = draw.swapped(tynx.add, scores, mask)
    rows = draw.pick(scores, scores, scores.flatten(draw.usually(0, 2), draw.usually(-2, -1)))
    weights = rows.softmax(draw.usually(-1, 0)).reshape(scores.shape)
    guard = draw.pick(lambda: None, weights.isnan, lambda: draw.operand(m, 1) > 0)()
    if guard is not None:
        weights = tynx.where(guard, draw.usually(0.0, 1.0), weights)
    return [weights @ v, *draw.usually([], [scores])]


def log_softmax(draw):
    x, axis = draw.operand(3, draw.pick(1, 3, 21)), draw.pick(0, 1)
    x = x - x.amax(axis, keepdim=True)
    return [x - x.exp().sum(draw.usually(axis, 1 - axis, (0, 1)), keepdim=True).log()]


def conv_batch_norm(draw):
    fixed, groups = np.random.default_rng(draw.random.getrandbits(32)), draw.pick(1, 4)

    def weight(*shape):
        return tynx.tensor(fixed.normal(size=shape), dtype=tynx.float32)

    x, bias = draw.operand(2, 4, 5, 5), draw.pick(None, weight(4))
    y = tynx.nn.functional.conv2d(x, weight(4, 4 // groups, 3, 3), bias, padding=1, groups=groups)
    live = tynx.tensor([0.0, 1, 1, 1])
    statistics = weight(4), weight(4).abs() * live, weight(4) * live.flip(0), weight(4)
    return [primitives.batch_norm(y, *statistics, eps=draw.usually(1e-2, 0.0))]


def identities(draw):
    """Exact operations, so that even the sign of a zero must survive."""
    x = draw.operand(*draw.pick((6,), (2, 3), (1, 6, 1)))
    steps = [
        lambda y: draw.swapped(tynx.add, y, draw.number(draw.pick(0.0, -0.0))),
        lambda y: y - draw.number(draw.pick(0.0, -0.0)),
        lambda y: draw.number(draw.pick(0.0, -0.0)) - y,
        lambda y: draw.swapped(tynx.mul, y, draw.number(draw.pick(1.0, 1.0, -1.0, 0.0, -0.0))),
        lambda y: y / draw.number(draw.pick(1.0, -1.0)),
        lambda y: 1 / y.sign().where(y != 0, y),
        lambda y: y.neg().neg(),
        lambda y: y.reshape(-1).reshape(y.shape[::-1]),
        lambda y: y.permute(draw.random.sample(range(y.ndim), y.ndim)),
        lambda y: tynx.cat([y[:0], y]),
        lambda y: y.flip(0)[:],
        lambda y: y.double().float(),
        lambda y: y.half().float(),
        lambda y: tynx.nn.functional.pad(y, draw.pick((0, 0), (1, -1)), value=draw.pick(0.0, -0.0)),
        tynx.neg,
        tynx.abs,
        tynx.floor,
        tynx.round,
    ]
    values = [x]
    for _ in range(8):
        values.append(draw.pick(*steps)(draw.pick(*values[-2:])))
    return values[-3:]


FAMILIES = (norm, gelu, attention, log_softmax, conv_batch_norm, identities)


def drawn(generator, shape, share):
    """Ordinary numbers, of which this share is special. Now and then a whole row is."""
    values = np.asarray(generator.normal(size=shape), np.float32)
    values = np.where(generator.random(shape) < share, generator.choice(SPECIALS, shape), values)
    if share and values.ndim and generator.random() < 0.4:
        values[tuple(generator.integers(size) for size in shape[:-1])] = generator.choice(SPECIALS)
    return tynx.tensor(values.astype(np.float32))


def check(family, seed):
    """Compare the simplified graph with eager operations, and return its primitives' names."""

    def function(*given):
        return family(Draws(seed, given))

    rehearsal, generator = Draws(seed), np.random.default_rng(seed)
    family(rehearsal)
    staged = Staged(function)
    for rarity in (0, 0.5, 0.5, 3):
        shares = [rarity / math.prod(s) * generator.integers(2) for s in rehearsal.shapes]
        inputs = [drawn(generator, *pair) for pair in zip(rehearsal.shapes, shares, strict=True)]
        with tynx.no_grad():
            pairs = list(zip(staged(*inputs), function(*inputs), strict=True))
        for got, expected in ((a.numpy(), b.numpy()) for a, b in pairs):
            tolerance = 0 if family is identities else 2e-4
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)
            if family is identities:
                zeros = expected == 0
                np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))
    return {op.primitive.name for op in staged.capture(*inputs)[0].program.ops}


if __name__ == "__main__":
    for each in FAMILIES:
        counts, wrong = Counter(), []
        for number in range(*map(int, sys.argv[1:3])):
            try:
                counts.update(["graphs", *check(each, number).intersection(FUSED)])
            except (AssertionError, RuntimeError):
                wrong.append(number)
        print(f"{each.__name__}: {dict(counts)}, {len(wrong)} wrong {wrong[:12]}", flush=True)
