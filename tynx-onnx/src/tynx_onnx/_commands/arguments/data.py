"""The options of every command that reads a data set."""

from __future__ import annotations

import argparse
from typing import Any

from tynx_onnx._commands.parsing import count, listed, positive, real, whole

DATA_HELP = "a folder of images, an .npz, a CSV or JSON Lines"
DATA_OPTIONS = (
    *("label", "features", "image_size", "mean", "std", "tokenizer", "max_length"),
    *("encoding", "delimiter", "decimal", "header", "skip_rows"),
)
_TASKS = {
    "classification": ("classes", "classify", "text", "text-classes", "text-classification"),
    "multi-label": ("multilabel", "multi-label-classification"),
    "regression": (),
    "embeddings": ("embedding", "pairs"),
    "segmentation": (),
}


def add_to(commands: Any) -> None:
    """These options belong to no command of their own."""


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{earlier},{values}" if earlier else values)


def _task(text: str) -> str:
    name = text.lower().replace("_", "-")
    return next((task for task, others in _TASKS.items() if name in others), name)


def _delimiter(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(character) != 1:
        raise argparse.ArgumentTypeError(f"expected one character, or tab; got {text!r}")
    return character


def add_task_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", type=_task, choices=list(_TASKS), help="default: from the model and the data")
    add("--logits", metavar="OUTPUT", help="the output to compare with labels (default: the first)")


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the data").add_argument
    names: dict[str, Any] = {"action": _Joined, "metavar": "NAME,..."}
    add("--label", help="the table's columns or the .npz's array of labels", **names)
    add("--features", help="the columns or arrays of numbers, texts or image names", **names)
    add("--image-size", type=listed(count), metavar="H,W", help="for a model that takes any size")
    add("--mean", type=listed(real), metavar="R,G,B", help="subtracted from pixels in [0, 1]")
    add("--std", type=listed(positive), metavar="R,G,B", help="what they are then divided by")
    add("--tokenizer", metavar="PATH", help="its file or folder (default: beside the model)")
    add("--max-length", type=count, metavar="N", help="the tokens at which a text is cut off")

    add = parser.add_argument_group("a CSV, where what is detected is wrong").add_argument
    add("--encoding", help="such as cp1251 or shift-jis; also of JSON Lines")
    add("--delimiter", type=_delimiter, metavar="CHARACTER", help="between cells")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--skip-rows", type=whole, metavar="N", help="lines above the table")
