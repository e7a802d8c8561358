"""Each primitive as lazy values and kernels. A lowering takes the planner first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import arrays, layers, pointwise, windows

LOWERINGS: dict[str, Callable[..., Any]] = {
    **pointwise.LOWERINGS,
    **arrays.LOWERINGS,
    **layers.LOWERINGS,
    **windows.LOWERINGS,
}
