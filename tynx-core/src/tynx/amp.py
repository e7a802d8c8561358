"""No backend has automatic mixed precision, so these warn and leave the arithmetic in float32.

For 16-bit arithmetic, cast the model and its inputs.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from tynx._engine.tensor import Tensor

__all__ = ["GradScaler", "autocast"]


def _switch_off(name: str, device: str, enabled: bool) -> None:
    if not enabled:
        return
    if device.startswith("cuda"):
        reason = "tynx has no CUDA backend"
    elif device in ("cpu", "flex"):
        reason = "the CPU backend has no 16-bit products on this processor"
    else:
        raise NotImplementedError(
            f"{name}: tynx has no automatic mixed precision on {str(device)!r}; pass enabled=False"
        )
    warnings.warn(f"{name}: {reason}, so this is disabled and float32 is kept", stacklevel=3)


class autocast(contextlib.ContextDecorator):
    """A block that changes nothing. Enabling it warns for "cpu" and "cuda", or else raises."""

    def __init__(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        _switch_off("autocast", device_type, enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class GradScaler:
    """A scaler whose scale is 1. Enabling it warns for "cpu" and "cuda", or else raises."""

    def __init__(self, device: str = "cuda", *, enabled: bool = True) -> None:
        _switch_off("GradScaler", device, enabled)

    def scale(self, outputs: Tensor) -> Tensor:
        """`outputs` itself."""
        return outputs

    def is_enabled(self) -> bool:
        """False."""
        return False

    def get_scale(self) -> float:
        """1."""
        return 1.0

    def unscale_(self, optimizer: object) -> None:
        """Do nothing."""

    def step(self, optimizer: Any) -> Any:
        """`optimizer.step()`."""
        return optimizer.step()

    def update(self) -> None:
        """Do nothing."""

    def state_dict(self) -> dict[str, Any]:
        """An empty dict."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Do nothing."""
