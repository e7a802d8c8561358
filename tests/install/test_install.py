"""The product as users get it: in fresh environments, from a clone, a git URL and `make dist`."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.pages import blocks_of

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "examples/pretrained/mnist-8x8.onnx"
AUTHORED_JOB = """
import tynx
tynx.manual_seed(0)
model = tynx.nn.Linear(3, 1)
optimizer = tynx.optim.SGD(model.parameters(), lr=0.1)
x = tynx.randn(64, 3)
for _ in range(100):
    optimizer.zero_grad()
    loss = (model(x) - x[:, :1]).pow(2).mean()
    loss.backward()
    optimizer.step()
assert loss.item() < 1e-4
for name, extra in (("Session", "tynx[onnx]"), ("distributions", "tynx[rl]")):
    try:
        getattr(tynx, name)
    except ImportError as error:
        assert extra in str(error), error
    else:
        raise AssertionError(name)
"""
OURS_ALWAYS = {"tynx", "tynx-core", "tynx-backend-flex"}


def run(*command, cwd=None, **variables):
    words = list(map(str, command))
    env = os.environ | variables
    result = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        self.python = self.scripts / "python"
        run(sys.executable, "-m", "venv", folder / "env")

    def install(self, *requirements, cwd=None):
        """Install, and give the names of the packages that this added."""
        report = self.folder / "report.json"
        run(self.python, "-m", "pip", "install", "--report", report, *requirements, cwd=cwd)
        added = json.loads(report.read_text())["install"]
        return {each["metadata"]["name"].lower().replace("_", "-") for each in added}

    def run_main_job(self):
        shutil.copy(MODEL, self.folder / "model.onnx")
        run(self.python, "-c", "\n".join(blocks_of(ROOT / "README.md")), cwd=self.folder)
        run(self.python, ROOT / "tests/install/wheel_job.py", "flex", cwd=self.folder)


@pytest.fixture
def fresh(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def dist():
    run("make", "dist", f"ARCHES={platform.machine()}", cwd=ROOT)
    return ROOT / "dist"


def test_from_a_clone(fresh):
    assert fresh.install(".[onnx]", cwd=ROOT) >= OURS_ALWAYS | {"tynx-onnx"}
    fresh.run_main_job()


def test_from_a_git_url(fresh):
    assert fresh.install(f"tynx[onnx] @ git+file://localhost{ROOT}") >= OURS_ALWAYS | {"tynx-onnx"}
    fresh.run_main_job()


def test_from_wheels_where_each_extra_brings_only_its_own(fresh, dist):
    def install(extra):
        # By file, since the name tynx means another project on PyPI.
        (meta,) = dist.glob("tynx-*.whl")
        return fresh.install("--find-links", dist, f"{meta}{extra}")

    fresh.install("numpy", "pluggy", "safetensors", "chardet", "importlib-metadata")
    assert install("") == OURS_ALWAYS
    run(fresh.python, "-c", AUTHORED_JOB, cwd=fresh.folder)
    shutil.copy(MODEL, fresh.folder / "model.onnx")
    there, on_the_device, back = blocks_of(ROOT / "docs/minimal-install.md")
    run(sys.executable, "-c", there, cwd=fresh.folder)
    run(fresh.python, "-c", f"import tynx\n{on_the_device}", cwd=fresh.folder)
    run(sys.executable, "-c", f"import tynx\n{back}", cwd=fresh.folder)
    assert (fresh.folder / "tuned.onnx").read_bytes() != MODEL.read_bytes()
    assert install("[rl]") - {"tynx"} == {"tynx-rl"}
    assert install("[wgpu]") - {"tynx"} == {"tynx-backend-wgpu"}
    assert install("[mpi]") - {"tynx"} == {"mpi4py"}
    assert {name for name in install("[onnx]") if name.startswith("tynx-")} == {"tynx-onnx"}
    fresh.run_main_job()
    assert "default backend" in run(fresh.scripts / "tynx", "info")
    assert fresh.install(ROOT / "examples/tynx-addon-example") == {"tynx-addon-example"}
    run(fresh.python, ROOT / "tests/install/addon_job.py", cwd=fresh.folder)
    printed = run(fresh.scripts / "tynx", "snake", "0.5", "--alpha", "2")
    assert printed == "x 0.5  snake 0.8540  slope 1.9093\n"


def test_wheels_are_small_and_carry_licences_and_types(dist):
    limits = {"tynx_backend_flex": 5e6, "tynx_backend_wgpu": 20e6}
    wheels = {path.name.split("-")[0]: path for path in dist.glob("*.whl")}
    assert wheels.keys() == {"tynx", "tynx_core", "tynx_onnx", "tynx_rl", *limits}
    for name, path in wheels.items():
        files = {Path(each).name for each in zipfile.ZipFile(path).namelist()}
        assert {"LICENSE-MIT", "LICENSE-APACHE"} <= files, name
        assert name == "tynx" or "py.typed" in files, name
        assert path.stat().st_size <= limits.get(name, 1e6), name
        assert name not in limits or "cp311-abi3" in path.name
        assert name not in limits or sys.platform != "linux" or "manylinux_2_28" in path.name


@pytest.mark.parametrize("package", ["flex", "wgpu"])
def test_a_native_source_distribution_builds(package, dist, tmp_path):
    # `make dist` has built each Python wheel from its source distribution already.
    (archive,) = dist.glob(f"tynx_backend_{package}-*.tar.gz")
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path, filter="data")
    source = tmp_path / archive.name.removesuffix(".tar.gz")
    for path in source.rglob("*.rs"):
        path.touch()  # The archive's times are old, so Cargo would reuse the checkout's build.
    run(
        sys.executable,
        "-m",
        "maturin",
        "build",
        "--release",
        "-i",
        sys.executable,
        "--out",
        tmp_path,
        cwd=source,
    )
    assert len(list(tmp_path.glob("*-abi3-*.whl"))) == 1
