"""Which providers there are, and which of those asked for a session gets."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tynx
from tynx.extend import Device, as_device, backend_for
from tynx_onnx._runtime.providers import CPU_PROVIDER, GPU_PROVIDER, device_of, known_providers
from tynx_onnx.ort._enums import OrtHardwareDeviceType


def get_available_providers() -> list[str]:
    """CUDA's is never listed: a library that saw it would bind PyTorch's device memory."""
    has_gpu = backend_for("gpu") in tynx.available_backends()
    return [GPU_PROVIDER, CPU_PROVIDER] if has_gpu else [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return sorted(known_providers(), key=lambda name: name == CPU_PROVIDER)


def get_device() -> str:
    return "GPU" if GPU_PROVIDER in get_available_providers() else "CPU"


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    device_id: int = 0
    vendor: str = ""
    vendor_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_vendor: str = "tynx"
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)


def get_ep_devices() -> list[OrtEpDevice]:
    kinds = {CPU_PROVIDER: OrtHardwareDeviceType.CPU, GPU_PROVIDER: OrtHardwareDeviceType.GPU}
    return [OrtEpDevice(name, OrtHardwareDevice(kinds[name])) for name in get_available_providers()]


def first_usable(
    providers: Sequence[Any] | None, options: Sequence[dict[str, Any]] | None
) -> tuple[Device, dict[str, Any]]:
    """A backend, and the options that came with its provider. Each that is passed over warns."""
    if not providers:
        return as_device(None), {}
    providers = [providers] if isinstance(providers, str) else providers
    if options and len(options) != len(providers):
        raise ValueError(
            f"expected provider_options for each of {len(providers)} providers, got {len(options)}"
        )
    for index, provider in enumerate(providers):
        is_pair = isinstance(provider, tuple | list)
        name, own = provider if is_pair else (provider, options[index] if options else {})
        try:
            return device_of(name, own or {}), dict(own or {})
        except (RuntimeError, ValueError) as error:
            message = f"Specified provider {name!r} is not in available provider names: {error}"
            warnings.warn(message, stacklevel=4)
    return as_device("cpu"), {}
