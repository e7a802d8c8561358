"""`tynx evaluate`."""

from __future__ import annotations

from typing import Any

from tynx_onnx._commands.arguments.data import DATA_HELP, add_data_options, add_task_options
from tynx_onnx._commands.parsing import add_backend, command, count


def add_to(commands: Any) -> None:
    parser = command(commands, "evaluate", "evaluating", "measure a model on labelled data")
    add = parser.add_argument
    add("data", help=DATA_HELP)
    add_task_options(parser)
    add("--plot", metavar="FILE", help="draw the result, as .png, .svg or .pdf (needs matplotlib)")
    add("--json", action="store_true", help="print the figures as JSON")
    add("--batch-size", type=count, default=32, metavar="N", help="default 32")
    add("-q", "--quiet", action="store_true", help="print only the result")
    add_backend(parser)
    add_data_options(parser)
