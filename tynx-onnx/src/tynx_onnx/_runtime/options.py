"""What a Session takes from ONNX Runtime's option objects: `tynx.ort`'s, or the real ones."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tynx_onnx._ir.interface import Interface


@dataclass(frozen=True)
class SessionSettings:
    initializers: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """These replace the file's tensors of the same names."""
    threads: int = 0
    """The most that one call may use. 0 leaves it to the process's setting."""


def session_settings(options: Any) -> SessionSettings:
    threads = max(int(getattr(options, "intra_op_num_threads", 0)), 0)
    if hasattr(options, "_initializers"):
        return SessionSettings(dict(options._initializers), threads)
    if hasattr(options, "add_initializer"):
        _warn_unreadable("SessionOptions", "initializers")
    return SessionSettings(threads=threads)


def with_adapters(feed: Mapping[str, Any], options: Any, interface: Interface) -> Mapping[str, Any]:
    """The feed, with the parameters of the active adapters, which are inputs like any other."""
    if getattr(options, "terminate", False):
        raise RuntimeError("the run was stopped, because its options have terminate=True")
    if hasattr(options, "_adapters"):
        for adapter in options._adapters:
            feed = {**feed, **adapter._parameters}
    elif interface.overridable and hasattr(options, "add_active_adapter"):
        _warn_unreadable("RunOptions", "adapters")
    return feed


def _warn_unreadable(kind: str, what: str) -> None:
    warnings.warn(
        f"ONNX Runtime's own {kind} cannot be read back, so any {what} that were added to it are "
        f"not used, and the file's own weights run; pass a tynx.ort.{kind} instead",
        stacklevel=4,
    )
