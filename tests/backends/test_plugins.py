"""Plugins that are broken, and installations that are small, each in a fresh interpreter."""

import ast
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tynx_backend_numpy
from support import small_models
from support.environments import Environment

_WORKING = """
    from tynx.backend import hookimpl
    from tynx_backend_numpy import NumpyBackend

    class Mine(NumpyBackend):
        contract_version = {version}

    @hookimpl
    def tynx_backend({arguments}):
        return Mine()
"""

# The entry point's name, the module's source, and what the reason must say.
BROKEN = {
    "missing_library": ("importer", "import libnothing", "No module named 'libnothing'"),
    "exits": ("quitter", "raise SystemExit('no licence')", "no licence"),
    "bad_signature": ("odd", _WORKING.format(version=1, arguments="colour"), "colour"),
    "other_contract": ("future", _WORKING.format(version=2, arguments="index"), "version 2"),
}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    environment = Environment(
        tmp_path_factory.mktemp("site"), "tynx_backend_flex", "tynx_backend_numpy"
    )
    for package, (name, source, _) in BROKEN.items():
        environment.add_plugin(package, name, source)
    environment.add_plugin("a_squatter", "flex", _WORKING.format(version=1, arguments="index"))
    environment.add_plugin("stranger", "mine", _WORKING.format(version=1, arguments="index"))
    return environment


def test_broken_plugins_break_nothing_else_and_say_why(crowded):
    names = [name for name, _, _ in BROKEN.values()]
    script = f"""
        import json, tynx
        reasons = {{}}
        for name in {names}:
            try:
                tynx.ones(1, device=name)
            except RuntimeError as error:
                reasons[name] = str(error)
        total = (tynx.ones(2) + tynx.ones(2, device="mine").to("cpu")).sum()
        owner = type(total.device._backend).__module__
        print(json.dumps([reasons, tynx.available_backends(), total.item(), owner]))
    """
    reasons, usable, total, owner = json.loads(crowded.run(script))
    for name, _, reason in BROKEN.values():
        assert name in reasons[name]
        assert reason in reasons[name]
    assert (usable[0], sorted(usable), total) == ("flex", ["flex", "mine", "numpy"], 4)
    assert owner.startswith("tynx_backend_flex")


def test_info_lists_the_facts_and_every_reason(crowded):
    report = crowded.run("import sys, tynx._cli; sys.exit(tynx._cli.main(['info']))")
    sections = report.split("\n\n")

    def about(distribution):
        return next(section for section in sections if f"({distribution} " in section)

    for package, (_, _, reason) in BROKEN.items():
        assert reason in about(package.replace("_", "-"))
    assert "already used by tynx-backend-flex" in about("a-squatter")
    for fact in ("default backend", "instruction set", "threads"):
        assert fact in about("tynx-backend-flex")
    assert np.__version__ in about("tynx-backend-numpy")


def test_the_variable_chooses_the_default(crowded):
    assert crowded.run("import tynx; print(tynx.ones(1).device)", TYNX_BACKEND="mine") == "mine\n"


_TRAIN = """
        optimizer = tynx.optim.Adam(model.parameters(), lr=0.05)

        @tynx.compile(fullgraph=True)
        def step(x):
            optimizer.zero_grad()
            loss = (model(x) - 1).pow(2).mean()
            loss.backward()
            optimizer.step()
            return loss

        losses = [step(x).item() for _ in range(60)]
        assert losses[-1] < losses[0] / 10, losses
        print(tynx.available_backends())
"""


def test_core_and_flex_alone_train_an_authored_model(tmp_path):
    script = """
        import importlib.util, tynx
        from tynx import nn
        for absent in ("onnx", "google", "tynx_onnx", "tynx_backend_wgpu"):
            assert importlib.util.find_spec(absent) is None, absent
        model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), tynx.randn(16, 4)
    """
    assert Environment(tmp_path, "tynx_backend_flex").run(script + _TRAIN) == "['flex']\n"


def test_an_onnx_model_runs_and_trains_on_the_example_backend_without_flex(tmp_path):
    environment, proto = (
        Environment(tmp_path, "tynx_backend_numpy", "tynx_onnx"),
        small_models.mlp(),
    )
    declared = proto.graph.input[0]
    x = small_models.normal(5, declared.type.tensor_type.shape.dim[1].dim_value)
    onnx.save(proto, tmp_path / "model.onnx")
    np.savez(tmp_path / "case.npz", x=x, y=small_models.ort_run(proto, {declared.name: x})[0])
    script = """
        import numpy as np, tynx
        case = np.load("case.npz")
        x = tynx.from_numpy(case["x"])
        np.testing.assert_allclose(tynx.Session("model.onnx")(x).numpy(), case["y"], atol=1e-5)
        model = tynx.load("model.onnx", trainable="auto")
    """
    assert environment.run(script + _TRAIN) == "['numpy']\n"


def test_the_example_backend_imports_only_the_public_contract():
    imported = set()
    for path in Path(tynx_backend_numpy.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    ours = {name for name in imported if name.startswith("tynx")}
    assert ours == {"tynx.backend.Settings", "tynx.backend.Spec", "tynx.backend.hookimpl"}
