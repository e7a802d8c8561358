"""Each task of `tynx finetune`, on a small model and data that this script writes.

    python examples/finetune_tasks.py regression [FOLDER]

It then runs `tynx finetune` and `tynx evaluate` there, as you would. Needs the extras onnx, text
and plot, and scikit-learn for its digits.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import tynx
from tynx import nn

TOPICS = {
    "billing": ["invoice", "refund", "receipt", "charge", "payment"],
    "delivery": ["parcel", "courier", "tracking", "shipment", "address"],
    "account": ["password", "login", "username", "profile", "email"],
}
OPENINGS = ["", "hello ,", "please help ,", "once again ,", "sorry but"]
COMPLAINTS = ["my {} is wrong", "where is the {}", "i cannot find my {}", "the {} has changed"]
ENGLISH = ["red green blue black white", "cat dog horse bird fish", "runs sleeps eats sings waits"]
GERMAN = [
    "rot grün blau schwarz weiß",
    "katze hund pferd vogel fisch",
    "läuft schläft isst singt wartet",
]


def write_rows(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])


def export(model, *sample):
    tynx.onnx.export(model, sample, "model.onnx", dynamic_axes={"input": {0: "batch"}})


class Encoder(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.mix = nn.Embedding(words, 32), nn.Linear(32, 32)

    def forward(self, input_ids, attention_mask):
        return self.mix(self.words(input_ids)).tanh() * attention_mask.unsqueeze(2)


def export_encoder(texts):
    """A bare encoder with its tokenizer beside it, as a downloaded one has."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[UNK]", *sorted(set(" ".join(texts).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    names, ids = ["input_ids", "attention_mask"], tynx.ones(2, 5).long()
    tynx.onnx.export(
        Encoder(len(words)),
        (ids, ids),
        "model.onnx",
        input_names=names,
        output_names=["last_hidden_state"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
    )


def regression(random):
    """Prices near 300,000, for a model whose output starts near 0."""
    export(nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1)), tynx.rand(2, 3))
    size, age, distance = features = random.normal(size=(3, 500)).round(3)
    price = 300_000 + 60_000 * size - 15_000 * age - 30_000 * abs(distance)
    rows = zip(*features, random.normal(price, 3_000).astype(int), strict=True)
    write_rows("houses.csv", ["size", "age", "distance", "price"], rows)
    return "houses.csv"


def multi_label(random):
    """A classifier of digits learns which of three things are true of one."""
    from sklearn.datasets import load_digits

    shutil.copy(Path(__file__).parent / "pretrained/mnist-8x8.onnx", "model.onnx")
    kinds = {"even": (0, 2, 4, 6, 8), "large": (5, 6, 7, 8, 9), "prime": (2, 3, 5, 7)}
    digits, rows = load_digits(), []
    os.makedirs("digits", exist_ok=True)
    for n in random.permutation(len(digits.target))[:800]:
        Image.fromarray((digits.images[n] * 255 / 16).astype(np.uint8)).save(f"digits/{n}.png")
        rows.append([f"digits/{n}.png", ";".join(k for k in kinds if digits.target[n] in kinds[k])])
    write_rows("digits.csv", ["file", "labels"], rows)
    return "digits.csv"


def text_classes(random):
    """Messages to a shop, by topic."""
    rows = [
        {"text": f"{opening} {complaint.format(thing)}".strip(), "label": topic}
        for topic, things in TOPICS.items()
        for thing in things
        for opening in OPENINGS
        for complaint in COMPLAINTS
    ]
    export_encoder([row["text"] for row in rows])
    Path("messages.jsonl").write_text(
        "".join(json.dumps(x) + "\n" for x in random.permutation(rows))
    )
    return "messages.jsonl"


def embeddings(random):
    """An English phrase learns to lie beside its German words."""
    choices = random.permutation(list(np.ndindex(5, 5, 5)))
    rows = [
        [
            " ".join(words.split()[n] for words, n in zip(tongue, choice, strict=True))
            for tongue in (ENGLISH, GERMAN)
        ]
        for choice in choices
    ]
    export_encoder(ENGLISH + GERMAN)
    write_rows("pairs.csv", ["anchor", "positive"], rows)
    return "pairs.csv"


def segmentation(random):
    """A reddish disc and a bluish square in noise, for a model that had five classes."""
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
    export(nn.Sequential(*layers, nn.Conv2d(8, 5, 1)), tynx.rand(2, 3, 24, 24))
    colours = np.array([[110, 130, 110], [190, 90, 90], [90, 100, 190]])
    for folder in ("images", "masks"):
        os.makedirs(f"shapes/{folder}", exist_ok=True)
    for n in range(80):
        mask = Image.new("L", (24, 24))
        draw = ImageDraw.Draw(mask)
        for value, shape in enumerate((draw.ellipse, draw.rectangle), 1):
            x, y = random.integers(0, 16, 2).tolist()
            shape((x, y, x + 8, y + 8), value)
        pixels = random.normal(colours[np.asarray(mask)], 30).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(f"shapes/images/{n}.png")
        mask.save(f"shapes/masks/{n}.png")
    return "shapes"


EXAMPLES = {
    example.__name__.replace("_", "-"): example
    for example in (regression, multi_label, text_classes, embeddings, segmentation)
}


def write(name):
    """Write model.onnx and the data into the working folder, and give the data's name."""
    tynx.manual_seed(0)
    return EXAMPLES[name](np.random.default_rng(0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("example", choices=EXAMPLES)
    parser.add_argument("folder", nargs="?", help="default: one named after the example")
    arguments = parser.parse_args()
    os.makedirs(arguments.folder or arguments.example, exist_ok=True)
    os.chdir(arguments.folder or arguments.example)
    data = write(arguments.example)
    for command in (
        f"finetune model.onnx {data} -o tuned.onnx --quiet",
        f"evaluate tuned.onnx {data} --plot result.png",
    ):
        print(f"$ tynx {command}", flush=True)
        subprocess.run([sys.executable, "-m", "tynx", *command.split()], check=True)
