"""The subcommands' arguments. Their code, and onnx with it, is imported only when one runs."""

from __future__ import annotations

import argparse
import importlib
import math
from collections.abc import Callable
from typing import Any


def add_commands(commands: Any) -> None:
    _add_inspect(commands)
    _add_run(commands)
    _add_bench(commands)
    _add_finetune(commands)


def _command(commands: Any, name: str, module: str, summary: str) -> argparse.ArgumentParser:
    def run(arguments: argparse.Namespace) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(arguments)

    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("model", help="an ONNX file")
    parser.set_defaults(run=run)
    # One line, where argparse would print the whole usage first.
    vars(parser)["error"] = lambda message: parser.exit(2, f"{parser.prog}: {message}\n")
    return parser


def _number(kind: type, what: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and fits(value)):
            raise argparse.ArgumentTypeError(f"expected {what}, got {text!r}")
        return value

    return parse


_count = _number(int, "a whole number of 1 or more", lambda n: n >= 1)
_whole = _number(int, "a whole number of 0 or more", lambda n: n >= 0)
_positive = _number(float, "a positive number", lambda x: x > 0)
_not_negative = _number(float, "a number of 0 or more", lambda x: x >= 0)
_fraction = _number(float, "a fraction from 0 to below 1", lambda x: 0 <= x < 1)
_real = _number(float, "a number", lambda x: True)


def _listed(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [item(part) for part in text.replace("x", ",").split(",") if text]


def _named(value: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        name, equals, rest = text.rpartition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"expected a name, = and a value; got {text!r}")
        return name, value(rest)

    return parse


def _add_backend(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-b", "--backend", help="flex, wgpu or another that `tynx info` lists")
    add("--threads", type=_count, metavar="N", help="CPU threads to use")
    add("--seed", type=_whole, default=0, help="the random seed (default 0)")


def _add_inspect(commands: Any) -> None:
    summary = "show a model's inputs, outputs, operators, parameters and trainability"
    add = _command(commands, "inspect", "inspection", summary).add_argument
    add("--json", action="store_true", help="print everything as JSON")
    add("-v", "--verbose", action="store_true", help="list every tensor and its role")


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "FILE.npy by position, NAME=FILE.npy, or FILE.npz by name"
    add("inputs", nargs="*", metavar="INPUT", help=f"{kinds}; with none, random values")
    add("-i", "--input", action="append", default=[], help="the same as INPUT")
    add("--random", action="store_true", help="draw the inputs that no file gives")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--dim", type=_named(_whole), metavar="NAME=N", help="a dynamic size", **repeated)
    shape = _named(_listed(_whole))
    add("--shape", type=shape, metavar="INPUT=N,N", help="a random input's shape", **repeated)
    _add_backend(parser)
    add("--profile", action="store_true", help="show the time of each fused step")
    add("--trace", metavar="FILE", help="write the profile as a Chrome trace")


def _add_run(commands: Any) -> None:
    parser = _command(commands, "run", "running", "run a model once, and show or save its outputs")
    _add_inputs(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz, or an .npy for one output")


def _add_bench(commands: Any) -> None:
    parser = _command(commands, "bench", "running", "time a model")
    _add_inputs(parser)
    add = parser.add_argument
    add("-n", "--runs", type=_count, metavar="N", help="timed runs (default: 2 seconds of them)")
    add("--warmup", type=_whole, default=3, metavar="N", help="untimed runs first (default 3)")
    add("--json", action="store_true", help="print the figures as JSON")


def _add_finetune(commands: Any) -> None:
    parser = _command(commands, "finetune", "finetuning", "train a classifier on labelled data")
    add = parser.add_argument
    add("data", help="a folder of images by class, an .npz or a CSV")
    add("-o", "--output", required=True, metavar="FILE", help="where the tuned model goes")
    add("--overwrite", action="store_true", help="let the output replace the model")
    add("--restart", action="store_true", help="discard an interrupted run instead of resuming it")
    add("--resume", action="store_true", help="fail unless there is an interrupted run to resume")
    add("--plot", metavar="FILE", help="the curves, as .svg or .png (default: beside the output)")
    add("-q", "--quiet", action="store_true", help="show no progress")
    _add_backend(parser)

    add = parser.add_argument_group("what trains").add_argument
    patterns: dict[str, Any] = {"nargs": "*", "action": "extend", "metavar": "PATTERN"}
    add("--freeze", help="parameters to keep; with no pattern, all but the head", **patterns)
    add("--lora", help="linear weights to adapt; with no pattern, all but the head", **patterns)
    add("--rank", type=_count, default=8, help="LoRA's rank (default 8)")
    add("--new-head", action="store_true", help="replace the head even if the class count fits")
    add(
        "--logits", metavar="OUTPUT", help="the output that scores the classes (default: the first)"
    )

    add = parser.add_argument_group("how").add_argument
    add("--epochs", type=_count, default=5, help="passes over the data (default 5)")
    add("--batch-size", type=_count, default=32, metavar="N", help="default 32")
    add("--lr", type=_positive, help="the peak learning rate (default: by the model)")
    add("--weight-decay", type=_not_negative, default=0.0, metavar="X", help="AdamW's (default 0)")
    held_out = "the share of each class that is held out (default 0.2)"
    add("--validation", "--val-split", type=_fraction, default=0.2, metavar="X", help=held_out)

    add = parser.add_argument_group("the data").add_argument
    add("--label", metavar="NAME", help="the CSV's column or the .npz's array of labels")
    sides = _listed(_count)
    add("--image-size", type=sides, metavar="H,W", help="for a model that takes any size")
    add("--mean", type=_listed(_real), metavar="R,G,B", help="subtracted from pixels in [0, 1]")
    add("--std", type=_listed(_positive), metavar="R,G,B", help="what they are then divided by")
