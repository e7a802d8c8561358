"""`tynx quantize`."""

from __future__ import annotations

from typing import Any

from tynx_onnx._commands.arguments.data import DATA_HELP, add_data_options
from tynx_onnx._commands.parsing import add_backend, command, count

_FORMATS = ("int8", "int8-dynamic", "int4", "float16")


def add_to(commands: Any) -> None:
    summary, model = "write a smaller copy of a model", "an ONNX file, or a language model's folder"
    parser = command(commands, "quantize", "quantizing", summary, model)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="PATH", help="the file or folder to write")
    add("--to", choices=_FORMATS, default="int8", help="the format (default int8)")
    add("--data", metavar="PATH", help=f"typical inputs, which int8 needs: {DATA_HELP}")
    add("--samples", type=count, default=128, metavar="N", help="how many to use (default 128)")
    layers = "weights or nodes to leave as they are, by name or glob"
    add("--keep-float", action="extend", nargs="+", default=[], metavar="LAYER", help=layers)
    add("-q", "--quiet", action="store_true", help="show no progress")
    add_backend(parser)
    add_data_options(parser)
