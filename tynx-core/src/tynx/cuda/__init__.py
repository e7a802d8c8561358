"""tynx has no CUDA backend. These let PyTorch's usual device lines run, and choose the CPU.

For a GPU, ask `tynx.accelerator`, or name the backend: `tynx.device("wgpu")`.
"""

from tynx import _devices
from tynx.cuda import amp

__all__ = [
    "amp",
    "device_count",
    "empty_cache",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "synchronize",
]


def is_available() -> bool:
    """False."""
    return False


def device_count() -> int:
    """0."""
    return 0


def manual_seed(seed: int) -> None:
    """Do nothing, as PyTorch does without CUDA. `tynx.manual_seed` seeds every backend."""


def manual_seed_all(seed: int) -> None:
    """Do nothing, as PyTorch does without CUDA. `tynx.manual_seed` seeds every backend."""


def empty_cache() -> None:
    """Do nothing, as PyTorch does without CUDA."""


def synchronize(device: str | None = None) -> None:
    """`tynx.synchronize`."""
    _devices.synchronize(device)
