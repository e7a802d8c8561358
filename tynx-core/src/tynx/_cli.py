"""The `tynx` command. Add-ons bring their subcommands through the `tynx_commands` hook."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import sys
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

import tynx
from tynx import _devices, _plugins
from tynx.backend import CONTRACT_VERSION

_ONNX_COMMANDS = (
    "inspect",
    "run",
    "bench",
    "finetune",
    "evaluate",
    "quantize",
    "generate",
    "convert",
)


def _info(arguments: argparse.Namespace) -> None:
    print(f"tynx {tynx.__version__}, backend contract {CONTRACT_VERSION}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}")
    problems = _devices.backend_problems()
    try:
        default = tynx.get_default_backend().partition(":")[0]
    except RuntimeError as error:
        default = None
        print(f"no default backend: {error}")
    for plugin in _plugins.all_plugins():
        is_backend = plugin is _plugins.plugins()[plugin.name] and plugin.name in problems
        problem = _plugins.describe(plugin.failure) if plugin.failure else None
        problem = problem or (problems[plugin.name] if is_backend else None)
        role = (
            "default backend" if plugin.name == default else "backend" if is_backend else "add-on"
        )
        status = f"unusable: {problem}" if problem else role
        print(f"\n{plugin.name} ({plugin.distribution} {plugin.version}): {status}")
        if is_backend and not problem:
            describe = getattr(_devices.as_device(plugin.name)._backend, "describe", dict)
            for fact, value in describe().items():
                print(f"  {fact}: {value}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tynx",
        description="Run, fine-tune and convert ONNX models.",
        epilog="Set TYNX_TRACEBACK=1 to see where an error came from.",
    )
    parser.add_argument("--version", action="version", version=f"tynx {tynx.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = "list versions, backends, adapters, instruction set and threads"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=_info)
    for plugin in _plugins.plugins().values():
        if plugin.implements("tynx_commands"):
            try:
                plugin.call("tynx_commands", commands=commands)
            except Exception as error:
                plugin.failure = error
    return parser


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Each warning once, without the line of our source that raised it."""
    said: set[str] = set()

    def show(message: Warning | str, *place: object, **rest: object) -> None:
        if (text := " ".join(str(message).split())) not in said:
            said.add(text)
            print(f"tynx: warning: {text if text.isprintable() else ascii(text)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Any error becomes one line and a non-zero status."""
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        if words and words[0] in _ONNX_COMMANDS:
            _plugins.add_on("onnx", f"the command {words[0]!r}")
        arguments = _parser().parse_args(words)
        with _warnings_as_lines():
            return int(arguments.run(arguments) or 0)
    except KeyboardInterrupt as interruption:
        print("; ".join(map(str, ["\ntynx: interrupted", *interruption.args])), file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("TYNX_TRACEBACK"):
            raise
        print(f"tynx: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
