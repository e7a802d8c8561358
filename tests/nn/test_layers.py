"""Layers: captured against eager, gradients against finite differences, and their state."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tynx
from support.expressions import (
    arrays_of,
    assert_same,
    evaluate,
    leaves,
    tensors_of,
    values_and_gradients,
    weighted_sum,
)
from support.layer_cases import LAYERS
from tynx import nn
from tynx._primitives.recurrent import recurrent


@pytest.mark.parametrize(("make", "call"), LAYERS)
def test_captured_equals_eager(make, call):
    tynx.manual_seed(0)
    eager = evaluate(tynx, make, {})
    captured = pickle.loads(pickle.dumps(eager))
    assert repr(captured) == repr(eager)
    inputs = tensors_of(tynx, arrays_of(call, "float32"))

    def run(layer):
        return leaves(
            values_and_gradients(tynx, call, {**inputs, "layer": layer}, layer.parameters())
        )

    compiled = tynx.compile(lambda: run(captured), fullgraph=True)
    for training in (True, True, False) if list(eager.buffers()) else (True,):
        captured.train(training)
        assert_same(compiled(), run(eager.train(training)), 2e-5, "result or gradient")
        assert_same(list(captured.buffers()), list(eager.buffers()), 1e-6, "buffer")


def has_smooth_parameters(case):
    return list(evaluate(tynx, case[0], {}).parameters()) and "padding_idx" not in case[0]


@pytest.mark.parametrize(("make", "call"), list(filter(has_smooth_parameters, LAYERS)))
def test_parameter_gradients_against_finite_differences(make, call):
    tynx.manual_seed(0)
    layer, inputs = evaluate(tynx, make, {}).double(), tensors_of(tynx, arrays_of(call, "float64"))
    start = nn.utils.parameters_to_vector(layer.parameters()).detach()
    direction = tynx.randn_like(start)

    def total(step):
        nn.utils.vector_to_parameters(start + direction * step, layer.parameters())
        return weighted_sum(tynx, leaves(evaluate(tynx, call, {**inputs, "layer": layer})))

    total(0).backward()
    slope = nn.utils.parameters_to_vector(p.grad for p in layer.parameters()) @ direction
    assert slope.item() == pytest.approx((total(1e-7) - total(-1e-7)).item() / 2e-7, 1e-5, 1e-6)


def test_batch_norm_tracks_statistics_only_in_training():
    layer, x = nn.BatchNorm1d(1), tynx.tensor([[1.0], [3.0]])
    assert layer(x).ravel().tolist() == pytest.approx([-1, 1], abs=1e-4)
    expected = pytest.approx([0.2, 1.1, 1])
    assert [buffer.item() for buffer in layer.buffers()] == expected
    assert layer.eval()(x)[0].item() == pytest.approx(0.8 / 1.1**0.5, abs=1e-4)
    assert [buffer.item() for buffer in layer.buffers()] == expected


def test_captured_dropout_draws_afresh_and_follows_its_settings():
    layer, x = nn.Dropout(0.25), tynx.ones(4000)
    step = tynx.compile(lambda: layer(x), fullgraph=True)
    first = step()
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert not first.equal(step())
    layer.p = 0.75
    assert (step() == 0).float().mean().item() == pytest.approx(0.75, abs=0.04)
    layer.eval()
    assert step().equal(x)


def test_threads_share_a_model_in_evaluation_mode():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.TransformerEncoderLayer(4, 2, 8), nn.GRU(4, 2))
    model, before = model.eval(), copy.deepcopy(model.state_dict())
    batches = list(tynx.randn(16, 5, 3, 4))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, batches))
    assert_same(leaves(results), leaves([model(x) for x in batches]), 1e-6, "result")
    assert_same(list(model.state_dict().values()), list(before.values()), 0, "state")


def test_channel_dropout_drops_whole_channels():
    kept = nn.Dropout2d()(tynx.ones(8, 8, 3, 3)).flatten(2)
    assert kept.amin(2).equal(kept.amax(2))
    assert kept.unique().tolist() == [0, 2]


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gru_that_resets_first(reverse):
    rng = np.random.default_rng(0)
    shapes = (4, 2, 3), (15, 3), (15, 5), (15,), (15,), (2, 5), (2, 5)
    x, w, u, b, c, h, _ = arrays = [rng.standard_normal(shape) for shape in shapes]
    tensors = [*map(tynx.from_numpy, arrays), tynx.tensor([4, 2])]
    got = recurrent.many(*tensors, cell="gru_reset_first", reverse=reverse)
    expected = np.zeros((4, 2, 5))
    for sample, length in enumerate((4, 2)):
        for step in range(length)[:: -1 if reverse else 1]:
            fed = w @ x[step, sample] + b + c
            reset, keep = np.split(1 / (1 + np.exp(-fed[:10] - u[:10] @ h[sample])), 2)
            candidate = np.tanh(fed[10:] + u[10:] @ (reset * h[sample]))
            expected[step, sample] = h[sample] = (1 - keep) * candidate + keep * h[sample]
    np.testing.assert_allclose(got[0].numpy(), expected, 1e-12)
    np.testing.assert_allclose(got[1].numpy(), h, 1e-12)


@pytest.mark.parametrize("shape", [(6, 3), (3, 2, 4)])
def test_orthogonal_initialisation(shape):
    weight = nn.init.orthogonal_(nn.Parameter(tynx.empty(shape)), gain=2).flatten(1)
    gram = weight.T @ weight if shape == (6, 3) else weight @ weight.T
    np.testing.assert_allclose(gram.numpy(), 4 * np.eye(3), atol=1e-5)


def test_clipping_inside_a_captured_step():
    weight = nn.Parameter(tynx.zeros(2))

    @tynx.compile(fullgraph=True)
    def step(slope):
        weight.grad = None
        (weight * slope).sum().backward()
        return nn.utils.clip_grad_norm_([weight], 1.0)

    for scale, clipped in ((0.1, [0.3, 0.4]), (10, [0.6, 0.8])):
        assert step(tynx.tensor([3.0, 4.0]) * scale).item() == pytest.approx(5 * scale)
        assert weight.grad.tolist() == pytest.approx(clipped)


def test_half_precision_layers_stay_close_to_float32():
    tynx.manual_seed(0)
    layers = nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.LayerNorm(6), nn.Softplus()
    model, x = nn.Sequential(*layers, nn.TransformerEncoderLayer(6, 2, 8, 0)), tynx.randn(5, 3, 8)
    for dtype, tolerance in ((tynx.float16, 0.02), (tynx.bfloat16, 0.15)):
        narrow = copy.deepcopy(model).to(dtype)
        result = narrow(x.to(dtype))
        result.square().sum().backward()
        assert {result.dtype, *(p.grad.dtype for p in narrow.parameters())} == {dtype}
        assert (result - model(x)).abs().max() < tolerance
