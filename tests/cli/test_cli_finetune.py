import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from PIL import Image
from sklearn.datasets import load_digits

import tynx
from support.command_line import refusal, succeeds, tynx_command
from tynx import nn
from tynx._trainer.trainer import Trainer

DIGITS = load_digits()
IMAGES = (DIGITS.images[:, None] / 16).astype(np.float32)
KEPT = DIGITS.target < 3
X, Y = IMAGES[KEPT][:300], DIGITS.target[KEPT][:300]
UNSEEN_X, UNSEEN_Y = IMAGES[KEPT][300:], DIGITS.target[KEPT][300:]
NAMES = np.array(["zero", "one", "two"])
TUNE = ["finetune", "model.onnx", "data.npz", "-o", "tuned.onnx"]


def write_model(*ending, classes=7, batch=None, channels=1):
    tynx.manual_seed(1)
    layers = nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(216, 32), nn.Tanh(), nn.Linear(32, classes), *ending)
    for layer in (model[0], model[4]):  # So that the features vary as much as trained ones do.
        nn.init.kaiming_normal_(layer.weight)
    axes = {} if batch else {"input": {0: "batch"}}
    tynx.onnx.export(model, tynx.rand(batch or 2, channels, 8, 8), "model.onnx", dynamic_axes=axes)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model()
    np.savez("data.npz", x=X, y=Y)


def accuracy(inputs=UNSEEN_X, labels=UNSEEN_Y, batch=None):
    """By ONNX Runtime, on digits that the command never saw."""
    session = onnxruntime.InferenceSession("tuned.onnx")
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["labels"]))
    count = len(inputs) - len(inputs) % (batch or 1)
    parts = np.split(inputs[:count], count // (batch or count))
    scores = np.concatenate([session.run(None, {"input": part})[0] for part in parts])
    assert scores.shape[1] == len(classes)
    return (classes[scores.argmax(1)] == labels[:count].astype(str)).mean()


def weights(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def changed():
    before, after = weights("model.onnx"), weights("tuned.onnx")
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


def test_an_npz_gets_a_new_head_and_a_picture():
    source = Path("model.onnx").read_bytes()
    outcome = succeeds(*TUNE)
    assert "new head for 3 classes" in outcome.err and "epoch 5/5" in outcome.err
    assert "240 samples to train on and 60 held out" in outcome.err
    assert "validation accuracy" in outcome.out
    assert accuracy() > 0.9
    assert "1.running_mean" in changed()
    assert len(ElementTree.parse("tuned.curves.svg").findall("{*}circle")) == 4 * 5
    assert sorted(os.listdir()) == ["data.npz", "model.onnx", "tuned.curves.svg", "tuned.onnx"]
    assert Path("model.onnx").read_bytes() == source


def test_a_folder_of_images_for_a_colour_model():
    write_model(channels=3)
    for index, (image, label) in enumerate(zip(X, Y, strict=True)):
        Path("digits", NAMES[label]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((image[0] * 255).astype(np.uint8))
        picture.resize((16, 16), Image.Resampling.NEAREST).save(
            f"digits/{NAMES[label]}/{index}.png"
        )
    options = "--mean", "0.5", "--std", "0.1,0.2,0.3", "--plot", "curves.png"
    succeeds("finetune", "model.onnx", "digits", "-o", "tuned.onnx", *options)
    normalised = (UNSEEN_X - 0.5) / np.float32([0.1, 0.2, 0.3])[:, None, None]
    assert accuracy(normalised, NAMES[UNSEEN_Y]) > 0.9
    metadata = {entry.key: entry.value for entry in onnx.load("tuned.onnx").metadata_props}
    assert metadata["preprocessing"] == "RGB, 8x8, scaled to [0, 1], minus 0.5, over 0.1,0.2,0.3"
    with Image.open("curves.png") as picture:
        assert (213, 94, 0) in {colour for _, colour in picture.getcolors(1 << 16)}


@pytest.mark.parametrize(("column", "options"), [("label", []), ("digit", ["--label", "digit"])])
def test_a_csv_with_named_classes_first(column, options):
    rows = [[column, *(f"p{index}" for index in range(64))]]
    rows += [[NAMES[label], *map(str, image.flat)] for image, label in zip(X, Y, strict=True)]
    Path("data.csv").write_text("\n".join(map(";".join, rows)))
    succeeds("finetune", "model.onnx", "data.csv", "-o", "tuned.onnx", *options)
    assert accuracy(labels=NAMES[UNSEEN_Y]) > 0.9


def test_bytes_of_another_size_with_one_hot_labels():
    large = (X[:, 0] * 255).astype(np.uint8).repeat(2, 1).repeat(2, 2)
    np.savez("data.npz", images=large[..., None], labels=np.eye(3)[Y])
    assert "8x8, scaled to [0, 1]" in succeeds(*TUNE).err
    assert accuracy() > 0.9


def test_a_head_that_fits_is_kept_and_so_is_its_numbering():
    write_model(classes=6)
    np.savez("data.npz", x=X, y=Y * 2 + 1)
    assert "new head" not in succeeds(*TUNE).err
    assert accuracy(labels=UNSEEN_Y * 2 + 1) > 0.9


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()])
def test_a_model_that_gives_probabilities(ending):
    write_model(ending)
    loss = float(succeeds(*TUNE).out.partition("loss ")[2].partition(";")[0])
    # Probabilities taken for logits could not get below 0.55.
    assert loss < 0.3 and accuracy() > 0.9


@pytest.mark.parametrize("batch", [1, 7])
def test_a_fixed_batch(batch):
    write_model(batch=batch)
    succeeds(*TUNE, "--epochs", 3)
    assert accuracy(batch=None if batch == 1 else batch) > 0.9


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        (["--freeze"], set()),
        (["--freeze", "0", "1.*"], {"4.weight", "4.bias"}),
        (["--lora"], {"4.weight"}),
        (["--lora", "4", "--rank", 2], {"4.weight"}),
    ],
)
def test_only_what_is_asked_for_trains(options, trained):
    succeeds(*TUNE, "--lr", 0.05, "--epochs", 15, *options)
    assert changed() == trained | {"6.weight", "6.bias"}
    assert accuracy() > 0.85


