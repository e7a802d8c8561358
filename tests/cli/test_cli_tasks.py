"""Each task learns, by ONNX Runtime's run of the saved file and scikit-learn's metrics."""

import json
import os
import re
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.stats import spearmanr
from sklearn import metrics

import tynx
from support.command_line import refusal, succeeds, tynx_command
from support.task_examples import (
    answers,
    export,
    measured,
    read_rows,
    recorded,
    tokens,
    tune,
    write,
    write_rows,
)
from tynx import nn
from tynx._trainer.trainer import Trainer

QUICK = "--epochs", 12, "--lr", 0.03


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tynx.manual_seed(0)


def words_drawn(path="result.svg"):
    return {each.text for each in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")}


def houses():
    table = np.float32(read_rows("houses.csv"))
    return table[:, :3], table[:, 3]


def test_regression_answers_in_the_datas_units_and_can_be_tuned_again():
    outcome = tune(write("regression"))
    after, before = map(float, re.findall(r"R2 (-?[\d.]+)", outcome.out))
    assert before < 0 and after > 0.95
    x, y = houses()
    said = answers(x)
    assert said.shape == (500, 1) and metrics.r2_score(y, said) > 0.95
    expected = {
        "RMSE": metrics.root_mean_squared_error(y, said),
        "MAE": metrics.mean_absolute_error(y, said),
        "R2": metrics.r2_score(y, said),
    }
    assert measured("houses.csv", "--plot", "result.svg") == pytest.approx(expected, rel=1e-3)
    assert "predicted price" in words_drawn()
    rows = ([*row[::-1], "checked"] for row in read_rows("houses.csv"))
    write_rows("mirrored.csv", ["price", "distance", "age", "size", "remark"], rows)
    assert measured("mirrored.csv") == measured("houses.csv")

    shutil.copy("tuned.onnx", "model.onnx")
    again = tune("houses.csv", "--freeze", "--epochs", 2, "--lr", 1e-4)
    assert all(float(figure) > 0.95 for figure in re.findall(r"R2 (-?[\d.]+)", again.out))
    assert metrics.r2_score(y, answers(x)) > 0.95
    assert len(onnx.load("tuned.onnx").graph.node) == len(onnx.load("model.onnx").graph.node)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Tanh(), nn.Softplus()])
def test_regression_of_two_targets_of_unlike_sizes(ending):
    export(nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2), ending), tynx.rand(2, 3))
    x = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    y = np.c_[x[:, 0] * 1e-3, x[:, 1] * 900 - 5e4]
    write_rows("rows.csv", ["a", "b", "c", "tiny", "huge"], np.c_[x, y])
    tune("rows.csv", *QUICK)
    assert metrics.r2_score(y, answers(x), multioutput="raw_values").min() > 0.9
    assert measured("rows.csv", "--label", "huge,tiny") == measured("rows.csv")


def test_regression_from_features_of_unlike_sizes():
    export(nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1)), tynx.rand(2, 3))
    x = np.random.default_rng(0).uniform([40, 1, 1940], [250, 6, 2020], (300, 3)).astype(np.float32)
    y = x @ [2000, 60_000, 900]
    np.savez("rows.npz", x=x, y=y)
    assert "standardises" in tune("rows.npz", *QUICK).err
    assert metrics.r2_score(y, answers(x)) > 0.97


def test_a_regressor_that_knows_its_units_keeps_its_graph():
    layer = nn.Linear(3, 1)
    layer.load_state_dict({"weight": tynx.tensor([[38.0, 0, 0]]), "bias": tynx.tensor([200.0])})
    export(layer, tynx.rand(2, 3))
    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    np.savez("rows.npz", x=x, y=(200 + 40 * x[:, 0]).round().astype(int))
    tune("rows.npz", "--epochs", 12, "--lr", 0.1)
    assert len(onnx.load("tuned.onnx").graph.node) == len(onnx.load("model.onnx").graph.node)
    np.testing.assert_allclose(answers(x)[:, 0], 200 + 40 * x[:, 0], atol=1.5)


def test_multi_label_from_a_list_of_images():
    tune(write("multi-label"), "--epochs", 5)
    rows, names = read_rows("digits.csv"), recorded("labels")
    true = np.array([[name in labels.split(";") for name in names] for _, labels in rows])
    said = answers(np.float32([[np.asarray(Image.open(path)) / 255] for path, _ in rows])) > 0
    expected = {
        "F1": metrics.f1_score(true, said, average="micro"),
        "macro F1": metrics.f1_score(true, said, average="macro"),
        "exact match": metrics.accuracy_score(true, said),
    }
    assert names == ["even", "large", "prime"] and expected["F1"] > 0.9
    assert measured("digits.csv", "--plot", "result.svg") == pytest.approx(expected)
    assert {"prime", "false alarm"} <= words_drawn()


