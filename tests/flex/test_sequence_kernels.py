"""Recurrent layers, rankings, running sums, series and trees, against float64 and NumPy."""

import numpy as np
import pytest

import tynx
from tynx.extend import primitives

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "gru_reset_first": 3, "lstm": 4}
GATES |= {f"{kind}+{how}": n for kind, n in GATES.items() if n > 1 for how in ("relu", "hard")}


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    before = tynx.get_num_threads()
    tynx.set_num_threads(request.param)
    yield
    tynx.set_num_threads(before)


def layer_arrays(cell, steps, batch, size):
    random, rows = np.random.default_rng(0), GATES[cell] * size
    shapes = [(steps, batch, 5), (rows, 5), (rows, size), (rows,), (rows,), *[(batch, size)] * 2]
    return [random.normal(0, 0.7 / shape[-1] ** 0.5, shape) for shape in shapes]


def layer_loss(arrays, dtype, lengths, order=1, **settings):
    operands = [tynx.tensor(array, dtype, requires_grad=True) for array in arrays]
    results = primitives.recurrent.many(*operands, *map(tynx.tensor, lengths), **settings)
    loss = sum((result + 0.3).sin().sum() for result in results)
    if order == 2:
        loss = sum(g.cos().sum() for g in tynx.autograd.grad(loss, operands, create_graph=True))
    return loss, operands


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("cell", GATES)
def test_recurrent_gradients_agree_with_finite_differences(cell, order):
    arrays, random = layer_arrays(cell, 3, 2, 4), np.random.default_rng(1)
    for lengths, reverse in (([], False), ([np.array([2, 3])], True)):
        how = {"lengths": lengths, "order": order, "cell": cell, "reverse": reverse}
        gradients = tynx.autograd.grad(*layer_loss(arrays, "float64", **how))
        for index, gradient in enumerate(gradients):
            nudge = 1e-6 * random.normal(size=arrays[index].shape)
            above, below = (
                layer_loss([*arrays[:index], moved, *arrays[index + 1 :]], "float64", **how)[0]
                for moved in (arrays[index] + nudge, arrays[index] - nudge)
            )
            change = (above - below).item() / 2
            assert (gradient.numpy() * nudge).sum() == pytest.approx(change, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize(("batch", "size"), [(1, 3), (2, 330), (23, 70)])
@pytest.mark.parametrize("cell", GATES)
def test_the_recurrent_kernels_give_what_float64_does(cell, batch, size, threads):
    arrays = layer_arrays(cell, 6, batch, size)
    for lengths, reverse in (([], True), ([np.arange(batch) % 7], False)):
        results = []
        for dtype in ("float32", "float64"):
            loss, operands = layer_loss(arrays, dtype, lengths, cell=cell, reverse=reverse)
            with tynx.no_grad():
                given = *operands, *map(tynx.tensor, lengths)
                plain = primitives.recurrent.many(*given, cell=cell, reverse=reverse)
            results.append([loss.detach(), *plain, *tynx.autograd.grad(loss, operands)])
        for got, wanted in zip(*results, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_recurrent_layer_is_one_step_each_way():
    layer = tynx.nn.LSTM(4, 8)
    step = tynx.compile(lambda x: layer(x)[0].sum().backward())
    names = [each.name for each in tynx.profiler.profile(step, tynx.randn(50, 2, 4)).steps]
    assert names.count("recurrent_forward") == names.count("recurrent_backward") == 1
    assert len(names) < 40


@pytest.mark.parametrize("shape", [(70_000,), (9, 5000), (300, 7, 33)])
def test_sorting_and_running_sums(shape, threads):
    x = np.random.default_rng(0).integers(-900, 900, shape)
    for axis in range(len(shape)):
        for dtype in ("float32", "int32", "int64"):
            summed = primitives.cumsum(tynx.tensor(x, dtype), axis=axis)
            np.testing.assert_array_equal(summed, x.cumsum(axis))
        for sign, k in ((1, shape[axis]), (-1, 3), (1, 1), (-1, shape[axis] // 3)):
            order, settings = (
                (sign * x).argsort(axis, "stable"),
                {"axis": axis, "descending": sign < 0},
            )
            floats = tynx.tensor(x, "float32")
            np.testing.assert_array_equal(primitives.argsort(floats, **settings), order)
            first = primitives.top_k(floats, k=k, **settings)
            np.testing.assert_array_equal(first, order.take(range(k), axis))


@pytest.mark.parametrize("name", ["sin", "cos", "log", "log1p", "pow", "atan2"])
def test_series_are_as_exact_as_the_manual_says(name):
    random = np.random.default_rng(0)
    every_size = random.integers(0, 2**32, 50_001, np.uint32).view(np.float32)
    every_size[np.isnan(every_size)] = np.nan  # C lets a signalling one differ.
    near_roots = (np.arange(-3000, 3000) * np.pi / 2).astype(np.float32)
    odd = np.float32([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-42])
    x = np.concatenate([every_size, near_roots, odd, random.uniform(0, 3, 9999).astype("f")])
    operands = (
        [x, random.normal(0, 3, len(x)).round(1).astype("f")] if name in ("pow", "atan2") else [x]
    )
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(*(each.astype(float) for each in operands)).astype(np.float32)
    got = getattr(tynx, name)(*map(tynx.tensor, operands)).numpy()
    limit = 5e-7 if name in ("sin", "cos", "atan2") else 1.3e-7
    np.testing.assert_allclose(got, wanted, rtol=limit, atol=2e-45)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@pytest.mark.parametrize(
    ("node", "root"),
    [
        ([4, 0, 0], [0, 0]),
        ([0, 1, 0], [0, 0]),
        ([0, 0, -1], [0, 0]),
        ([0, 0, 0], [1, 0]),
        ([0, 0, 0], [0, 1]),
    ],
)
def test_a_tree_that_points_outside_its_tables_raises(node, root):
    tables = tynx.tensor([node], "int32"), tynx.tensor([np.nan]), tynx.tensor([root], "int32")
    for _ in range(3):
        with pytest.raises(IndexError):
            primitives.forest(tynx.ones(9, 2), *tables, tynx.ones(1, 1), depth=2, targets=1)


@pytest.mark.parametrize("shape", [(2, 16), (3, 300, 37), (2, 2, 1000, 16)])
def test_layer_norm_along_an_outer_axis(shape, threads):
    random = np.random.default_rng(0)
    stored = (random.normal(size=shape) + random.normal(0, 9, shape[-1])).astype(np.float32)
    weight, bias = random.normal(size=(2, shape[-2])).astype(np.float32)
    x = stored.swapaxes(-1, -2).astype(float)
    wanted = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1)
    operands = tynx.tensor(stored).transpose(-1, -2), tynx.tensor(weight), tynx.tensor(bias)
    got = primitives.layer_norm(*operands, eps=0.1)
    np.testing.assert_allclose(got, wanted * weight + bias, atol=2e-5)