def test_lora_over_a_quantised_model():
    quantization.quantize_dynamic("model.onnx", "model.onnx", op_types_to_quantize=["MatMul"])
    succeeds(*TUNE, "--lr", 0.02, "--lora")
    assert accuracy() > 0.85


@pytest.mark.parametrize("is_static", [False, True])
def test_a_quantised_model_trains_and_stays_quantised(is_static):
    if is_static:
        feeds = iter([{"input": X}])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static("model.onnx", "model.onnx", reader)
    else:
        quantization.quantize_dynamic("model.onnx", "model.onnx", op_types_to_quantize=["MatMul"])
    succeeds(*TUNE, "--quantized", "train")
    before, after = weights("model.onnx"), weights("tuned.onnx")
    (name,) = (name for name in before if before[name].size == 216 * 32)
    assert after[name].dtype == np.int8 and (after[name] != before[name]).mean() > 0.5
    assert accuracy() > 0.85


def test_a_run_resumed_after_ctrl_c_ends_as_an_unbroken_one(monkeypatch):
    succeeds(*TUNE)
    unbroken = Path("tuned.onnx").read_bytes()
    os.remove("tuned.onnx")
    step, steps = Trainer._step, []

    def interrupted(trainer, batch):
        steps.append(batch)
        if len(steps) == 20:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "_step", interrupted)
    outcome = tynx_command(*TUNE)
    assert outcome.status == 130 and "the same command resumes" in outcome.err
    assert not os.path.exists("tuned.onnx")
    assert "another lr" in refusal(*TUNE, "--quiet", "--lr", 0.5)
    resumed = succeeds(*TUNE).err
    assert "epoch 2/5" not in resumed and "epoch 3/5" in resumed
    assert Path("tuned.onnx").read_bytes() == unbroken
    assert not os.path.exists("tuned.onnx.run")


def test_the_input_is_replaced_only_when_asked():
    source = Path("model.onnx").read_bytes()
    os.symlink("model.onnx", "link.onnx")
    for output in ("model.onnx", "./model.onnx", "link.onnx"):
        assert "--overwrite" in refusal(*TUNE[:4], output)
    assert "is an input" in refusal(*TUNE[:4], "data.npz", "--overwrite")
    assert Path("model.onnx").read_bytes() == source
    succeeds(*TUNE[:4], "model.onnx", "--overwrite", "--epochs", 1, "--validation", 0)
    assert weights("model.onnx")["6.bias"].shape == (3,)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": X}, [], "expected labels called y"),
        ({"a": X, "b": X, "y": Y}, [], "expected the arrays ['input']"),
        ({"x": X, "y": Y[:-1]}, [], "for each of 299 labels"),
        ({"x": X, "y": Y * 0}, [], "2 classes or more"),
        ({"x": X, "y": Y + 0.5}, [], "expected classes as labels"),
        ({"x": X, "y": np.arange(300)}, [], "each class has one sample"),
        ({"x": X * np.nan, "y": Y}, [], "sample 0 of 'input' has a NaN"),
        ({"x": X.reshape(300, 64)[:, :50], "y": Y}, [], "takes samples of shape [1, 8, 8]"),
        ({"x": X, "y": Y}, ["--freeze", "nope"], "no parameter named 'nope'"),
        ({"x": X, "y": Y}, ["--lora", "nope"], "no linear weight matches 'nope'"),
        ({"x": X, "y": Y}, ["--logits", "nope"], "no output named 'nope'"),
        ({"x": X, "y": Y}, ["--image-size", "9"], "the model takes"),
        ({"x": X, "y": Y}, ["--mean", "1,2,3"], "--mean: expected 1 value"),
        ({"x": X, "y": Y}, ["--validation", "1"], "expected a fraction"),
        ({"x": X, "y": Y}, ["--plot", "a.jpg"], "expected an .svg or .png"),
        ({"x": X, "y": Y}, ["--resume"], "no interrupted run"),
        ({"x": X, "y": Y}, ["--lr", "1e38"], "lower the learning rate"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arrays, options, message):
    np.savez("data.npz", **arrays)
    assert message in refusal(*TUNE, "--quiet", *options)
    assert sorted(os.listdir()) == ["data.npz", "model.onnx"]


@pytest.mark.parametrize(
    ("data", "message"),
    [("absent", "does not exist"), ("model.onnx", "an .npz or a CSV"), (".", "each class")],
)
def test_data_of_another_kind(data, message):
    assert message in refusal("finetune", "model.onnx", data, "-o", "tuned.onnx")
