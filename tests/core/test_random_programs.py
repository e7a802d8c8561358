"""Seeded random programs, with views, writes, draws and gradients, agree captured and eager."""

import random
import warnings

import numpy as np
import pytest

import tynx

PURE = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a - b[1],
    lambda a, b: (a @ b).sin(),
    lambda a, b: a / (b * b + 1),
    lambda a, b: a.t(),
    lambda a, b: a.reshape(9).reshape(3, 3),
    lambda a, b: a.flip(0) * 1 + 0,
    lambda a, b: a.detach(),
    lambda a, b: a.clone(),
    lambda a, b: a.sigmoid() * b.mean(0),
    lambda a, b: a + tynx.rand(3, 3),
    lambda a, b: tynx.cat([a[:1], b[1:]]),
    lambda a, b: a[tynx.tensor([2, 0, 0])],
    lambda a, b: tynx.where(tynx.rand(3) > 0.5, a, b),
    lambda a, b: tynx.ones(3, 3).exp() * a,
]
WRITES = [
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.cos()),
    lambda a, b: a[1].copy_(b[:, 0]),
    lambda a, b: a.t()[::2].zero_(),
]


def make_program(seed, closures, breaks):
    def program(x, y):
        rng, values = random.Random(seed), [x, y, *closures]
        break_at = rng.randrange(14) if breaks else None
        for position in range(14):
            a, b = rng.choice(values), rng.choice(values)
            if position == break_at:
                x.sum().item()
            if rng.random() < 0.75:
                values.append(rng.choice(PURE)(a, b))
            else:
                with tynx.no_grad():
                    rng.choice(WRITES)(a, b)
        loss = sum((value * value).mean() for value in values[-4:]) + closures[0].sum()
        if seed % 2:
            loss.backward()
        return loss, values[-1] * 1

    return program


def outcomes(seed, wrap, breaks):
    tynx.manual_seed(seed)
    weight, state = tynx.randn(3, 3, requires_grad=True), tynx.randn(4, 3)
    function, seen = wrap(make_program(seed, [weight, state[1:]], breaks)), []
    for _ in range(3):
        x, y = tynx.randn(3, 3, requires_grad=True), tynx.randn(3, 6)[:, ::2]
        loss, last = function(x, y)
        if not seed % 2:
            loss.backward()
        everything = loss, last, x, y, weight, state, weight.grad, x.grad
        seen += [None if tensor is None else tensor.numpy().copy() for tensor in everything]
    return seen


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("seed", range(100))
def test_captured_equals_eager(seed, breaks):
    expected = outcomes(seed, lambda f: f, breaks)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tynx.CaptureWarning)
        got = outcomes(seed, tynx.compile(fullgraph=not breaks), breaks)
    for a, b in zip(got, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
