"""`tynx quantize`."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from support import tiny_language_models
from support.command_line import refusal, succeeds
from support.quantizable import distance, mlp, related, weight
from support.small_models import model, node, ort_run
from tynx.onnx import LanguageModel

DIGITS = Path(__file__).parents[2] / "examples/pretrained/mnist-8x8.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp()[0], "mlp.onnx")


def figures(printed, row):
    return list(map(float, re.findall(r"[\d.]+", re.search(rf"{row} (.*)", printed)[1])))


def test_unlabelled_photos_calibrate_and_the_report_is_true():
    shutil.copy(DIGITS, "digits.onnx")
    Path("photos").mkdir()
    pixels = (load_digits().images[:60] * 255 / 16).astype(np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{index:02}.png")
    outcome = succeeds("quantize", "digits.onnx", "-o", "small.onnx", "--data", "photos")
    assert "measuring ranges: 48/48" in outcome.err and "rounding weights" in outcome.err
    assert "12 inputs that calibration did not see" in outcome.out

    sizes = [Path(name).stat().st_size / 1e3 for name in ("digits.onnx", "small.onnx")]
    assert figures(outcome.out, "size") == pytest.approx(sizes, abs=0.051)
    assert all(time > 0 for time in figures(outcome.out, "time"))
    feed = {"image": (pixels[::5, None] / 255).astype(np.float32)}
    error = distance(*(ort_run(name, feed)[0] for name in ("small.onnx", "digits.onnx")))
    assert figures(outcome.out, r"error of \w+") == pytest.approx([0, 100 * error], rel=0.1)
    assert error < 0.03


@pytest.mark.parametrize("to", ["int8-dynamic", "int4", "float16"])
def test_other_formats_need_no_data(to):
    outcome = succeeds("quantize", "mlp.onnx", "-o", "small.onnx", "--to", to, "--quiet")
    before, after = figures(outcome.out, "size")
    assert after < 0.55 * before and not outcome.err
    assert "on a random input" in outcome.out and 0 < figures(outcome.out, "error of y")[1] < 25


def test_a_table_calibrates_and_layers_in_float_are_named():
    np.savetxt("rows.csv", related(0, 10, 70), delimiter=",")
    words = ["mlp.onnx", "-o", "small.onnx", "--data", "rows.csv", "--keep-float", "second"]
    printed = succeeds("quantize", *words).out
    assert "Computed in float: second" in printed and "calibration also used" in printed


def test_external_data_counts_towards_the_size():
    onnx.save(mlp()[0], "split.onnx", save_as_external_data=True)
    printed = succeeds("quantize", "split.onnx", "-o", "small.onnx", "--to", "int4").out
    assert figures(printed, "size")[0] == pytest.approx(Path("mlp.onnx").stat().st_size / 1e3, 0.01)


def test_a_model_that_random_inputs_cannot_run_is_still_quantised():
    nodes = [node("MatMul", "x w", "y")]
    onnx.save(model(nodes, {"x": [1, "n"]}, "y", {"w": weight(64, 64)}), "open.onnx")
    printed = succeeds("quantize", "open.onnx", "-o", "small.onnx", "--to", "int4").out
    assert "Give --data for time and error" in printed
    assert ort_run("small.onnx", {"x": related(0, 1, 64)})[0].shape == (1, 64)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "int8 needs calibration data: give --data"),
        (["--data", "absent"], "does not exist"),
        (["--data", "narrow.npy"], "70"),
        (["--data", "narrow.npy", "--to", "int4"], "70"),
        (["--data", "small.onnx"], "is an input of this command"),
        (["--to", "int4", "-o", "mlp.onnx"], "is the model itself"),
        (["--to", "int4", "-o", "absent/small.onnx"], "folder does not exist"),
        (["--to", "int2"], "invalid choice"),
    ],
)
def test_a_refusal_is_one_line_and_changes_no_file(words, message):
    np.save("narrow.npy", related(0, 4, 69))
    Path("small.onnx").write_bytes(b"precious")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refusal("quantize", "mlp.onnx", "-o", "small.onnx", *words)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("form", ["genai", "merged", "two files", "no cache"])
def test_a_language_models_folder_gives_a_folder(form):
    if form == "genai":
        tiny_language_models.genai_folder(Path("float"))
    else:
        tiny_language_models.optimum_folder(Path("float"), form)
    tiny_language_models.add_tokenizer(Path("float"))
    Path("text.txt").write_text("the cat sat on the mat " * 8)
    assert "absent.txt" in refusal("quantize", "float", "-o", "small", "--data", "absent.txt")
    assert not Path("small").exists()
    printed = succeeds("quantize", "float", "-o", "small", "--data", "text.txt").out
    assert 0 < figures(printed, "error of logits")[1] < 10 and "present" not in printed
    exact, small = map(LanguageModel, ["float", "small"])
    ids = exact.encode("the cat sat")
    assert (
        small.encode("the cat sat") == ids
        and len(list(small.generate(ids, 3, stop_tokens=()))) == 3
    )
    assert distance(small([ids]).numpy(), exact([ids]).numpy()) < 0.1
