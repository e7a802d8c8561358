"""`tynx run` and `tynx bench`."""

from __future__ import annotations

import argparse
from typing import Any

from tynx_onnx._commands.parsing import (
    add_backend,
    command,
    count,
    listed,
    named,
    whole,
)


def add_to(commands: Any) -> None:
    _add_run(commands)
    _add_bench(commands)


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "FILE.npy by position, NAME=FILE.npy, or FILE.npz by name"
    add("inputs", nargs="*", metavar="INPUT", help=f"{kinds}; with none, random values")
    add("-i", "--input", action="append", default=[], help="the same as INPUT")
    add("--random", action="store_true", help="draw the inputs that no file gives")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--dim", type=named(whole), metavar="NAME=N", help="a dynamic size", **repeated)
    shape = named(listed(whole))
    add("--shape", type=shape, metavar="INPUT=N,N", help="a random input's shape", **repeated)
    add_backend(parser)
    add("--profile", action="store_true", help="show the time of each fused step")
    add("--trace", metavar="FILE", help="write the profile as a Chrome trace")


def _add_run(commands: Any) -> None:
    parser = command(commands, "run", "running", "run a model once, and show or save its outputs")
    _add_inputs(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz, or an .npy for one output")


def _add_bench(commands: Any) -> None:
    parser = command(commands, "bench", "running", "time a model")
    _add_inputs(parser)
    add = parser.add_argument
    add("-n", "--runs", type=count, metavar="N", help="timed runs (default: 2 seconds of them)")
    add("--warmup", type=whole, default=3, metavar="N", help="untimed runs first (default 3)")
    add("--json", action="store_true", help="print the figures as JSON")
