"""Which task some data is for, what its labels are called, and `evaluate` on any model."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

import tynx
from support.command_line import refusal, succeeds
from support.task_examples import answers, export, measured, recorded, tune, write, write_rows
from tynx import nn
from tynx_onnx._commands.arguments.data import add_data_options
from tynx_onnx._commands.data import read_feeds

X = np.random.default_rng(0).normal(size=(120, 3)).round(3).astype(np.float32)
IS_HIGH = X[:, 0] > 0
TUNE = "finetune", "model.onnx", "rows.csv", "-o", "tuned.onnx", "-q"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tynx.manual_seed(0)


def given(outputs, labels, *ending, header=("a", "b", "c", "y")):
    export(nn.Sequential(nn.Linear(3, outputs), *ending), tynx.rand(2, 3))
    write_rows("rows.csv", header, [[*x, y] for x, y in zip(X, labels, strict=True)])


@pytest.mark.parametrize(
    ("outputs", "labels", "task"),
    [
        (1, (X[:, 0] * 40 + 200).astype(int), "regression"),
        (1, np.arange(120) % 3, "regression"),
        (4, np.arange(120) % 3, "classification"),
        (4, ["Paris", "Paris, Texas", "Rome"] * 40, "classification"),
        (4, ["red", "red, big", "big"] * 40, "multi-label"),
    ],
)
def test_the_task_is_inferred(outputs, labels, task):
    given(outputs, labels)
    assert f"task: {task};" in tune("rows.csv", "--epochs", 1).err


@pytest.mark.parametrize(
    ("outputs", "labels", "advice"),
    [
        (1, IS_HIGH.astype(int), "--task classification or --task regression"),
        (1, ["a", "b", "c"] * 40, "--task classification"),
        (4, X[:, 0], "--task regression"),
        (4, (X[:, 0] * 40 + 200).astype(int), "--task classification or --task regression"),
    ],
)
def test_a_doubt_asks_for_the_task_which_settles_it(outputs, labels, advice):
    given(outputs, labels)
    assert refusal(*TUNE).endswith(f"pass {advice}")
    task = advice.split()[-1]
    tune("rows.csv", "--task", task, "--epochs", 1)
    assert answers(X).shape == (120, 1 if task == "regression" else 3)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_one_output_stays_one_for_two_classes(sigmoid):
    given(1, np.where(IS_HIGH, "up", "down"), *[nn.Sigmoid()] * sigmoid)
    tune("rows.csv", "--lr", 0.3, *["--task", "classes"] * (not sigmoid))
    accuracy = np.mean((answers(X)[:, 0] > 0.5 * sigmoid) == IS_HIGH)
    assert accuracy > 0.9 and measured("rows.csv") == {"accuracy": accuracy}


@pytest.mark.parametrize(
    ("labels", "saved"),
    [
        (["007", "7", "12"], ["007", "7", "12"]),
        (["02", "00", "01"], ["00", "01", "02"]),
        (["1.0", "1e1", "2"], ["1", "2", "10"]),
        (
            ["9007199254740993", "9007199254740992", "1"],
            ["1", "9007199254740992", "9007199254740993"],
        ),
        (["1.10", "1.1", "2"], ["1.1", "1.10", "2"]),
    ],
)
def test_labels_are_saved_as_they_are_written(labels, saved):
    given(3, labels * 40)
    tune("rows.csv", "--epochs", 1, *["--task", "classification"] * ("2" in labels))
    assert recorded("labels") == saved


@pytest.mark.parametrize(
    ("contents", "advised", "options"),
    [
        ("0,1,2,3\n{}", "--header or --no-header", ["--header"]),
        ("1,2\n{}", "--skip-rows=1", ["--skip-rows=1"]),
        ("a;b;c;y\n" + "1,250;1;2;0\n2,500;3;1;1\n" * 5, "--decimal=,", ["--decimal=,"]),
        ("id,a,b,c,y\n" + "1,1,2,3,0\n2,4,1,1,1\n" * 5, "--features", ["--features", "a,b,c"]),
        ("a,b,c,y\n" + "1,2,3,大\x81\n2,1,1,小\n" * 5, "--encoding", ["--encoding", "gb18030"]),
    ],
    ids=range(5),
)
def test_advice_names_a_flag_that_settles_it(contents, advised, options):
    given(2, IS_HIGH)
    body = "".join(f"{a},{b},{c},{int(a > 0)}\n" for a, b, c in X)
    Path("rows.csv").write_text(contents.format(body), "gb18030")
    message = refusal(*TUNE)
    assert advised in message and not re.search(r"(?<![\w-])\w+=", message)
    succeeds(*TUNE, "--epochs", 1, *options)


def test_a_guessed_encoding_is_one_line_even_when_quiet():
    given(2, IS_HIGH)
    Path("rows.csv").write_text("0,1,2,label\n" + "1,2,3,thé\n2,1,1,café\n" * 5, "cp1252")
    (line,) = succeeds(*TUNE, "--epochs", 1).err.splitlines()
    assert re.fullmatch("tynx: warning: rows.csv: .*cp1252.* pass --encoding .*", line)
    assert recorded("labels") == ["café", "thé"]


def test_evaluate_takes_some_of_the_classes_and_draws_their_names_as_text():
    names = np.array(["$5 to $10", "<b>&", "_low"])
    given(3, names[X.argmax(1)])
    tune("rows.csv", "--lr", 0.1)
    kept = X.argmax(1) > 0
    np.savez("some.npz", x=X[kept], y=names[X[kept].argmax(1)])
    expected = np.mean(answers(X[kept]).argmax(1) == X[kept].argmax(1))
    assert measured("some.npz") == {"accuracy": expected}
    assert "on 120 samples" in succeeds("evaluate", "tuned.onnx", "rows.csv", "--plot", "a.svg").out
    assert set(names) <= set(ElementTree.parse("a.svg").getroot().itertext())
    np.savez("other.npz", x=X, y=np.where(IS_HIGH, "cat", "dog"))
    assert "the data has 2 (cat, dog)" in refusal("evaluate", "tuned.onnx", "other.npz")


def test_evaluate_knows_the_names_in_a_config():
    given(2, np.where(IS_HIGH, "good", "bad"))
    Path("config.json").write_text(json.dumps({"id2label": {"0": "GOOD", "1": "BAD"}}))
    expected = np.mean((answers(X, model="model.onnx").argmax(1) == 0) == IS_HIGH)
    assert measured("rows.csv", model="model.onnx") == {"accuracy": expected}


def test_a_plot_is_checked_first(monkeypatch):
    given(2, IS_HIGH)
    assert ".png, .svg or .pdf" in refusal("evaluate", "model.onnx", "rows.csv", "--plot", "a.gif")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "tynx[plot]" in refusal("evaluate", "model.onnx", "rows.csv", "--plot", "a.png")


def feeds(data, **options):
    parser = argparse.ArgumentParser()
    add_data_options(parser)
    arguments = parser.parse_args([], argparse.Namespace(model="model.onnx", data=data))
    return list(read_feeds(arguments, tynx.load("model.onnx").get_inputs(), **options))


@pytest.mark.parametrize("data", ["rows.csv", "bare.csv", "bare.npy", "bare.npz"])
def test_feeds_need_no_labels(data):
    given(2, IS_HIGH)
    write_rows("bare.csv", "abc", X)
    np.save("bare.npy", X)
    np.savez("bare.npz", X)
    np.testing.assert_array_equal(
        np.concatenate([x["input"] for x in feeds(data, batch_size=50)]), X
    )
    assert len(feeds(data, limit=7)) == 7


def test_feeds_of_images_and_of_texts():
    write("segmentation")
    assert [x["input"].shape for x in feeds("shapes", batch_size=80)] == [(80, 3, 24, 24)]
    first = np.asarray(Image.open("shapes/images/0.png")).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(feeds("shapes/images")[0]["input"][0], first, atol=1e-6)
    os.remove("model.onnx")
    assert len(feeds(write("text-classes"))) == 300
    Path("lines.txt").write_text("where is the parcel\n\nhello , my refund is wrong\n")
    assert [x["attention_mask"].sum() for x in feeds("lines.txt")] == [4, 6]


class Decision(nn.Module):
    def forward(self, scores):
        return scores.softmax(1).argmax(1)


def test_a_model_that_gives_only_its_decision_trains_and_still_does():
    given(5, X.argmax(1), Decision())
    tune("rows.csv", "--lr", 0.3)
    (output,) = onnx.load("tuned.onnx").graph.output
    accuracy = np.mean(answers(X) == X.argmax(1))
    assert output.name == "output" and accuracy > 0.9
    assert measured("rows.csv") == {"accuracy": accuracy}


def test_evaluate_takes_a_model_as_scikit_learn_exports_it():
    names, ml = ["c", "a", "b"], {"domain": "ai.onnx.ml"}
    weights = {"coefficients": np.eye(3).ravel(), "intercepts": [0.0, 0.0, 0.5]}
    nodes = [
        helper.make_node(
            "LinearClassifier", ["x"], ["y", "z"], classlabels_strings=names, **weights, **ml
        ),
        helper.make_node("ZipMap", ["z"], ["p"], classlabels_strings=names, **ml),
    ]
    table = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    outputs = [
        helper.make_tensor_value_info("y", TensorProto.STRING, [None]),
        helper.make_value_info("p", helper.make_sequence_type_proto(table)),
    ]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", 1, [None, 3])], outputs
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "tuned.onnx")
    labels = np.array(names)[X.argmax(1)]
    np.savez("rows.npz", x=X, y=labels)
    assert measured("rows.npz") == {"accuracy": np.mean(answers(X) == labels)}
