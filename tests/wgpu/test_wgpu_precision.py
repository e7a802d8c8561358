"""Narrow storage, and precision="float16": real with matrix units, and refused without."""

import numpy as np
import pytest

import tynx
from support import small_models
from support.mixed_precision import MixedPrecision
from support.wgpu_adapters import assert_conforms, one_node, run_node, variant
from tynx.backend import Graph, Node, Spec
from tynx_backend_wgpu import _schedule, tynx_backend
from tynx_backend_wgpu._backend import open_adapter
from tynx_backend_wgpu._kernels import gemm, gemm_half

X, WEIGHT = small_models.normal(200, 300), small_models.normal(300, 133)


def _by_session(backend):
    nodes = [small_models.node("MatMul", "x w", "y")]
    proto = small_models.model(nodes, {"x": [200, 300]}, {"y": [200, 133]}, {"w": WEIGHT})
    return tynx.Session(proto, backend=backend, precision="float16").run(None, {"x": X})[0]


def _by_compile(backend):
    operands = (tynx.from_numpy(x).to(backend) for x in (X, WEIGHT))
    return tynx.compile(tynx.matmul, precision="float16")(*operands).numpy()


def _by_backward(backend):
    x = tynx.zeros(200, 133, device=backend, requires_grad=True)
    weight, gradient = (tynx.from_numpy(a).to(backend) for a in (WEIGHT, X))
    tynx.compile(lambda x: x @ weight.T, precision="float16")(x).backward(gradient)
    return x.grad.numpy()


@pytest.mark.parametrize("backend", ["flex", "wgpu"])
@pytest.mark.parametrize("multiply", [_by_session, _by_compile, _by_backward])
def test_only_the_operands_are_rounded_or_else_it_is_refused(multiply, backend):
    if backend == "wgpu" and "matrix units" in tynx_backend(None).adapter.features:
        expected = X.astype(np.float16).astype(float) @ WEIGHT.astype(np.float16)
        assert np.abs(expected - X @ WEIGHT).max() > 3e-3
        np.testing.assert_allclose(multiply(backend), expected, atol=3e-4)
    else:
        with pytest.raises(ValueError, match=f"'{backend}' offers float32, got 'float16'"):
            multiply(backend)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 2), ("uint8", 1), ("int8", 1)])
def test_narrow_arrays_take_only_their_own_bytes(dtype, size):
    backend, array = open_adapter(0), (np.arange(1 << 16) % 251 - 100).astype(dtype)
    buffer = backend.from_numpy(array)
    assert backend.device.memory()[0] == size << 16
    part = backend.run("slice", [buffer], {"starts": (3,), "sizes": (6,), "steps": (1,)})
    np.testing.assert_array_equal(backend.to_numpy(part), array[3:9])
    doubled = backend.run("add", [buffer, buffer], {})
    np.testing.assert_array_equal(backend.to_numpy(doubled), array + array)
    if dtype == "float16":
        assert backend.device.memory()[0] == 4 << 16


def test_float32_written_into_widened_float16_keeps_its_digits():
    x = tynx.ones(4, dtype=tynx.float16, device="wgpu").float()
    x[1] = 1 + 2**-20
    assert x.tolist() == [1, 1 + 2**-20, 1, 1]


def test_what_only_products_read_is_stored_as_float16(with_matrix_units, monkeypatch):
    backend, sizes = with_matrix_units, []
    numbering = _schedule._number_slots
    monkeypatch.setattr(
        _schedule, "_number_slots", lambda *a: sizes.append(numbering(*a)[1]) or numbering(*a)
    )
    arrays = [small_models.normal(*shape) for shape in ((70, 24), (24, 96), (96, 20))]
    shapes = [*(x.shape for x in arrays), (70, 96), (70, 96), (70, 20)]
    wiring = [("matmul", (0, 1), (3,)), ("relu", (3,), (4,)), ("matmul", (4, 2), (5,))]
    nodes = [Node(*node, {}, "") for node in wiring]
    specs = [Spec(shape, "float32") for shape in shapes]
    graph = Graph(specs, (0, 1, 2), nodes, (5,), {}, (1, 2), "float16")
    [result] = backend.compile(graph).run(list(map(backend.from_numpy, arrays)), ())
    x, first, second = (x.astype(np.float16).astype(float) for x in arrays)
    expected = np.maximum(x @ first, 0).astype(np.float16) @ second
    np.testing.assert_allclose(backend.to_numpy(result), expected, atol=2e-2)
    # The hidden layer and both weights are there as float16, and not as float32.
    assert {2 * 70 * 96, 2 * 24 * 96, 2 * 96 * 20} <= set(sizes[-1])
    assert not {4 * 70 * 96, 4 * 24 * 96, 4 * 96 * 20} & set(sizes[-1])


def test_lines_of_an_odd_length_are_aligned_for_a_large_product(monkeypatch):
    monkeypatch.setattr(gemm, "_ALIGN_FROM", 16)
    a, b = small_models.normal(20, 37), small_models.normal(37, 23)
    executable, inputs = one_node(variant(), "matmul", [a, b], [(20, 23)])
    result = tynx_backend(None).to_numpy(executable.run(inputs, ())[0])
    np.testing.assert_allclose(result, a @ b, atol=1e-5)
    assert [step[0] for step in executable.profile(inputs)][:2] == ["align"] * 2


@pytest.mark.parametrize("layer", ["conv_quantized", "matmul_quantized"])
def test_layers_on_codes_are_exact_on_matrix_units(with_matrix_units, layer):
    assert_conforms(with_matrix_units, layer)


def test_every_tile_for_matrix_units(with_matrix_units, monkeypatch):
    a, b = (small_models.normal(*shape).astype(np.float16) for shape in ((300, 104), (104, 264)))
    for tile in gemm_half.tiles(with_matrix_units.adapter):
        monkeypatch.setattr(gemm, "choose", lambda *_, tile=tile: (tile, 2 * tile.depth))
        [result] = run_node(with_matrix_units, "matmul", [a, b], [(300, 264)])
        np.testing.assert_allclose(result, a.astype(float) @ b, rtol=1e-3, atol=1e-4)


class TestMixedPrecision(MixedPrecision):
    name = "wgpu"
