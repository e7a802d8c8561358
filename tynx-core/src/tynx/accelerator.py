"""The GPU backend, under the names of `torch.accelerator`."""

from tynx._devices import Device, as_device, available_backends, backend_for, synchronize

__all__ = ["current_accelerator", "is_available", "synchronize"]


def is_available() -> bool:
    """Whether the GPU backend is installed and has a usable adapter."""
    return backend_for("gpu") in available_backends()


def current_accelerator(check_available: bool = False) -> Device | None:
    """The GPU backend, or None if it is not available."""
    return as_device(backend_for("gpu")) if is_available() else None
