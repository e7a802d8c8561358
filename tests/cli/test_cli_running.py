import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tynx
from support.command_line import refusal, succeeds
from tynx import nn

IDS, EXTRA = np.array([[1, 2, 3], [4, 5, 6]]), np.linspace(0, 1, 8, dtype=np.float32).reshape(2, 4)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, ids, extra):
        scores = self.head(self.embed(ids).mean(1) + extra)
        return {"scores": scores, "file": scores.argmax(1)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    axes = {"ids": {0: "batch", 1: "length"}, "extra": {0: "batch"}}
    tynx.onnx.export(TwoWays(), (IDS, EXTRA), "two.onnx", dynamic_axes=axes)
    np.save("ids.npy", IDS)
    np.save("extra.npy", EXTRA)


def test_inspect():
    text = succeeds("inspect", "two.onnx", "--verbose").out
    for expected in ("[batch, length]", "Gemm", "51 values in 3 tensors", "Trainable: yes"):
        assert expected in text
    assert "head.bias" in text
    facts = json.loads(succeeds("inspect", "two.onnx", "--json").out)
    assert [(each["name"], each["dtype"], each["shape"]) for each in facts["inputs"]] == [
        ("ids", "int64", ["batch", "length"]),
        ("extra", "float32", ["batch", 4]),
    ]
    assert facts["operators"] == dict.fromkeys(["Gather", "ReduceMean", "Add", "Gemm", "ArgMax"], 1)
    assert (facts["parameters"], facts["trainable"], facts["unsupported"]) == (51, True, [])
    assert facts["trainability"]["outputs"]["file"] == []


def test_inspect_describes_a_model_that_cannot_run():
    model = onnx.load("two.onnx")
    model.graph.node[1].op_type, model.graph.node[1].domain = "Mystery", "acme"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "\x1b[2J"
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, "odd.onnx")
    facts = json.loads(succeeds("inspect", "odd.onnx", "--json").out)
    assert [each["op_type"] for each in facts["unsupported"]] == ["Mystery"]
    assert not facts["trainable"]
    text = succeeds("inspect", "odd.onnx").out
    assert "is unknown" in text and "\x1b" not in text
    assert "Mystery" in refusal("run", "odd.onnx")


@pytest.mark.parametrize(
    "inputs",
    [
        ["ids.npy", "extra.npy"],
        ["extra=extra.npy", "-i", "ids.npy"],
        ["named.npz"],
        ["unnamed.npz", "--backend", "flex"],
    ],
)
def test_run_saves_what_onnx_runtime_computes(inputs):
    np.savez("named.npz", extra=EXTRA.astype(np.float64), ids=IDS.astype(np.int32))
    np.savez("unnamed.npz", IDS, EXTRA)
    assert "scores  float32  [2, 3]" in succeeds("run", "two.onnx", *inputs, "-o", "out.npz").out
    expected = onnxruntime.InferenceSession("two.onnx").run(None, {"ids": IDS, "extra": EXTRA})
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["scores"], expected[0], atol=1e-5)
        np.testing.assert_array_equal(saved["file"], expected[1])


def test_one_output_can_be_an_npy():
    tynx.onnx.export(tynx.tanh, EXTRA, "tanh.onnx")
    succeeds("run", "tanh.onnx", "extra.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), np.tanh(EXTRA), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ([], {"ids": [1, 16], "extra": [1, 4]}),
        (["--dim", "batch=5", "--dim", "length=2"], {"ids": [5, 2], "extra": [5, 4]}),
        (["--shape", "ids=3,7"], {"ids": [3, 7], "extra": [3, 4]}),
        (["ids.npy", "--random"], {"ids": [2, 3], "extra": [2, 4]}),
    ],
)
def test_bench_on_random_inputs(options, shapes):
    facts = json.loads(succeeds("bench", "two.onnx", *options, "--runs", 7, "--json").out)
    assert (facts["inputs"], facts["runs"]) == (shapes, 7)
    assert 0 < facts["min_ms"] <= facts["median_ms"] <= facts["max_ms"]


@pytest.mark.parametrize("command", [["run"], ["bench", "-n", 1]])
def test_profile(command):
    text = succeeds(*command, "two.onnx", "--profile", "--trace", "trace.json").out
    assert "GFLOP/s" in text and "matmul" in text
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inspect missing.onnx", "does not exist"),
        ("inspect ids.npy", "NumPy array"),
        ("bench .", "is a folder"),
        ("run two.onnx ids.npy", "no file gives the inputs ['extra']"),
        ("run two.onnx extra.npy ids.npy", "expected dtype int64, got float32"),
        ("run two.onnx ids.npy ids.npy", "expected shape"),
        ("run two.onnx ids.npy extra.npy ids.npy", "expected 2 inputs"),
        ("run two.onnx idz=ids.npy", "no input named 'idz'"),
        ("run two.onnx ids=ids.npy ids=ids.npy", "given twice"),
        ("run two.onnx nothing.npy", "does not exist"),
        ("run two.onnx two.onnx", "expected an .npy or .npz file"),
        ("run two.onnx pickled.npy", "cannot read 'pickled.npy'"),
        ("run two.onnx --dim width=3", "no dynamic size named 'width'"),
        ("run two.onnx --dim batch", "expected a name, = and a value"),
        ("run two.onnx --backend tpu", "tpu"),
        ("run two.onnx -o out.npy", "has 2 outputs"),
        ("run two.onnx -o two.onnx", "is an input"),
        ("run two.onnx -o no/out.npz", "folder does not exist"),
        ("bench two.onnx --runs 0", "expected a whole number of 1 or more"),
    ],
)
def test_bad_input_gets_one_line(words, message):
    np.save("pickled.npy", np.array([{}]))
    assert message in refusal(*words.split())


def test_help_imports_no_onnx():
    code = "import sys, tynx._cli; tynx._cli._parser(); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
