"""An activation joins its layer's step, however it is spelt, unless that changes its meaning."""

import numpy as np
import pytest

import tynx
from tynx.nn import functional as F

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return tynx.from_numpy(RANDOM.standard_normal(shape, np.float32))


def clip(x, low, high):
    """As ONNX's Clip is lowered."""
    return x.maximum(x.new_full((), low)).minimum(x.new_full((), high))


LAYERS = {
    "product": (lambda x, w: x @ w, normal(20, 9), normal(9, 70)),
    "pointwise": (F.conv2d, normal(1, 9, 5, 5), normal(20, 9, 1, 1)),
    "depthwise": (
        lambda x, w: F.conv2d(x, w, groups=20),
        normal(1, 20, 5, 11),
        normal(20, 1, 3, 3),
    ),
    "winograd": (F.conv2d, normal(1, 32, 30, 30), 0.2 * normal(32, 32, 3, 3)),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
        normal(1, 9, 5, 5),
        normal(9, 3, 2, 2),
    ),
}
JOINED = {
    "a clamp": lambda y: clip(y, -1, 2).relu(),
    "a hard sigmoid first": lambda y: clip(y * 0.2 + 0.5, 0, 1) * y,
    "divided last": lambda y: y * clip(y + 3, 0, 6) / 6,
    "scaled before the product": lambda y: y * (clip((3 + y).relu(), -1, 6) * (1 / 6)),
    "no bounds": lambda y: y * (y + 1),
}
APART = {
    "a negative scale": lambda y: y * (clip(y + 3, 0, 6) * -2),
    "a reciprocal": lambda y: y * (6 / clip(y + 3, 1, 6)),
    "a gate that is used again": lambda y: y * (gate := clip(y + 3, 0, 6)) + gate,
    "a sum with the gate": lambda y: y + clip(y + 3, 0, 6),
    "a third reader": lambda y: y * clip(y + 3, 0, 6) - y,
}


@pytest.mark.parametrize("name", JOINED | APART)
@pytest.mark.parametrize(("layer", "x", "weight"), LAYERS.values(), ids=LAYERS)
def test_an_activation_after_a_layer(layer, x, weight, name):
    activation = (JOINED | APART)[name]
    compiled = tynx.compile(lambda x: activation(layer(x, weight)), fullgraph=True)
    wanted = activation(layer(x.double(), weight.double()))
    np.testing.assert_allclose(compiled(x).numpy(), wanted.numpy(), rtol=1e-4, atol=5e-4)
    steps = [step for step in tynx.profiler.profile(compiled, x).steps if step.flops > 1]
    assert (len(steps) == 1) == (name in JOINED)


@pytest.mark.parametrize("activation", JOINED.values(), ids=JOINED)
def test_a_nan_comes_through(activation):
    compiled = tynx.compile(lambda x: activation(x @ tynx.ones(2, 3)), fullgraph=True)
    assert compiled(tynx.tensor([[np.nan, 1.0]])).isnan().all()
