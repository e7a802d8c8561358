"""The entry point through which core finds this package."""

from tynx.backend import hookimpl


@hookimpl
def tynx_namespace() -> str:
    return "tynx_rl"
