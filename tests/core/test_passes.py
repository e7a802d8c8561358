"""What the graph passes leave, and that it computes what the pieces did."""

import math

import numpy as np
import pytest

import tynx
from tynx._capture.staged import Staged
from tynx._primitives.activation import softmax
from tynx._primitives.convolution import conv
from tynx._primitives.normalization import batch_norm


def primitives_of(function, *tensors):
    """The optimised graph's primitives, once its values and gradients have been checked."""
    staged = Staged(function)
    with tynx.no_grad():
        np.testing.assert_allclose(staged(*tensors).numpy(), function(*tensors).numpy(), atol=2e-5)
    inputs = [tensor.requires_grad_() for tensor in tensors]
    got, expected = (tynx.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (staged, function))
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-4)
    return [op.primitive.name for op in staged.capture(*tensors)[0].program.ops]


@pytest.fixture(autouse=True)
def seeded():
    tynx.manual_seed(0)


def normalised(x, axis=-1):
    centred = x - x.mean(axis, keepdim=True)
    return centred / ((centred**2).mean(axis, keepdim=True) + 1e-5).sqrt()


def test_identities_constants_repeats_and_dead_code_go():
    def function(x):
        x.exp()
        same = -(-(x * 1 + 0)).t().t().reshape(6).reshape(2, 3)
        return same.relu().relu() * (tynx.ones(3) * 2).sqrt() + x.relu()

    assert primitives_of(function, tynx.randn(2, 3)) == ["relu", "mul", "add"]


def test_log_softmax_is_recognised():
    def spelled_out(x, axis=1):
        return x - x.exp().sum(axis, keepdim=True).log()

    assert primitives_of(spelled_out, tynx.randn(2, 3, 4)) == ["log_softmax"]
    assert "log_softmax" not in primitives_of(lambda x: spelled_out(x, (0, 1)), tynx.randn(2, 3))


def test_layer_norm_is_recognised():
    x, weight, bias = tynx.randn(2, 3, 8), tynx.randn(8), tynx.randn(8)
    assert primitives_of(lambda x, w, b: normalised(x) * w + b, x, weight, bias) == ["layer_norm"]
    assert primitives_of(lambda x: normalised(x) + x, x) == ["layer_norm", "add"]


def test_look_alikes_of_layer_norm_are_left():
    def shares_its_mean(x):
        return normalised(x) + x.mean(-1, keepdim=True)

    assert "layer_norm" not in primitives_of(lambda x: normalised(x, 0), tynx.randn(4, 4))
    assert "layer_norm" not in primitives_of(shares_its_mean, tynx.randn(4, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * ((x / math.sqrt(2)).erf() + 1) * 0.5,
        lambda x: (0.5 * x) * (1 + (x * math.sqrt(0.5)).erf()),
        lambda x: 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    ],
)
def test_gelu_is_recognised_in_any_order(function):
    assert primitives_of(function, tynx.randn(5)) == ["gelu"]


def test_a_gelu_with_another_constant_is_left():
    assert "gelu" not in primitives_of(lambda x: x * ((x / 1.5).erf() + 1) * 0.5, tynx.randn(5))


def test_attention_is_recognised_and_its_mask_still_gets_a_gradient():
    def attend(q, k, v, mask):
        return softmax(mask + (q * 0.5) @ k.transpose(2, 3) / 3, axis=3) @ v

    tensors = [
        tynx.randn(2, 2, 3, 4),
        tynx.randn(2, 2, 5, 4),
        tynx.randn(2, 2, 5, 4),
        tynx.randn(5),
    ]
    assert primitives_of(attend, *tensors) == ["reshape", "attention"]


def test_attention_that_zeroes_its_nans_is_recognised_and_has_finite_gradients():
    def attend(q, k, v, mask):
        weights = softmax(q @ k.transpose(2, 3) + mask, axis=3)
        return tynx.where(weights != weights, 0.0, weights) @ v

    q, k, v = (tynx.randn(1, 2, 3, 4).requires_grad_() for _ in range(3))
    mask = tynx.tensor([[-math.inf] * 3, [0, -math.inf, -math.inf], [0, 0, 0]])
    staged = Staged(attend)
    y = staged(q, k, v, mask)
    assert "softmax" not in [
        op.primitive.name for op in staged.capture(q, k, v, mask)[0].program.ops
    ]
    np.testing.assert_allclose(
        y.detach().numpy(), attend(q, k, v, mask).detach().numpy(), atol=1e-5
    )
    sighted = attend(q[:, :, 1:], k, v, mask[1:])
    got, expected = (tynx.autograd.grad(each.sin().sum(), (q, k, v)) for each in (y, sighted))
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-5)


def test_batch_norm_folds_into_a_convolution_and_follows_its_weights():
    weight, mean, gain, offset = tynx.randn(3, 2, 3), tynx.randn(3), tynx.randn(3), tynx.randn(3)
    variance = tynx.rand(3) + 0.5
    window = {"strides": (1,), "pads_before": (1,), "pads_after": (1,), "dilations": (1,)}

    def block(x):
        y = conv(x, weight, groups=1, **window)
        return batch_norm(y, mean, variance, gain, offset, eps=1e-5)

    x = tynx.randn(2, 2, 5)
    compiled = tynx.compile(block, fullgraph=True)
    for _ in range(2):
        np.testing.assert_allclose(compiled(x).numpy(), block(x).numpy(), atol=1e-5)
        variance.mul_(3)
    assert compiled.graph_count == 1
    assert "batch_norm" not in primitives_of(block, x)


def test_values_derived_from_weights_are_shared_between_signatures():
    weight = tynx.randn(4, 4)
    staged = Staged(lambda x: x @ (weight * 2).t())
    staged(tynx.ones(1, 4)), staged(tynx.ones(2, 4))
    plans = [case.plan for case in staged._planned]
    assert [op.primitive.name for op in plans[0].main._program.ops] == ["matmul"]
    assert plans[0].derived.cached[1][0] is plans[1].derived.cached[1][0]
