"""The GPU backend of tynx. Core finds it through the entry point `wgpu`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tynx.backend import CompilingBackend, hookimpl

from . import _native

if TYPE_CHECKING:
    from ._backend import WgpuBackend

__all__ = ["tynx_backend"]


@functools.cache
def _open(index: int) -> WgpuBackend:
    from ._backend import open_adapter

    return open_adapter(index)


@contextlib.contextmanager
def _without_desktop_probe() -> Iterator[None]:
    """With no desktop session, Mesa's device selector has nothing to do but print errors."""
    wanted = ("XDG_RUNTIME_DIR", "NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT", "DRI_PRIME")
    if any(name in os.environ for name in wanted):
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        os.environ.pop("NODEVICE_SELECT", None)


def _usable(index: int) -> int:
    adapters = _native.adapters()
    if not adapters:
        raise RuntimeError(
            "no GPU was found; install a Vulkan, Metal or DirectX 12 driver for it (on Linux, "
            'libvulkan1 too), or use the backend "flex"'
        )
    if not 0 <= index < len(adapters):
        known = ", ".join(f'"wgpu:{i}" ({adapter[0]})' for i, adapter in enumerate(adapters))
        raise RuntimeError(f"there is no adapter {index}; choose from {known}")
    name, kind, _, _ = adapters[index]
    if kind == "software" and os.environ.get("TYNX_WGPU_ALLOW_SOFTWARE") != "1":
        raise RuntimeError(
            f'{name} is a software adapter, which is far slower than the backend "flex"; install '
            "your GPU's driver, or set TYNX_WGPU_ALLOW_SOFTWARE=1 to use it anyway"
        )
    return index


@hookimpl
def tynx_backend(index: int | None) -> CompilingBackend:
    """Open an adapter. They are numbered best first: discrete, integrated, virtual, software."""
    with _without_desktop_probe():
        return _open(_usable(index or 0))
