import gc
import threading
import weakref

import numpy as np
import pytest

import tynx
from tynx.autograd import Function, grad


def leaf(*values):
    return tynx.tensor(list(values), requires_grad=True)


def test_gradients_accumulate_in_place():
    x = leaf(1.0, 2.0)
    (x * x).sum().backward()
    first = x.grad
    (x * 3).sum().backward()
    assert first.tolist() == [5, 7]


def test_two_leaves_get_separate_gradients():
    a, b = leaf(1.0), leaf(2.0)
    (a + b).backward()
    a.grad.zero_()
    assert b.grad.tolist() == [1]


def test_a_second_backward_needs_retain_graph():
    x = leaf(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.tolist() == [12]
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


def test_backward_explains_what_it_cannot_do():
    with pytest.raises(RuntimeError, match="requires grad"):
        tynx.ones(1).backward()
    with pytest.raises(RuntimeError, match=r"scalar output.*\(2,\)"):
        (leaf(1.0, 2.0) * 2).backward()
    with pytest.raises(RuntimeError, match="allow_unused"):
        grad(leaf(1.0) * 2, leaf(1.0))


def test_a_later_write_does_not_change_what_the_tape_saved():
    x, w = leaf(2.0), tynx.tensor([3.0])
    y = x * w
    w.mul_(10)
    y.backward()
    assert x.grad.tolist() == [3]


def test_gradient_flows_through_a_write_to_a_view_of_a_view():
    x, v = leaf(1.0, 2.0, 3.0, 4.0), leaf(5.0)
    y = x * 2
    row = y.reshape(2, 2)[1]
    y.reshape(2, 2)[1][0:1] = v * v
    assert row.tolist() == [25, 8]
    (y.sum() + row.sum()).backward()
    assert x.grad.tolist() == [2, 2, 0, 4]
    assert v.grad.tolist() == [20]


def test_a_leaf_changes_only_without_recording():
    w = leaf(1.0, 2.0)
    with pytest.raises(RuntimeError, match="leaf"):
        w[0].zero_()
    w.data.mul_(2)
    with tynx.no_grad():
        w[0].zero_()
    assert w.tolist() == [0, 4]
    assert w.is_leaf and w.requires_grad


def test_a_clone_is_its_own_place_on_the_tape():
    x = leaf(2.0)
    copy = x.clone()
    assert [g.item() for g in grad(copy * 3 + x * 4, [copy, x])] == [3, 7]


def test_hooks_and_retained_gradients():
    x = leaf(2.0)
    y = x * 3
    y.retain_grad()
    handle = x.register_hook(lambda gradient: gradient * 10)
    (y * y).backward(retain_graph=True)
    assert (y.grad.item(), x.grad.item()) == (12, 360)
    handle.remove()
    y.backward()
    assert x.grad.item() == 363


class ExpAndSign(Function):
    @staticmethod
    def forward(ctx, x, gain):
        y, sign = (x * gain).exp(), (x > 0).float()
        ctx.gain = gain
        ctx.save_for_backward(y)
        ctx.mark_non_differentiable(sign)
        return y, sign

    @staticmethod
    def backward(ctx, g, unused):
        return g * ctx.saved_tensors[0] * ctx.gain, None


def test_a_custom_function_has_first_and_second_derivatives():
    x = leaf(0.5)
    y, sign = ExpAndSign.apply(x, 2.0)
    (slope,) = grad(y, x, create_graph=True)
    assert not sign.requires_grad
    np.testing.assert_allclose([slope.item(), grad(slope, x)[0].item()], [2 * np.e, 4 * np.e], 1e-6)


def test_grad_mode_belongs_to_the_thread():
    seen = []
    with tynx.no_grad():
        thread = threading.Thread(target=lambda: seen.append((leaf(1.0) * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((leaf(1.0) * 2).requires_grad)
    assert seen == [True, False]


def test_frozen_factors_save_no_activation():
    x, frozen = leaf(1.0), tynx.ones(1)
    assert (x * frozen).grad_fn.saved == [None, frozen._cell.buffer, None]


def test_a_tape_of_100_000_operations_runs_and_is_freed():
    x = y = leaf(1.0)
    first = None
    for _ in range(100_000):
        y = y + 1
        first = first or weakref.ref(y.grad_fn)
    y.backward()
    assert x.grad.item() == 1
    gc.disable()
    try:
        del y
        assert first() is None
    finally:
        gc.enable()


def test_a_long_chain_of_views_follows_a_write():
    base = view = tynx.zeros(3001)
    for _ in range(3000):
        view = view[1:]
    view.add_(1)
    base.mul_(5)
    assert view.tolist() == [5]
