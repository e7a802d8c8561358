"""The CPU backend of tynx. Core finds it through the entry point `flex`."""

import functools

from tynx.backend import CompilingBackend, hookimpl

from . import _native

__all__ = ["tynx_backend"]

# "flex" and "flex:0" are one device, whose buffers must mix.
_open = functools.cache(_native.open)


@hookimpl
def tynx_backend(index: int | None) -> CompilingBackend:
    """Open the CPU."""
    if index not in (None, 0):
        raise RuntimeError(f'flex has one device, so "flex:{index}" does not exist; use "flex"')
    return _open()
