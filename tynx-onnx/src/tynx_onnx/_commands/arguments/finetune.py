"""`tynx finetune`."""

from __future__ import annotations

from typing import Any

from tynx_onnx._commands.parsing import (
    add_backend,
    command,
    count,
    fraction,
    listed,
    not_negative,
    positive,
    real,
)


def add_to(commands: Any) -> None:
    parser = command(commands, "finetune", "finetuning", "train a classifier on labelled data")
    add = parser.add_argument
    add("data", help="a folder of images by class, an .npz or a CSV")
    add("-o", "--output", required=True, metavar="FILE", help="where the tuned model goes")
    add("--overwrite", action="store_true", help="let the output replace the model")
    add("--restart", action="store_true", help="discard an interrupted run instead of resuming it")
    add("--resume", action="store_true", help="fail unless there is an interrupted run to resume")
    add("--plot", metavar="FILE", help="the curves, as .svg or .png (default: beside the output)")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add_backend(parser)

    add = parser.add_argument_group("what trains").add_argument
    patterns: dict[str, Any] = {"nargs": "*", "action": "extend", "metavar": "PATTERN"}
    add("--freeze", help="parameters to keep; with no pattern, all but the head", **patterns)
    add("--lora", help="linear weights to adapt; with no pattern, all but the head", **patterns)
    add("--rank", type=count, default=8, help="LoRA's rank (default 8)")
    add("--new-head", action="store_true", help="replace the head even if the class count fits")
    add(
        "--logits", metavar="OUTPUT", help="the output that scores the classes (default: the first)"
    )

    add = parser.add_argument_group("how").add_argument
    add("--epochs", type=count, default=5, help="passes over the data (default 5)")
    add("--batch-size", type=count, default=32, metavar="N", help="default 32")
    add("--lr", type=positive, help="the peak learning rate (default: by the model)")
    add("--weight-decay", type=not_negative, default=0.0, metavar="X", help="AdamW's (default 0)")
    held_out = "the share of each class that is held out (default 0.2)"
    add("--validation", "--val-split", type=fraction, default=0.2, metavar="X", help=held_out)

    add = parser.add_argument_group("the data").add_argument
    add("--label", metavar="NAME", help="the CSV's column or the .npz's array of labels")
    sides = listed(count)
    add("--image-size", type=sides, metavar="H,W", help="for a model that takes any size")
    add("--mean", type=listed(real), metavar="R,G,B", help="subtracted from pixels in [0, 1]")
    add("--std", type=listed(positive), metavar="R,G,B", help="what they are then divided by")
