"""What a release stored still opens. `make_samples.py` wrote each folder here."""

import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tynx
from support.command_line import succeeds
from support.small_models import ort_run

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/outputs.npz"))
PICKLES = [
    folder / f"{name}.pickle" for folder in RELEASES for name in np.load(folder / "outputs.npz")
]


def images(folder):
    return np.load(folder / "data.npz")["x"][:4]


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_pickled_model_answers_as_it_did_and_trains(path):
    model = pickle.loads(path.read_bytes())
    result = model(tynx.tensor(images(path.parent)))
    expected = np.load(path.parent / "outputs.npz")[path.stem]
    np.testing.assert_allclose(result.detach().numpy(), expected, rtol=1e-4, atol=1e-5)
    result.sum().backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    assert trained and all(p.grad is not None for p in trained)


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
class TestARelease:
    def test_an_unpickled_model_saves(self, folder, tmp_path):
        pickle.loads((folder / "model.pickle").read_bytes()).save(tmp_path / "saved.onnx")
        (result,) = ort_run(str(tmp_path / "saved.onnx"), {"input": images(folder)})
        np.testing.assert_allclose(result, np.load(folder / "outputs.npz")["model"], atol=1e-5)

    def test_descriptions_and_errors_unpickle(self, folder):
        (info,), metadata, error = pickle.loads((folder / "facts.pickle").read_bytes())
        assert (info.name, info.shape) == ("input", ["batch", 1, 6, 6])
        assert metadata.producer_name == "tynx"
        assert type(error) is tynx.onnx.InvalidModelError

    def test_converted_source_runs(self, folder):
        model = runpy.run_path(str(folder / "converted/model.py"))["load"]()
        result = model(tynx.tensor(images(folder))).detach().numpy()
        np.testing.assert_allclose(result, np.load(folder / "outputs.npz")["model"], atol=1e-5)

    def test_an_unfinished_run_ends_as_the_unbroken_one_did(self, folder, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
        command = runpy.run_path(str(HERE / "make_samples.py"))["TUNE"]
        succeeds(*command, "--resume")
        resumed, unbroken = (onnx.load(f"{name}.onnx").graph for name in ("tuned", "unbroken"))
        for got, expected in zip(resumed.initializer, unbroken.initializer, strict=True):
            np.testing.assert_allclose(*map(numpy_helper.to_array, (got, expected)), atol=1e-4)
