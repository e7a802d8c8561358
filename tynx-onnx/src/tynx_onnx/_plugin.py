"""The entry point through which core finds this package."""

from typing import Any

from tynx.backend import hookimpl


@hookimpl
def tynx_namespace() -> str:
    return "tynx_onnx"


@hookimpl
def tynx_commands(commands: Any) -> None:
    from tynx_onnx._commands.arguments import add_commands

    add_commands(commands)
