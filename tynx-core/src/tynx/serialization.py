"""The names of `torch.serialization`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from tynx._saving.dispatch import load
from tynx._saving.objects import save

__all__ = ["load", "safe_globals", "save"]


def safe_globals(safe_globals: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """A block that permits nothing more: `load` never runs a file's classes, listed or not."""
    return contextlib.nullcontext()
