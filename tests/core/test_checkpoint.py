"""Recomputation changes what is kept, and nothing else."""

import gc
import weakref

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx._engine.backward import reachable
from tynx.utils.checkpoint import checkpoint, checkpoint_sequential


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def trained(call, mode):
    tynx.manual_seed(0)
    first = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(0.3)
    )
    second = nn.TransformerEncoderLayer(4, 2, 8)
    model = nn.ModuleList([first, second])
    optimizer = tynx.optim.SGD(model.parameters(), 0.1)

    def block(x, *, scale):
        inner = call(second, first(x).tanh())
        return {"parts": inner.chunk(2), "unused": inner.exp(), "scale": scale}

    def forward(x):
        found = call(block, x, scale=2)
        x.zero_()
        return (found["parts"][0] * found["parts"][1].sin()).mean() * found["scale"]

    forward = tynx.compile(forward, fullgraph=True) if mode == "forward" else forward

    def step(x):
        optimizer.zero_grad()
        loss = forward(x)
        if mode == "broken":
            loss.item()
        loss.backward()
        optimizer.step()

    step = tynx.compile(step, fullgraph=mode == "step") if mode in ("step", "broken") else step
    for _ in range(3):
        step(tynx.randn(6, 4))
    return [*model.state_dict().values(), tynx.get_rng_state()]


@pytest.mark.filterwarnings("ignore::tynx.CaptureWarning")
@pytest.mark.parametrize("mode", ["eager", "step", "forward", "broken"])
def test_training_is_unchanged(mode):
    for got, expected in zip(trained(checkpoint, mode), trained(plainly, "eager"), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_second_derivatives_and_a_gradient_that_bypasses_the_results():
    x, aside = tynx.tensor(0.5, requires_grad=True), []

    def cube(x):
        aside.append(x * x)
        return aside[-1] * x

    (slope,) = tynx.autograd.grad(checkpoint(cube, x), x, create_graph=True)
    assert (slope.item(), tynx.autograd.grad(slope, x)[0].item()) == (0.75, 3)
    checkpoint(cube, x)
    assert tynx.autograd.grad(aside[-1], x)[0].item() == 1


def kept(output):
    buffers = (buffer for node in reachable([output._node]) for buffer in node.saved or ())
    return len({id(buffer) for buffer in buffers if buffer is not None})


@pytest.mark.parametrize("compiled", [False, True])
def test_activations_are_not_kept(compiled):
    layers, x = [tynx.sin] * 12, tynx.ones(3, requires_grad=True)
    wrap = tynx.compile if compiled else lambda function: function
    whole, cut = (wrap(lambda x, n=n: checkpoint_sequential(layers, n, x))(x) for n in (1, 3))
    # The last segment's four, and in a compiled function each other one's input and its cosine.
    assert (kept(whole), kept(cut)) == (12, 8 if compiled else 4)
    np.testing.assert_allclose(*(tynx.autograd.grad(y.sum(), x)[0] for y in (whole, cut)), 1e-6)


def test_a_dropped_result_frees_the_block_at_once():
    layer = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    alive = weakref.ref(layer)
    gc.disable()
    try:
        checkpoint(layer, tynx.ones(2))
        del layer
        assert alive() is None
    finally:
        gc.enable()


def test_a_function_that_changes_is_refused():
    functions = iter([tynx.sin, tynx.cos])
    y = checkpoint(lambda x: next(functions)(x), tynx.ones((), requires_grad=True))
    with pytest.raises(RuntimeError, match="same operations"):
        y.backward()


@pytest.mark.parametrize("call", [plainly, checkpoint])
@pytest.mark.parametrize("accumulates", [False, True])
def test_only_a_step_that_recomputes_drops_the_gradients_that_it_replaces(call, accumulates):
    table = nn.Embedding(4, 2)

    @tynx.compile(fullgraph=True)
    def step(rows):
        if not accumulates:
            table.zero_grad()
        call(lambda: table(rows).sin()).sum().backward()

    for _ in range(3):
        step(tynx.tensor([1]))
    before = table.weight.grad
    expected = table.weight[1].cos() * (3 if accumulates else 1)
    np.testing.assert_allclose(before[1].numpy(), expected.detach().numpy(), 1e-6)
    with pytest.raises(IndexError):
        step(tynx.tensor([9]))
    assert table.weight.grad is (None if call is checkpoint and not accumulates else before)
