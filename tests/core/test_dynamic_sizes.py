import operator
import random

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx._capture.staged import Staged
from tynx._dim import SizeScope, same, size_max, size_min, substitute


@pytest.mark.parametrize("seed", range(20))
def test_an_expression_agrees_with_integers_wherever_its_guards_hold(seed):
    def program(a, b):
        rng, values = random.Random(seed), [a, b, 1, 2, 3]
        steps = [operator.add, operator.sub, operator.mul, size_min, size_max]
        steps += [
            lambda x, y: x // (y or 1),
            lambda x, y: x % (y or 1),
            lambda x, y: x if x < y else -y,
        ]
        for _ in range(8):
            values.append(rng.choice(steps)(rng.choice(values), rng.choice(values)))
        return tuple(values)

    scope = SizeScope()
    traced = program(scope.symbol(5), scope.symbol(7))
    assert scope.admits({"s0": 5, "s1": 7})
    for a in range(12):
        for b in range(12):
            if scope.admits(sizes := {"s0": a, "s1": b}):
                assert substitute(traced, sizes) == program(a, b)


@pytest.mark.parametrize("seed", range(40))
def test_nested_quotients_agree_with_integers_wherever_their_guards_hold(seed):
    def program(a, b):
        rng, values = random.Random(seed), [a, b]
        steps = [
            lambda x, y, n: (x + rng.randint(-5, 5)) // n,
            lambda x, y, n: (x - y) // n * n,
            lambda x, y, n: (n - x % n) % n,
            lambda x, y, n: x // -n + y,
            lambda x, y, n: size_max(x - y, n - 2),
            lambda x, y, n: x if x % n < rng.randint(0, n) else y,
        ]
        for _ in range(8):
            values.append(rng.choice(steps)(*rng.choices(values[-3:], k=2), rng.randint(2, 5)))
        return tuple(values)

    scope = SizeScope()
    traced = program(scope.symbol(25), scope.symbol(7))
    assert scope.admits({"s0": 25, "s1": 7})
    for a in range(30):
        for b in range(12):
            if scope.admits(sizes := {"s0": a, "s1": b}):
                assert substitute(traced, sizes) == program(a, b)


def test_padding_and_strides_keep_an_expression_short():
    scope = SizeScope()
    size = height = scope.symbol(300)
    for _ in range(30):
        size = (size_min(size + (7 - size % 7) % 7, size) + 1) // 2
    assert same(size, (height + 2**30 - 1) // 2**30) and not scope.guards


def test_an_expression_that_doubles_with_each_step_is_pinned():
    def program(size):
        for _ in range(60):
            size = size // 2 + size // 3 + 50
        return size

    scope = SizeScope()
    assert substitute(program(scope.symbol(900)), {"s0": 900}) == program(900)
    assert scope.admits({"s0": 900}) and sum(map(len, scope.guards)) < 100_000


def test_equal_expressions_need_no_guard():
    scope = SizeScope()
    a, b = scope.symbol(2), scope.symbol(7)
    assert same((a + 1) * b * 6 // 3, 2 * b + b * a * 2)
    assert a * b == b * a and a >= 0 and same(size_min(a, 2**63 - 1), a)
    assert not scope.guards


@pytest.mark.parametrize(
    "use", [range, float, hash, np.zeros, lambda n: [0] * n, lambda n: n**-0.5]
)
def test_using_a_size_as_a_plain_number_pins_it(use):
    scope = SizeScope()
    use(scope.symbol(3))
    assert scope.admits({"s0": 3}) and not scope.admits({"s0": 4})


def test_one_trace_serves_every_size():
    weight = tynx.randn(4, 6)

    def model(x):
        batch, length, _ = x.shape
        heads = (x @ weight).reshape(batch, length, 2, -1).transpose(1, 2)
        positions = tynx.arange(length).float().unsqueeze(1)
        return tynx.cat([heads[:, :, 1:], heads + positions], 2).mean(2), batch * length

    staged = Staged(model, [{0: "batch", 1: "length"}])
    for shape in [(2, 7, 4), (3, 11, 4), (1, 2, 4)]:
        x = tynx.randn(shape)
        (got, count), (expected, _) = staged(x), model(x)
        np.testing.assert_allclose(got.numpy(), expected.numpy(), atol=1e-5)
        assert count == shape[0] * shape[1]
    assert staged.trace_count == 1


def test_a_branch_on_a_size_is_traced_once_for_each_side():
    staged = Staged(lambda x: x * 2 if x.shape[0] > 3 else x + 5, [{0: "n"}])
    assert [staged(tynx.ones(n))[0].item() for n in (2, 5, 3, 9)] == [6, 2, 6, 2]
    assert staged.trace_count == 2


def test_reading_values_made_from_a_size_pins_it():
    staged = Staged(lambda x: x * tynx.arange(x.shape[0]).sum().item(), [{0: "n"}])
    assert [staged(tynx.ones(n))[0].item() for n in (3, 4)] == [3, 6]


def test_a_staged_function_hands_its_guards_to_an_outer_one():
    inner = Staged(lambda x: x * 2 if x.shape[0] > 3 else x + 5, [{0: "n"}])
    outer = Staged(lambda x: inner(x[1:]), [{0: "n"}])
    assert [outer(tynx.ones(n))[0].item() for n in (3, 6, 4, 9)] == [6, 2, 6, 2]
    assert outer.trace_count == 2


def test_a_staged_function_keeps_detach_and_its_writes_under_autograd():
    w, calls = nn.Parameter(tynx.tensor([3.0])), tynx.zeros(())

    def model(x):
        calls.add_(1)
        return x * w * w.detach()

    staged = Staged(model)
    staged(tynx.tensor([2.0])).backward()
    step = tynx.compile(lambda x: staged(x).backward(), fullgraph=True)
    step(tynx.tensor([1.0]))
    step(tynx.tensor([1.0]))
    assert (w.grad.item(), calls.item(), staged.trace_count) == (12, 3, 1)
