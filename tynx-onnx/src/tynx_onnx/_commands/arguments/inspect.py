"""`tynx inspect`."""

from __future__ import annotations

from typing import Any

from tynx_onnx._commands.parsing import (
    command,
)


def add_to(commands: Any) -> None:
    summary = "show a model's inputs, outputs, operators, parameters and trainability"
    add = command(commands, "inspect", "inspection", summary).add_argument
    add("--json", action="store_true", help="print everything as JSON")
    add("-v", "--verbose", action="store_true", help="list every tensor and its role")