SIGNS = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
SETS = [[name for name, x in zip("abc", row, strict=True) if x > 0] for row in SIGNS]


@pytest.mark.parametrize("form", ["npz", "columns", "bars", "pandas", "jsonl", "indices"])
def test_multi_label_however_the_labels_are_written(form):
    export(nn.Sequential(nn.Linear(3, 7), nn.Sigmoid()), tynx.rand(2, 3))
    data = {"npz": "d.npz", "jsonl": "d.jsonl", "indices": "d.jsonl"}.get(form, "d.csv")
    if form == "npz":
        np.savez(data, x=SIGNS, y=SIGNS > 0)
    elif form == "columns":
        write_rows(data, "xyzabc", [[*row, *(row > 0)] for row in SIGNS])
    elif data == "d.jsonl":
        sets = SETS if form == "jsonl" else [np.flatnonzero(row > 0).tolist() for row in SIGNS]
        records = ({"x": x.tolist(), "labels": y} for x, y in zip(SIGNS, sets, strict=True))
        Path(data).write_text("\n".join(map(json.dumps, records)))
    else:
        cells = map("|".join if form == "bars" else str, SETS)
        write_rows(data, [*"xyz", "tags"], [[*x, y] for x, y in zip(SIGNS, cells, strict=True)])
    tune(data, "--epochs", 10, "--lr", 0.3)
    assert recorded("labels") == list("012" if form in ("npz", "indices") else "abc")
    assert np.mean((answers(SIGNS) > 0.5) == (SIGNS > 0)) > 0.95


def messages():
    rows = [json.loads(line) for line in Path("messages.jsonl").read_text().splitlines()]
    return [row["text"] for row in rows], np.array([row["label"] for row in rows])


@pytest.mark.parametrize("data", ["messages.jsonl", "messages.csv"])
def test_a_bare_encoder_gets_pooling_and_a_head(data):
    write("text-classes")
    texts, labels = messages()
    write_rows(
        "messages.csv", ["id", "Thema", "Nachricht"], zip(range(300), labels, texts, strict=True)
    )
    assert "no head" in refusal("evaluate", "model.onnx", data)
    assert "mean pooling and a new head for 3 classes" in tune(data, *QUICK).err
    onnx.checker.check_model("tuned.onnx", full_check=True)
    accuracy = np.mean(np.array(recorded("labels"))[answers(*tokens(texts)).argmax(1)] == labels)
    assert accuracy > 0.95 and measured(data) == {"accuracy": accuracy}
    # Padding changes nothing, or a text's class would depend on the others in its batch.
    np.testing.assert_allclose(answers(*tokens(texts[:1])), answers(*tokens(texts))[:1], atol=1e-4)


def test_texts_with_a_number_to_predict_and_a_model_that_is_saved_elsewhere():
    write("text-classes")
    texts, labels = messages()
    hours = np.where(labels == "billing", 72.5, 4.5)
    write_rows("hours.csv", ["text", "hours"], zip(texts, hours, strict=True))
    os.mkdir("out")
    outcome = succeeds("finetune", "model.onnx", "hours.csv", "-o", "out/m.onnx", *QUICK)
    assert "task: regression" in outcome.err
    assert metrics.r2_score(hours, answers(*tokens(texts), model="out/m.onnx")) > 0.9
    assert measured("hours.csv", model="out/m.onnx")["R2"] > 0.9


def test_what_is_wrong_with_texts_is_said():
    data = write("text-classes")
    assert re.search(
        r"\d+ of 300 texts are cut off", tune(data, "--max-length", 5, "--epochs", 1).err
    )
    write_rows("gap.csv", ["text", "label"], [["hello", "a"], ["", "b"], ["where", "a"]])
    assert "row 3: expected a text" in refusal("evaluate", "tuned.onnx", "gap.csv")
    os.rename("tokenizer.json", "other.json")
    assert "--tokenizer" in refusal("evaluate", "tuned.onnx", data)
    assert measured(data, "--tokenizer", "other.json")


