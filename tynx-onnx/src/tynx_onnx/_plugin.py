"""The entry point through which core finds this package."""

from typing import Any

from tynx.backend import hookimpl


@hookimpl
def tynx_namespace() -> str:
    return "tynx_onnx"


@hookimpl
def tynx_commands(commands: Any) -> None:
    from tynx_onnx._commands import add_commands
    from tynx_onnx._convert.command import add_convert

    add_commands(commands)
    add_convert(commands)
