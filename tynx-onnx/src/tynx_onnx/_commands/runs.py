"""What every kind of tuning shares: its notes, its schedule, and the folder that lets it resume."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from tynx import optim
from tynx.extend import files
from tynx_onnx._commands.text import shown

Note: TypeAlias = Callable[[object], None]

_WARM_UP = 0.1
_RUN_FILES = ("last.safetensors", "best.safetensors", "log.csv", "run.json")


def notes(arguments: argparse.Namespace) -> Note:
    """A function that tells the user what is being done, unless they asked for quiet."""

    def note(text: object) -> None:
        if not arguments.quiet:
            print(shown(" ".join(str(text).split())), file=sys.stderr)

    return note


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def warm_cosine(optimizer: optim.Optimizer, steps: int) -> optim.lr_scheduler.LambdaLR:
    def rise_and_fall(step: int) -> float:
        rise = min((step + 1) / (_WARM_UP * steps), 1)
        return rise * (1 + math.cos(math.pi * min(step / steps, 1))) / 2

    return optim.lr_scheduler.LambdaLR(optimizer, rise_and_fall)


class Run:
    """The folder beside an output that holds checkpoints until the run has finished."""

    def __init__(self, output: Path) -> None:
        output = output if output.name not in ("", "..") else output.resolve()
        self.folder = output.with_name(f"{output.name}.run")

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / _RUN_FILES[0]).exists()

    def interrupted(self, arguments: argparse.Namespace) -> dict[str, Any] | None:
        """The settings of the run that these arguments would resume, if there is one."""
        if not self.has_checkpoint or arguments.restart:
            return None
        try:
            return dict(json.loads((self.folder / "run.json").read_bytes())["settings"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def begin(self, settings: dict[str, Any], arguments: argparse.Namespace) -> bool:
        """Whether there is a run to resume. A setting that it did not record was None."""
        if (stored := self.interrupted(arguments)) is not None:
            if changed := [name for name in settings if stored.get(name) != settings[name]]:
                raise ValueError(
                    f"{self.folder} holds an interrupted run with another {changed[0]}; repeat its "
                    "command to resume it, or pass --restart to discard it"
                )
            return True
        if arguments.resume:
            raise FileNotFoundError(f"--resume: {self.folder} holds no interrupted run")
        self.clear()
        self.folder.mkdir(exist_ok=True)
        with files.replacing(self.folder / "run.json") as stream:
            stream.write(json.dumps({"format": 1, "settings": settings}, indent=2).encode())
        return False

    @contextlib.contextmanager
    def kept_if_unfinished(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            advice = "the same command resumes" if self.has_checkpoint else "no epoch had finished"
            raise KeyboardInterrupt(advice) from None
        finally:
            if not self.has_checkpoint:
                self.clear()
        self.clear()

    def clear(self) -> None:
        for name in _RUN_FILES if self.folder.is_dir() else ():
            (self.folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is absent, or holds something of the user's.
            self.folder.rmdir()