def vectors(texts):
    ids, mask = tokens(texts)
    sums = (answers(ids, mask) * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@pytest.mark.parametrize("has_negatives", [False, True])
def test_embeddings_from_pairs(has_negatives):
    data = write("embeddings")
    first, second = zip(*read_rows(data), strict=True)
    if has_negatives:
        rows = zip(np.roll(second, 1), first, second, strict=True)
        write_rows(data, ["negative", "anchor", "positive"], rows)
    assert measured(data, model="model.onnx")["recall@1"] < 0.1
    tune(data, *QUICK)
    similarities = vectors(first) @ vectors(second).T
    expected = {
        "recall@1": np.mean(similarities.argmax(1) == np.arange(125)),
        "MRR": metrics.label_ranking_average_precision_score(np.eye(125), similarities),
    }
    assert expected["recall@1"] > 0.9
    assert measured(data, "--plot", "result.svg") == pytest.approx(expected)
    assert "with its own pair" in words_drawn()


def test_embeddings_from_scored_pairs():
    first, second = zip(*read_rows(write("embeddings")), strict=True)
    second, scores = np.r_[second, np.roll(second, 1)], np.repeat([5.0, 0.5], 125)
    write_rows("scored.csv", ["a", "b", "score"], zip(first * 2, second, scores, strict=True))
    assert "--task embeddings" in refusal("evaluate", "model.onnx", "scored.csv")
    tune("scored.csv", "--task", "embeddings", *QUICK)
    expected = spearmanr((vectors(first * 2) * vectors(second)).sum(1), scores).statistic
    assert expected > 0.75 and measured("scored.csv") == pytest.approx({"Spearman": expected}, 1e-3)


def shapes():
    images, masks = (
        np.stack([np.asarray(Image.open(f"shapes/{kind}/{n}.png")) for n in range(80)])
        for kind in ("images", "masks")
    )
    return np.float32(images.transpose(0, 3, 1, 2) / 255), masks


def test_segmentation():
    assert "new head for 3 classes, in place of one for 5" in tune(write("segmentation")).err
    images, masks = shapes()
    said = answers(images).argmax(1)
    expected = {
        "mIoU": metrics.jaccard_score(masks.ravel(), said.ravel(), average="macro"),
        "pixel accuracy": np.mean(said == masks),
    }
    assert expected["mIoU"] > 0.8
    assert measured("shapes", "--plot", "result.svg") == pytest.approx(expected, abs=1e-3)
    assert {"true", "predicted", "2"} <= words_drawn()


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize("form", ["white", "colours", "palette", "npz"])
def test_masks_however_they_are_drawn(form):
    write("segmentation")
    images, masks = shapes()
    masks = (masks == 1).astype(np.uint8)
    ending = {"white": [nn.Sigmoid()], "colours": [nn.Softmax(1), ChannelsLast()]}.get(form, [])
    step = 2 if form == "palette" else 1
    layer = nn.Conv2d(3, 1 if form == "white" else 2, step + 2, step, 1)
    export(nn.Sequential(layer, *ending), tynx.rand(2, 3, 24, 24))
    shutil.rmtree("shapes/masks")
    os.mkdir("shapes/labels")
    for n, mask in enumerate(masks):
        picture = Image.fromarray(mask * 255 if form == "white" else mask)
        if form != "white":
            picture.putpalette([0, 0, 0, 200, 0, 0])
        picture = picture.convert({"colours": "RGB", "white": "1L"[n % 2]}.get(form, "P"))
        picture.resize((48, 48), Image.Resampling.NEAREST).save(f"shapes/labels/{n}_mask.png")
    np.savez("shapes.npz", x=images, y=masks[:, None])
    data = "shapes.npz" if form == "npz" else "shapes"
    outcome = tune(
        data, "--epochs", 15, "--batch-size", 8, "--lr", 0.1, "--mean", 0.45, "--std", 0.1
    )
    names = {"white": ["0", "255"], "colours": ["#000000", "#c80000"]}.get(form, ["0", "1"])
    assert "new head" not in outcome.err and recorded("labels") == names
    assert measured(data)["mIoU"] > 0.8


def test_masks_that_cannot_be_trusted_are_refused():
    command = "finetune", "model.onnx", write("segmentation"), "-o", "tuned.onnx", "-q"
    for mask, message in [
        (np.arange(576).reshape(24, 24) % 250, "saved as JPEG"),
        (np.zeros((12, 24)), "0.png is 24x24, but its mask is 24x12"),
    ]:
        Image.fromarray(mask.astype(np.uint8)).save("shapes/masks/0.png")
        assert message in refusal(*command)
    os.remove("shapes/masks/0.png")
    assert "0.png has no mask" in refusal(*command)


def test_pixels_of_255_among_indices_have_no_label():
    write("segmentation")
    images, masks = shapes()
    export(nn.Conv2d(3, 3, 1), tynx.rand(2, 3, 24, 24))
    masks[:, :5] = 255
    np.savez("shapes.npz", x=images, y=masks)
    expected = np.mean(answers(images, model="model.onnx").argmax(1)[:, 5:] == masks[:, 5:])
    assert measured("shapes.npz", model="model.onnx")["pixel accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("example", ["regression", "text-classes"])
def test_a_resumed_task_ends_as_an_unbroken_one(example, monkeypatch):
    command = "finetune", "model.onnx", write(example), "-o", "tuned.onnx", "--epochs", 3
    unbroken = succeeds(*command).out, Path("tuned.onnx").read_bytes()
    step = Trainer._step

    def interrupted(trainer, batch):
        if trainer.history:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", interrupted)
        assert tynx_command(*command).status == 130
    assert (succeeds(*command, "--resume").out, Path("tuned.onnx").read_bytes()) == unbroken
