"""What other people's GPUs lack or do differently. `conftest.py` translates every kernel."""

import ast
import graphlib
import re
from pathlib import Path

import numpy as np
import pytest

import tynx
from support.wgpu_adapters import (
    EmulatedMatrices,
    apple,
    assert_conforms,
    one_node,
    run_node,
    translations,
    variant,
)
from tynx.backend import Graph, Node, Spec
from tynx_backend_wgpu import _backend, _native, tynx_backend
from tynx_backend_wgpu._backend import open_adapter
from tynx_backend_wgpu._kernels import matrices
from tynx_backend_wgpu._schedule import Kernels

RANDOM = np.random.default_rng(0)
# What each optional feature bears on.
FEATURES = {
    "float16": ("transfer", "cast", "take"),
    "float64": ("transfer", "arange", "full"),
    "timestamps": ("arange",),
    "matrix units": ("matmul",),
}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def lowest():
    """A device that wgpu itself holds to WebGPU's lowest limits, with no optional feature."""
    backend = open_adapter(0, without=FEATURES, lowest_limits=True, audited=True)
    assert backend.adapter[2:6] == (frozenset(), 128 << 20, 8, 16384)
    # With a real GPU's tiles and arithmetic, whatever it is.
    backend.adapter = backend.adapter._replace(kind="integrated")
    return backend


@pytest.mark.parametrize(
    "group",
    [
        "div",
        "where",
        "max",
        "argsort",
        "scatter",
        "adam_update",
        "attention",
        "recurrent",
        "graphs",
    ],
)
def test_the_kit_within_the_lowest_limits(lowest, group):
    assert_conforms(lowest, group)


@pytest.mark.parametrize("feature", FEATURES)
def test_the_kit_without_a_feature(feature):
    backend = open_adapter(0, without=[feature, *["matrix units"] * (feature == "float16")])
    assert feature not in backend.adapter.features
    assert_conforms(backend, *FEATURES[feature])
    executable, inputs = one_node(backend, "matmul", [normal(8, 8)] * 2, [(8, 8)])
    assert executable.profile(inputs)[0][2] > 0


def test_translation_refuses_what_an_api_lacks():
    wgsl = """@group(0) @binding(0) var<storage, read_write> x: TYPE;
        @compute @workgroup_size(1) fn main() { x += x; }"""
    assert "kernel void" in translations(wgsl.replace("TYPE", "f32"))["MSL"]
    for scalar, language in (("f64", "MSL"), ("f64", "HLSL for DXC"), ("f16", "HLSL for FXC")):
        with pytest.raises(ValueError, match=language):
            _native.translations(
                "enable f16;" * (scalar == "f16") + wgsl.replace("TYPE", scalar), [language]
            )


class PlannedError(Exception):
    """Planning is done, and carries the kernels out."""


def kernels_of(monkeypatch, backend, *node, **settings):
    def stop(self, launches):
        raise PlannedError(*(launch.wgsl for launch in launches))

    monkeypatch.setattr(Kernels, "get", stop)
    with pytest.raises(PlannedError) as planned:
        run_node(backend, *node, **settings)
    return planned.value.args


@pytest.mark.parametrize("api", ["Metal", "Vulkan"])
@pytest.mark.parametrize("primitive", ["matmul", "attention"])
def test_the_kernels_for_matrix_units_translate(primitive, api, monkeypatch):
    backend, x = apple(), normal(1, 2, 64, 64)
    if api == "Vulkan":
        backend.adapter = backend.adapter._replace(api=api, matrix_side=16, shared_bytes=49152)
    arrays, settings = ([x] * 2, {}) if primitive == "matmul" else ([x] * 3, {"scale": 1.0})
    made = kernels_of(monkeypatch, backend, primitive, arrays, [x.shape], "float16", **settings)
    [wgsl] = [kernel for kernel in made if "coopMultiplyAdd" in kernel]
    translated = translations(wgsl)
    if api == "Metal":
        assert "simdgroup_multiply_accumulate" in translated["MSL"]
        # naga passes a pointer to a vector on as it is, and Metal has no such load.
        assert not re.search(r"var<workgroup> \w+: array<vec", wgsl)


def test_matrix_units_that_fail_their_trial_are_found(monkeypatch):
    monkeypatch.setattr(matrices, "Matrices", EmulatedMatrices)
    assert _backend.matrix_units_work(apple())
    monkeypatch.setattr(EmulatedMatrices, "accumulate", lambda *_: "")
    assert not _backend.matrix_units_work(apple())


