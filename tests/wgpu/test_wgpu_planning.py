"""Paths that only other adapters or larger arrays take, and what planning must achieve."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tynx
from support import small_models
from support.wgpu_adapters import assert_conforms, variant
from tynx.backend import Graph, Node, Spec
from tynx_backend_wgpu import tynx_backend
from tynx_backend_wgpu._eager import EagerBackend
from tynx_backend_wgpu._executable import Executable
from tynx_backend_wgpu._kernels import gemm, gemm_plain

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def on_gpu(array):
    return tynx.from_numpy(array).to("wgpu")


def test_a_dtype_that_the_adapter_lacks_is_refused_by_name():
    backend = variant(features=frozenset())
    assert "float64" not in backend.dtypes
    with pytest.raises(TypeError, match="no float64"):
        backend.from_numpy(np.ones(2))
    with pytest.raises(TypeError, match="no float64"):
        backend.run("cast", [backend.from_numpy(normal(2))], {"dtype": "float64"})


def test_the_arithmetic_of_real_gpus():
    assert_conforms(variant(kind="discrete", units=128), "div", "sqrt", "sum")


def product(backend, a, b, turned, precision="float32"):
    """a @ b by a compiled graph, with the operands that `turned` marks stored transposed."""
    buffers = [
        backend.run("permute", [backend.from_numpy(x.T.copy())], {"axes": (1, 0)})
        if t
        else backend.from_numpy(x)
        for x, t in zip((a, b), turned, strict=True)
    ]
    specs = [Spec(shape, "float32") for shape in (a.shape, b.shape, (len(a), b.shape[1]))]
    graph = Graph(specs, (0, 1), [Node("matmul", (0, 1), (2,), {}, "")], (2,), {}, (), precision)
    return backend.to_numpy(backend.compile(graph).run(buffers, ())[0])


@pytest.mark.parametrize("tile", gemm_plain.TILES, ids=str)
def test_every_tile(tile, monkeypatch):
    monkeypatch.setattr(gemm, "choose", lambda *_: (tile, 64))
    a, b = normal(148, 100), normal(100, 136)
    for turned in ((False, False), (True, True)):
        result = product(tynx_backend(None), a, b, turned)
        np.testing.assert_allclose(result, a.astype(float) @ b, atol=1e-4)


def test_each_precision_on_offer_rounds_only_the_operands():
    backend, a, b = tynx_backend(None), normal(200, 300), normal(300, 133)
    for precision in backend.precisions:
        expected = a.astype(precision).astype(float) @ b.astype(precision)
        for turned in ((False, False), (False, True), (True, False), (True, True)):
            np.testing.assert_allclose(
                product(backend, a, b, turned, precision), expected, atol=3e-4
            )


@pytest.mark.parametrize("has_bias", [False, True])
def test_projections_of_one_value_are_one_product(has_bias):
    nodes, weights = [], {"heads": np.array([60, -1, 4])}
    for i, width in enumerate((16, 8, 24)):
        weights |= {f"w{i}": normal(10, width)} | ({f"b{i}": normal(width)} if has_bias else {})
        nodes += [small_models.node("MatMul", f"x w{i}", f"p{i}")]
        nodes += [small_models.node("Add", f"b{i} p{i}", f"q{i}")] * has_bias
        nodes += [small_models.node("Reshape", f"{'pq'[has_bias]}{i} heads", f"y{i}")]
    outputs = {f"y{i}": [60, None, 4] for i in range(3)}
    proto, feed = (
        small_models.model(nodes, {"x": [60, 10]}, outputs, weights),
        {"x": normal(60, 10)},
    )
    session = tynx.Session(proto, backend="wgpu")
    small_models.assert_same(session.run(None, feed), small_models.ort_run(proto, feed))
    assert len(tynx.profiler.profile(session.run, None, feed, repeat=1).steps) == 1


@pytest.mark.parametrize("length", [70, 384, 1000, 4100])
def test_rows_that_threads_hold_and_rows_that_they_read_again(length):
    x = normal(40_000 // length + 1, length).astype(float)
    function = tynx.compile(lambda x: tynx.nn.functional.layer_norm(x, (length,)).log_softmax(1))
    y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    expected = y - np.log(np.exp(y).sum(1, keepdims=True))
    np.testing.assert_allclose(function(on_gpu(x.astype("f4"))).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("function", [lambda x: x.softmax(1), lambda x: x - x + 1, lambda x: x / x])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_value_that_cancels_itself_keeps_a_nan(function, dtype):
    x = on_gpu(np.array([[np.nan], [np.inf], [2]], dtype))
    np.testing.assert_array_equal(tynx.compile(function)(x).numpy(), [[np.nan], [np.nan], [1]])


def test_a_product_that_is_only_transposed_is_made_that_way():
    a, b, c = normal(9, 5), normal(5, 12), normal(12, 9)
    function, inputs = tynx.compile(lambda a, b, c: (a @ b).t() + c), list(map(on_gpu, (a, b, c)))
    np.testing.assert_allclose(function(*inputs).numpy(), (a @ b).T + c, atol=1e-5)
    assert len(tynx.profiler.profile(function, *inputs, repeat=1).steps) == 1


def test_arrays_beyond_one_row_of_workgroups_and_one_round_of_staging():
    array = np.arange(32768 * 256 + 1001, dtype=np.int32)
    x = on_gpu(array)
    np.testing.assert_array_equal((x + 1).numpy(), array + 1)
    np.testing.assert_array_equal(x[5:].numpy(), array[5:])
    assert x.sum().item() == array.sum(dtype=np.int64)
    assert x.argmax().item() == len(array) - 1


def test_long_sorts_sums_and_products():
    keys = RANDOM.integers(1000, size=70_001)
    order = on_gpu(keys).argsort(stable=True).numpy()
    np.testing.assert_array_equal(order, keys.argsort(kind="stable"))
    np.testing.assert_array_equal(on_gpu(keys).cumsum(0).numpy(), keys.cumsum())
    a, b = normal(4, 600_000), normal(600_000, 4)
    np.testing.assert_allclose((on_gpu(a) @ on_gpu(b)).numpy(), a.astype(float) @ b, atol=2e-2)


def test_very_many_updates_of_one_element_are_right_or_refused():
    count, backend = 200_000, tynx_backend(None)
    arrays = (np.zeros(9, np.int32), np.full(count, 3), np.ones(count, np.int32))
    try:
        result = backend.run(
            "scatter", list(map(backend.from_numpy, arrays)), {"axis": 0, "reduce": "add"}
        )
    except RuntimeError as error:
        assert "software adapter" in str(error)
        assert backend.adapter.kind == "software"
    else:
        assert backend.to_numpy(result).tolist() == [0, 0, 0, count, 0, 0, 0, 0, 0]


def test_sine_of_huge_angles():
    for dtype, reach in (("float32", 38), ("float64", 300)):
        if dtype in tynx_backend(None).dtypes:
            x = (10.0 ** RANDOM.uniform(-3, reach, 500)).astype(dtype)
            tolerance = 8 * np.finfo(dtype).eps
            np.testing.assert_allclose(
                on_gpu(x).sin().numpy(), np.sin(x.astype(float)), atol=tolerance
            )


def test_an_upload_does_not_overtake_work_that_reads_its_recycled_buffer():
    results = [on_gpu(np.full(8, i, np.float32)) * 2 for i in range(200)]
    assert [result[0].item() for result in results] == [2 * i for i in range(200)]


def test_threads_get_their_own_results_and_errors():
    table = on_gpu(np.arange(10, dtype=np.float32))

    def look_up(index):
        try:
            return (table.gather(0, tynx.tensor([index], device="wgpu")) * 2).item()
        except IndexError:
            return None

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(look_up, [i % 13 for i in range(130)]))
    assert results == [2 * (i % 13) if i % 13 < 10 else None for i in range(130)]


def test_a_layer_with_its_bias_activation_and_shortcut_is_one_kernel(monkeypatch):
    runs, run = [], Executable.run
    monkeypatch.setattr(
        Executable,
        "run",
        lambda self, inputs, donated: runs.append((self, [*inputs])) or run(self, inputs, donated),
    )
    layer, x = tynx.nn.Linear(48, 48), normal(64, 48)
    twin = copy.deepcopy(layer).to("wgpu")
    with tynx.no_grad():
        result = tynx.compile(lambda x: twin(x).relu() + x, fullgraph=True)(on_gpu(x))
        expected = layer(tynx.from_numpy(x)).relu().numpy() + x
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)
    executable, inputs = runs[-1]
    [(name, _, seconds, flops)] = executable.profile(inputs)
    assert (name.split()[0], seconds > 0, flops) == ("matmul", True, 2 * 64 * 48 * 48)


def test_training_moves_no_data_and_leaves_memory_flat(monkeypatch):
    backend = tynx_backend(None)
    model = tynx.nn.Sequential(tynx.nn.Linear(8, 8), tynx.nn.Tanh(), tynx.nn.Linear(8, 1)).to(
        "wgpu"
    )
    optimizer, data = tynx.optim.Adam(model.parameters()), on_gpu(normal(640, 8))

    @tynx.compile(fullgraph=True)
    def step(x):
        optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        loss.backward()
        optimizer.step()
        return loss

    def train(steps):
        for i in range(steps):
            loss = step(data[i % 10 * 64 :][:64])
        return loss

    first = train(20).item()
    reserved = backend.device.memory()[1]
    with monkeypatch.context() as patch:
        for name in ("from_numpy", "to_numpy"):
            patch.delattr(EagerBackend, name)
        last = train(500)
    assert last.item() < first / 10
    assert backend.device.memory()[1] == reserved


def test_sizes_that_never_recur_are_not_planned_and_one_that_does_is(monkeypatch):
    plans, plan = [], Executable.plan
    monkeypatch.setattr(
        Executable, "plan", lambda *call, **how: plans.append(call) or plan(*call, **how)
    )
    function = tynx.compile(lambda x, ids: x.cos().gather(0, ids).exp().sum(), fullgraph=True)

    def check(size):
        x, ids = normal(size), RANDOM.integers(size, size=size)
        result = function(on_gpu(x), on_gpu(ids)).item()
        assert result == pytest.approx(np.exp(np.cos(x.astype(float))[ids]).sum(), rel=1e-5)

    for size in range(10, 30):
        check(size)
    assert len(plans) == 4  # Two whole ones, and then a tape for each width of a sum's team.
    with pytest.raises(IndexError, match="29"):
        function(on_gpu(normal(29)), on_gpu(np.full(29, 29)))
    for _ in range(40):
        check(29)
    assert len(plans) == 5
