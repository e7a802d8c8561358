"""Real models through both Python targets, run where nothing else can be imported."""

import subprocess
import sys

import numpy as np
import pytest

import tynx
from benchmarks import models
from support.converted import model_inputs, relative_error
from support.small_models import ort_session

SCRIPT = """
import importlib, sys
target = sys.argv[1]
absent = ["onnx", "onnxruntime", "google.protobuf", "tynx_onnx", "ml_dtypes"]
absent += ["torch"] if target == "tynx" else ["tynx", "safetensors"]
sys.modules.update(dict.fromkeys(absent))
import model, numpy
lib, net = importlib.import_module(target), model.load()
for batch in sys.argv[2:]:
    inputs = {name: lib.from_numpy(x) for name, x in numpy.load(f"in{batch}.npz").items()}
    with lib.no_grad():
        numpy.save(f"out{batch}.npy", net(**inputs).numpy())
"""


@pytest.fixture(
    scope="module", params=["policy", "resnet18", "mobilenetv2", "minilm", "distilgpt2"]
)
def reference(request):
    path = models.path(request.param)
    session = ort_session(str(path))
    feeds = {batch: model_inputs(session, batch) for batch in (1, 3)}
    return path, {batch: (feed, session.run(None, feed)[0]) for batch, feed in feeds.items()}


@pytest.mark.parametrize("target", ["tynx", "torch"])
def test_matches_onnx_runtime_at_two_batch_sizes(reference, target, tmp_path):
    path, runs = reference
    written = tynx.onnx.convert(path, target, tmp_path)
    for batch, (feed, _) in runs.items():
        np.savez(tmp_path / f"in{batch}.npz", **feed)
    subprocess.run(
        [sys.executable, "-c", SCRIPT, target, *map(str, runs)], cwd=tmp_path, check=True
    )
    for batch, (_, expected) in runs.items():
        error = relative_error(np.load(tmp_path / f"out{batch}.npy"), expected)
        print(f"{path.parent.name} to {target}, batch {batch}: relative error {error:.1e}")
        assert error < 1e-4

    check = [
        sys.executable,
        "-m",
        "ruff",
        "format",
        "--isolated",
        "--no-cache",
        "--diff",
        "model.py",
    ]
    subprocess.run(check, cwd=tmp_path, check=True)
    for file in written:  # Pytest would keep gigabytes of these.
        file.unlink()