@pytest.mark.parametrize("primitive", ["eq", "lt", "le"])
def test_comparisons_do_not_trust_fast_math_with_nan(primitive, monkeypatch):
    """Fast math folds x == x to true, and may turn a < b into !(a >= b)."""
    get = Kernels.get

    def folding(self, launches):
        def fold(wgsl):
            for old, new in (
                ("==", "(!(A < B) & !(B < A))"),
                ("<", "!(A >= B)"),
                ("<=", "!(A > B)"),
            ):
                new = new.replace("A", r"\1").replace("B", r"\2")
                wgsl = re.sub(rf"\((v\d+)\) {old} \((v\d+)\)", new, wgsl)
            return wgsl

        folded = [launch._replace(wgsl=fold(launch.wgsl)) for launch in launches]
        assert folded != launches
        return get(self, folded)

    monkeypatch.setattr(Kernels, "get", folding)
    backend = variant()
    a, b = (backend.from_numpy(np.float32(x)) for x in ([np.nan, 1, np.nan], [1, np.nan, np.nan]))
    assert not backend.to_numpy(backend.run(primitive, [a, b], {})).any()


@pytest.mark.parametrize("wait", ["to_numpy", "synchronize"])
def test_work_that_the_driver_drops_in_silence_is_an_error(wait):
    backend = open_adapter(0, audited=True)
    x = backend.run("neg", [backend.from_numpy(np.float32([1, 2]))], {})
    assert backend.to_numpy(x).tolist() == [-1, -2]
    lost = backend.run("neg", [x], {})
    backend.device.abandon()
    later = backend.run("neg", [lost], {})
    with pytest.raises(RuntimeError, match="left work unfinished"):
        backend.to_numpy(later) if wait == "to_numpy" else backend.synchronize()
    with pytest.raises(RuntimeError, match="only a new process"):
        backend.run("neg", [x], {})


def submissions_of(backend, call):
    backend.synchronize()
    before = backend.device.submissions()
    return call(), backend.device.submissions() - before


def test_long_work_is_cut_up_for_the_watchdog():
    a, b = normal(512, 64), normal(64, 512)
    counts = []
    for rate in (1e12, 1e8):
        backend = variant(rate=rate)
        executable, inputs = one_node(backend, "matmul", [a, b], [(512, 512)])
        [result], count = submissions_of(backend, lambda e=executable, x=inputs: e.run(x, ()))
        np.testing.assert_allclose(backend.to_numpy(result), a @ b, atol=1e-4)
        assert len(executable.profile(inputs)) == 1
        counts.append(count)
    # 34 million operations take a third of a second at that rate.
    assert counts[0] == 1
    assert counts[1] >= 4


def test_a_long_profile_stays_within_metals_command_buffers():
    backend, count = variant(), 1100
    nodes = [Node("cumsum", (i,), (i + 1,), {"axis": 0}, "") for i in range(count)]
    graph = Graph([Spec((2,), "int32")] * (count + 1), [0], nodes, [count], {}, ())
    executable, inputs = backend.compile(graph), [backend.from_numpy(np.int32([1, 1]))]
    steps, submissions = submissions_of(backend, lambda: executable.profile(inputs))
    assert len(steps) == count
    assert submissions >= 2 * count / 256  # Each is followed by a read, which waits for it.


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tynx.arange(2**32 + 8, device="wgpu")[-2:] + x,
        lambda x: tynx.nn.functional.pad(x, (0, 2**32))[-2:] + x,
        lambda x: x.expand(2**32, 2).sum(),
    ],
    ids=["counted", "padded", "broadcast"],
)
def test_an_index_that_would_wrap_is_refused(function):
    with pytest.raises(MemoryError, match="more than a GPU can index"):
        tynx.compile(function)(tynx.tensor([1, 2], device="wgpu"))


def test_an_array_that_a_large_buffer_could_hold_is_refused_too():
    backend = variant(max_buffer_bytes=1 << 40)
    with pytest.raises(MemoryError, match="more than a GPU can index"):
        backend.run("full", [], {"shape": (2**32 + 4,), "value": 1, "dtype": "float32"})


def test_no_modules_import_each_other():
    package = Path(tynx_backend.__code__.co_filename).parent
    python = {}
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        python[path] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for target in (base / alias.name for alias in node.names):
                    found = (
                        target.with_suffix(".py"),
                        base.with_suffix(".py"),
                        base / "__init__.py",
                    )
                    python[path].add(next(p for p in found if p.exists()))
    sources = (Path(__file__).parents[2] / "tynx-backend-wgpu" / "src").glob("*.rs")
    rust = {path.stem: re.findall(r"crate::(\w+)", path.read_text("utf-8")) for path in sources}
    for imports in (python, rust):
        assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 10
