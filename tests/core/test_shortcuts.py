"""A call that goes straight to its kernel gives what the long way gives."""

import gc
import weakref

import pytest

import tynx
from support.expressions import arrays_of, assert_same, tensors_of, values_and_gradients
from support.tensor_cases import CAPTURABLE, IN_PLACE
from tynx._engine import plans
from tynx._engine.dispatch import Watcher
from tynx._engine.state import using


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_gives_the_same_bits(dtype):
    for expression in CAPTURABLE + IN_PLACE:

        def outcome(expression=expression):
            inputs = tensors_of(tynx, arrays_of(expression, dtype))
            values, gradients = values_and_gradients(tynx, expression, inputs)
            return values + gradients

        with using(autocast=Watcher()):
            expected = outcome()
        outcome()
        assert_same(outcome(), expected, 0, expression)


def test_calls_that_look_alike_are_told_apart():
    x, y = tynx.tensor([1, 5]), tynx.tensor([3, 2])
    for _ in range(3):
        assert [(x > x).tolist(), (x > y).tolist()] == [[False, False], [False, True]]
        assert [(x * 2).dtype, (x * 2.0).dtype] == ["int64", "float32"]
        assert [x[1].shape, x[True].shape, x[None].shape, x[()].shape] == [(), (1, 2), (1, 2), (2,)]
        assert [(1 / (x.float() * zero))[0].item() for zero in (0.0, -0.0)] == [tynx.inf, -tynx.inf]
        assert [(2 - x).tolist(), (x - 2).tolist()] == [[1, -3], [-1, 3]]
        with pytest.raises(IndexError):
            x[2]


def test_views_follow_writes_and_modes():
    for _ in range(3):
        x, weight = tynx.zeros(2, 2), tynx.ones((), requires_grad=True)
        corner = x.t()[1][0]
        x.add_(1)
        assert [(corner + 1).item(), corner.sqrt().item(), corner.sum().item()] == [2, 1, 1]
        corner.add_(weight * 3)
        assert x.tolist() == [[1, 4], [1, 1]]
        assert tynx.autograd.grad(x.sum(), weight)[0] == 3
        with tynx.no_grad():
            assert not any(y.requires_grad for y in (x * 2, x.relu(), x[0], x.sum(0)))


def test_the_tables_are_bounded_and_keep_no_tensor():
    x, index = tynx.zeros(3000), tynx.tensor(1)
    for start in range(3000):
        x[start:]
    assert len(plans._plans) <= plans._LIMIT
    assert x[index:].shape == (2999,)
    assert x.narrow(0, index, 2).shape == (2,)
    alive = weakref.ref(index)
    del index
    gc.collect()
    assert alive() is None
