"""The `tynx convert` command. Every command imports this, so it leaves onnx for later."""

from __future__ import annotations

import argparse
from typing import Any


def add_to(commands: Any) -> None:
    summary = "turn an ONNX model into source code and weights"
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.add_argument("model", help="an ONNX file")
    targets = ("tynx", "torch", "burn", "onnx")
    parser.add_argument("--to", required=True, choices=targets, help="the target")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="where to write")
    parser.add_argument(
        "--weights",
        metavar="FILE",
        help="for --to onnx: the trained state_dict of this model's converted source",
    )
    parser.add_argument(
        "--shape",
        action="append",
        type=_shape,
        default=[],
        metavar="INPUT=SIZES",
        help="narrow an input's shape, as in image=batch,3,224,224; a name stays dynamic",
    )
    parser.set_defaults(run=_run)


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, equals, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",")] if sizes else []
    if not equals or not all(part.isdecimal() or part.isidentifier() for part in parts):
        raise argparse.ArgumentTypeError(f"expected a form like image=1,3,224,224, got {text!r}")
    return name, [int(part) if part.isdecimal() else part for part in parts]


def _run(arguments: argparse.Namespace) -> None:
    from tynx_onnx._convert.converting import convert
    from tynx_onnx._convert.loading_back import load_converted

    shapes = dict(arguments.shape)
    if (arguments.to == "onnx") != bool(arguments.weights):
        raise ValueError("--to onnx and --weights go together, to bring trained weights back")
    if arguments.weights:
        load_converted(arguments.model, arguments.weights, shapes=shapes).save(arguments.output)
        print(arguments.output)
        return
    for path in convert(arguments.model, arguments.to, arguments.output, shapes=shapes):
        print(path)
