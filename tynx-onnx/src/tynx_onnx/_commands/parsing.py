"""What the commands' arguments share. A command's code, and onnx, is imported only when it runs."""

from __future__ import annotations

import argparse
import importlib
import math
from collections.abc import Callable
from typing import Any


def command(
    commands: Any, name: str, module: str, summary: str, model: str = "an ONNX file"
) -> argparse.ArgumentParser:
    def run(arguments: argparse.Namespace) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)(arguments)

    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("model", help=model)
    parser.set_defaults(run=run)
    # One line, where argparse would print the whole usage first.
    vars(parser)["error"] = lambda message: parser.exit(2, f"{parser.prog}: {message}\n")
    return parser


def number(kind: type, what: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and fits(value)):
            raise argparse.ArgumentTypeError(f"expected {what}, got {text!r}")
        return value

    return parse


count = number(int, "a whole number of 1 or more", lambda n: n >= 1)
whole = number(int, "a whole number of 0 or more", lambda n: n >= 0)
positive = number(float, "a positive number", lambda x: x > 0)
not_negative = number(float, "a number of 0 or more", lambda x: x >= 0)
fraction = number(float, "a fraction from 0 to below 1", lambda x: 0 <= x < 1)
real = number(float, "a number", lambda x: True)


def listed(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [item(part) for part in text.replace("x", ",").split(",") if text]


def named(value: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        name, equals, rest = text.rpartition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"expected a name, = and a value; got {text!r}")
        return name, value(rest)

    return parse


def add_backend(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-b", "--backend", help="flex, wgpu or another that `tynx info` lists")
    add("--threads", type=count, metavar="N", help="CPU threads to use")
    add("--seed", type=whole, default=0, help="the random seed (default 0)")
