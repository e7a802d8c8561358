"""`install()` and `python -m tynx.ort`, with the real package present and without it."""

import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys

def whose(_=None):
    import onnxruntime
    return onnxruntime.InferenceSession.__module__.partition(".")[0]

if __name__ == "__main__":
    import onnxruntime, onnxruntime.backend, tynx.ort
    from onnxruntime.capi import _pybind_state, build_and_package_info
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, SessionOptions
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    assert onnxruntime is tynx.ort and SessionOptions is tynx.ort.SessionOptions
    assert _pybind_state.InvalidArgument is InvalidArgument
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert "tynx" in importlib.metadata.metadata("onnxruntime")["Summary"]
    assert importlib.util.find_spec("onnxruntime")
    assert not importlib.util.find_spec("onnxruntime.training")
    assert TypeHelper.ort_type_to_numpy_type("tensor(int64)").__name__ == "int64"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        has_tools = bool(importlib.util.find_spec("onnxruntime.quantization"))
        print(*pool.map(whose, [0]), *sys.argv[1:], has_tools)
    sys.exit(7)
"""


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, **options
    )


def without_onnx_runtime(folder):
    """An environment with every package of this one but that."""
    packages = Path(distribution("onnxruntime").locate_file(""))
    folder.mkdir()
    for entry in packages.iterdir():
        if not entry.name.startswith("onnxruntime"):
            (folder / entry.name).symlink_to(entry)
    paths = [str(folder) if Path(path) == packages else path for path in sys.path if path]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.parametrize("has_real", [True, False])
def test_a_script_and_its_workers_get_tynx(has_real, tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    flags, environment = (
        ([], None) if has_real else (["-S"], without_onnx_runtime(tmp_path / "site"))
    )
    result = python(*flags, "-m", "tynx.ort", tmp_path / "script.py", "--flag", env=environment)
    assert (result.returncode, result.stdout) == (7, f"tynx_onnx --flag {has_real}\n"), (
        result.stderr
    )


def test_the_real_packages_tools_still_import():
    result = python("-m", "tynx.ort", "-c", "from onnxruntime.quantization import quantize_dynamic")
    assert result.returncode == 0, result.stderr


def test_installing_late_warns():
    code = "import onnxruntime, tynx.ort; tynx.ort.install(); import onnxruntime as again"
    result = python("-c", f"{code}; print(again.__name__)")
    assert result.stdout == "tynx_onnx.ort\n" and "imported before" in result.stderr


def test_a_missing_script_is_named():
    result = python("-m", "tynx.ort", "absent.py")
    assert result.returncode == 2 and "'absent.py'" in result.stderr
