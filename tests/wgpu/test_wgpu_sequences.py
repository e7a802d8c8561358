"""Attention in linear memory, and layers whose launches do not grow with the length."""

import numpy as np
import pytest

import tynx
from support.wgpu_adapters import one_node, run_node, variant
from tynx.extend.primitives import PRIMITIVES
from tynx_backend_wgpu import _adapter
from tynx_backend_wgpu._backend import open_adapter
from tynx_backend_wgpu._lowering import attention

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def weights(q, k, mask, scale):
    scores = q.astype(float) @ k.swapaxes(2, 3) * scale + mask
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    return scores / scores.sum(-1, keepdims=True)


def operands(rows, keys, depth, width):
    """The mask hides some keys, and rises so steeply that the sums must be scaled again."""
    mask = np.linspace(0, 30, keys, dtype=np.float32) * RANDOM.uniform(-1, 1, (2, 1, rows, 1))
    mask[0, ..., : keys // 2] = -np.inf
    shapes = ((rows, depth), (keys, depth), (keys, width))
    return [*(normal(2, 2, *shape) for shape in shapes), mask.astype(np.float32)]


@pytest.mark.parametrize(
    "sizes", [(150, 70, 16, 12), (40, 64, 64, 64), (3, 600, 72, 20), (20, 30, 80, 80)], ids=str
)
def test_each_float32_kernel(sizes):
    q, k, v, mask = arrays = operands(*sizes)
    expected = weights(q, k, mask, 0.3) @ v
    [result] = run_node(variant(kind="discrete"), "attention", arrays, [expected.shape], scale=0.3)
    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_the_kernel_for_matrix_units(with_matrix_units):
    q, k, v, mask = arrays = operands(140, 75, 6, 20)
    rounded = [x.astype(np.float16) for x in (q, k, v)]
    expected = weights(*rounded[:2], mask, 0.3) @ rounded[2]
    node = ("attention", arrays, [expected.shape], "float16")
    [result] = run_node(with_matrix_units, *node, scale=0.3)
    np.testing.assert_allclose(result, expected, atol=2e-3)
    assert np.abs(result - weights(q, k, mask, 0.3) @ v).max() > 1e-4


def test_gradients_in_strips(monkeypatch):
    monkeypatch.setattr(attention, "_STRIP_ELEMENTS", 4 * 24 * 16)
    (q, k, v, mask), g = operands(40, 24, 8, 12), normal(2, 2, 40, 12)
    p = weights(q, k, mask, 0.3)
    dp = g @ v.swapaxes(2, 3)
    ds = 0.3 * p * (dp - (p * dp).sum(-1, keepdims=True))
    expected = [ds @ k, ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ g]
    node = ("attention_backward", [g, q, k, v, mask], [x.shape for x in expected])
    for result, wanted in zip(run_node(variant(), *node, scale=0.3), expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=3e-5)


@pytest.mark.parametrize("primitive", ["attention", "attention_backward"])
def test_the_scores_are_never_stored_whole(primitive, monkeypatch):
    monkeypatch.setattr(attention, "_STRIP_ELEMENTS", 1 << 17)
    backend, x = open_adapter(0), normal(1, 1, 2048, 4)
    operand_count, result_count = (3, 1) if primitive == "attention" else (4, 3)
    run_node(backend, primitive, [x] * operand_count, [x.shape] * result_count, scale=1.0)
    assert backend.device.memory()[1] < 4 * 2048 * 2048 / 4


def lstm(steps, size=6):
    shapes = [(steps, 2, 3), (4 * size, 3), (4 * size, size), (4 * size,), (4 * size,)]
    arrays = [0.4 * normal(*shape) for shape in (*shapes, (2, size), (2, size))]
    return (
        "recurrent",
        [*arrays, np.array([steps, steps - 3])],
        [(steps, 2, size), (2, size), (2, size)],
    )


def test_a_recurrent_layers_launches_do_not_grow_with_its_length():
    made = [one_node(variant(), *lstm(steps), cell="lstm", reverse=True) for steps in (8, 200)]
    short, long = (len(executable.profile(inputs)) for executable, inputs in made)
    assert short == long <= 6


def test_a_sequence_too_long_for_one_launch_is_taken_in_stretches(monkeypatch):
    monkeypatch.setattr(_adapter, "_SOFTWARE_TURNS", 100)
    node = lstm(10)
    expected = PRIMITIVES["recurrent"].many(
        *map(tynx.from_numpy, node[1]), cell="lstm", reverse=True
    )
    results = run_node(variant(kind="software"), *node, cell="lstm", reverse=True)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted.numpy(), atol=1e-5)


def test_top_k_of_a_vocabulary_takes_few_launches():
    x = normal(2, 50_257)
    function, logits = tynx.compile(lambda x: x.topk(40).indices), tynx.from_numpy(x).to("wgpu")
    np.testing.assert_array_equal(function(logits).numpy(), np.argsort(-x, kind="stable")[:, :40])
    assert len(tynx.profiler.profile(function, logits, repeat=1).steps) <= 8


def test_training_a_recurrent_layer_takes_as_many_launches_at_any_length():
    layer = tynx.nn.GRU(3, 6).to("wgpu")
    step = tynx.compile(lambda x: layer(x)[0].sum().backward(), fullgraph=True)
    inputs = [tynx.from_numpy(normal(steps, 2, 3)).to("wgpu") for steps in (12, 24)]
    short, long = (len(tynx.profiler.profile(step, x, repeat=1).steps) for x in inputs)
    assert short == long


def test_suppressing_many_boxes_takes_few_launches():
    corners = RANDOM.uniform(0, 20, (1, 700, 2))
    boxes = np.concatenate([corners, corners + RANDOM.uniform(1, 6, corners.shape)], 2)
    arrays, settings = (
        [boxes.astype(np.float32), normal(1, 2, 700)],
        {"overlap": 0.3, "floor": -1.0},
    )
    function = tynx.compile(lambda *x: PRIMITIVES["suppress_boxes"](*x, limit=400, **settings))
    expected = function(*map(tynx.from_numpy, arrays)).numpy()
    assert 100 < (expected[0, 0] >= 0).sum() < 400
    inputs = [tynx.from_numpy(x).to("wgpu") for x in arrays]
    np.testing.assert_array_equal(function(*inputs).numpy(), expected)
    assert len(tynx.profiler.profile(function, *inputs, repeat=1).steps) <= 5
