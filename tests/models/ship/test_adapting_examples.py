import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tynx
from benchmarks import models
from support.command_line import succeeds
from support.exporting import operators

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, *arguments):
    finished = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, timeout=900
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def error_and_accuracy(output):
    return float(re.search(r"relative error: (\S+)", output)[1]), float(output.split()[-1])


def export_with_pytorch(target):
    import torch

    from benchmarks import torch_models

    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "logits": {0: "batch"}}
    names = {"input_names": ["image"], "output_names": ["logits"]}
    example = (torch.randn(2, 3, 64, 64),)
    torch.onnx.export(
        torch_models.resnet18(), example, target, dynamic_axes=axes, dynamo=False, **names
    )


@pytest.fixture(scope="module")
def theirs():
    """As PyTorch exports it, with batch norm folded away."""
    return models.cached("resnet18-any-size", export_with_pytorch)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "resnet18.onnx"
    run("pretrained/resnet18.py", path)
    return path


def test_our_export_of_resnet18_agrees_with_pytorchs(ours, theirs):
    feed = {"image": np.random.default_rng(0).normal(size=(3, 3, 97, 80)).astype(np.float32)}
    a, b = (onnxruntime.InferenceSession(path).run(None, feed)[0] for path in (ours, theirs))
    assert np.linalg.norm(a - b) / np.linalg.norm(b) < 1e-4


def test_resnet18_learns_digits_from_python(ours, tmp_path):
    output = run("adapt_resnet18.py", ours, "--output", tmp_path / "tuned.onnx")
    error, accuracy = error_and_accuracy(output)
    assert error < 1e-4 and accuracy >= 0.95


@pytest.mark.parametrize("exporter", ["ours", "theirs"])
def test_resnet18_learns_digits_from_the_command_line(exporter, request, tmp_path):
    model = request.getfixturevalue(exporter)
    digits = load_digits()
    pictures = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images]
    train, held = train_test_split(range(len(pictures)), test_size=0.2, random_state=0)
    for index in train:
        folder = tmp_path / "digits" / str(digits.target[index])
        folder.mkdir(parents=True, exist_ok=True)
        pictures[index].save(folder / f"{index}.png")
    tuned = tmp_path / "tuned.onnx"
    succeeds("finetune", model, tmp_path / "digits", "-o", tuned, "--image-size", 32)

    session = onnxruntime.InferenceSession(tuned)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == list("0123456789")
    resized = [pictures[i].convert("RGB").resize((32, 32), Image.Resampling.BILINEAR) for i in held]
    feed = {"image": np.stack(resized).transpose(0, 3, 1, 2) / np.float32(255)}
    (logits,) = session.run(None, feed)
    assert np.mean(logits.argmax(1) == digits.target[held]) >= 0.95
    assert np.linalg.norm(tynx.load(tuned).run(None, feed)[0] - logits) < 1e-4 * np.linalg.norm(
        logits
    )


@pytest.mark.parametrize("options", [[], ["--quantised"]])
def test_minilm_with_lora(options, tmp_path):
    path = tmp_path / "topics.onnx"
    error, accuracy = error_and_accuracy(run("lora_minilm.py", "--output", path, *options))
    assert error < 1e-4 and accuracy >= 0.8
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert not any("lora" in tensor.name for tensor in model.graph.initializer)
    assert (operators(model).count("LayerNormalization"), operators(model).count("Gelu")) == (13, 6)
    adapters = tynx.load(path.with_suffix(".safetensors"))["parameters"]
    assert len(adapters) == 6 * 2 * 2 + 2
    assert all(np.abs(value.numpy()).max() > 1e-3 for value in adapters.values())
