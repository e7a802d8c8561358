"""Weights that were trained in converted source go back into the ONNX file."""

import numpy as np
import onnx
import pytest

import tynx
from support.command_line import refusal, succeeds
from support.conversion_cases import CASES
from support.converted import assert_same, converted, run
from support.small_models import mlp, model, node, normal, ort_run
from tynx.onnx import load_converted

pytestmark = pytest.mark.filterwarnings("ignore:some weights of")


def disturb(module):
    """Change every weight and statistic by its own amount."""
    state = dict(module.named_parameters())
    state |= {name: x for name, x in module.named_buffers() if "running" in name}
    with tynx.no_grad():
        for seed, tensor in enumerate(state.values()):
            tensor.mul_(tynx.tensor(1 + 0.1 * np.tanh(normal(*tensor.shape, seed=seed))))
    return bool(state)


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_then_gives_what_the_source_does(name, tmp_path):
    proto, feeds = CASES[name]()
    module = converted("tynx", proto, tmp_path)
    has_weights, feed = disturb(module), feeds[0]
    load_converted(proto, module.state_dict()).save(tmp_path / "tuned.onnx")
    tuned = ort_run(tmp_path / "tuned.onnx", feed)
    assert_same(run("tynx", module, feed.values()), tuned, atol=1e-4)
    assert has_weights != all(map(np.array_equal, tuned, ort_run(proto, feed)))


def test_the_command_reads_a_file_of_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")
    module = converted("tynx", "model.onnx", "source")
    disturb(module)
    tynx.save(module.state_dict(), "trained.safetensors")
    words = ["convert", "model.onnx", "--to", "onnx", "-o", "tuned.onnx"]
    assert "go together" in refusal(*words)
    succeeds(*words, "--weights", "trained.safetensors")
    assert_same(run("tynx", module, [normal(2, 4)]), ort_run("tuned.onnx", {"x": normal(2, 4)}))


def test_weights_that_the_file_has_no_place_for_are_refused(tmp_path):
    state = converted("tynx", mlp(), tmp_path).state_dict()
    with pytest.raises(ValueError, match=r"lacks \[\] and also has \['extra'\]"):
        load_converted(mlp(), {**state, "extra": tynx.ones(1)})
    with pytest.raises(
        ValueError, match=r"'body.bias' has shape \[8\], got \[16\]|has shape \[8, 4"
    ):
        load_converted(mlp(width=8), state)

    table = {"table": np.arange(80)[::-1].copy()}
    nodes = [node("Gather", "x table", "y")]
    proto = model(nodes, {"x": [80]}, {"y": [80]}, table)
    state = converted("tynx", proto, tmp_path).state_dict()
    with pytest.raises(ValueError, match="holds it as a constant"):
        load_converted(proto, {key: value.flip(0) for key, value in state.items()})
