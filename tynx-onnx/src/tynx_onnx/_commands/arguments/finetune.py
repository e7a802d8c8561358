"""`tynx finetune`."""

from __future__ import annotations

from typing import Any

from tynx_onnx._commands.arguments.data import DATA_HELP, add_data_options, add_task_options
from tynx_onnx._commands.parsing import (
    add_backend,
    command,
    count,
    fraction,
    not_negative,
    positive,
)

_MODEL = "an ONNX file, or a language model's folder, which has other defaults"


def add_to(commands: Any) -> None:
    parser = command(commands, "finetune", "finetuning", "train a model on your data", _MODEL)
    add = parser.add_argument
    add("data", help=f"{DATA_HELP}; for a language model, JSON Lines or text")
    add(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the tuned model's file, or a language model's folder",
    )
    add("--overwrite", action="store_true", help="let the output replace the model")
    add("--restart", action="store_true", help="discard an interrupted run instead of resuming it")
    add("--resume", action="store_true", help="fail unless there is an interrupted run to resume")
    add("--plot", metavar="FILE", help="the curves, as .svg or .png (default: beside the output)")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add_task_options(parser)
    add_backend(parser)

    add = parser.add_argument_group("what trains").add_argument
    patterns: dict[str, Any] = {"nargs": "*", "action": "extend", "metavar": "PATTERN"}
    add("--freeze", help="parameters to keep; with no pattern, all but the head", **patterns)
    add("--lora", help="linear weights to adapt; with no pattern, all but the head", **patterns)
    add("--rank", type=count, default=8, help="LoRA's rank (default 8)")
    add("--new-head", action="store_true", help="replace the head even if it fits the labels")
    quantised = "train updates a quantised file's weights, and saves them quantised again"
    add("--quantized", choices=["freeze", "train"], help=f"{quantised} (default freeze)")

    add = parser.add_argument_group("how").add_argument
    add("--epochs", type=count, help="passes over the data (default 5, or more for a small model)")
    add("--batch-size", type=count, metavar="N", help="default 32")
    add("--lr", type=positive, help="the peak learning rate (default: by the model)")
    add("--weight-decay", type=not_negative, default=0.0, metavar="X", help="AdamW's (default 0)")
    held_out = "the share of the data that is held out (default 0.2)"
    add("--validation", "--val-split", type=fraction, metavar="X", help=held_out)
    add_data_options(parser)
