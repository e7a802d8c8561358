"""Keeping Python's cycle collector out of work that makes many objects and little garbage."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


@contextmanager
def uncollected() -> Iterator[None]:
    """Put off automatic collections, each of which may walk every object of the process.

    They would take a tenth of the time of loading and tracing a large graph.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


if hasattr(os, "register_at_fork"):
    # A child may not have the thread that would have resumed.
    os.register_at_fork(after_in_child=_resume)
