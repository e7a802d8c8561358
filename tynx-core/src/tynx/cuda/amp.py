"""The older spellings of `tynx.amp`."""

from typing import Any

from tynx import amp
from tynx.amp import GradScaler

__all__ = ["GradScaler", "autocast"]


def autocast(enabled: bool = True, dtype: Any = None) -> amp.autocast:
    """`tynx.amp.autocast("cuda", …)`."""
    return amp.autocast("cuda", dtype, enabled)
