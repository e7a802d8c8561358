"""Maps ONNX Runtime's execution providers to backends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tynx.extend import Device, as_device, backend_for

CPU_PROVIDER = "CPUExecutionProvider"
GPU_PROVIDER = "WebGpuExecutionProvider"

_CPU = ("CPU", "OpenVINO", "Xnnpack", "Dnnl", "ACL", "Azure")
_GPU = ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "CoreML", "WebGpu")
_BACKENDS = {
    f"{name}ExecutionProvider": backend
    for names, backend in ((_CPU, "cpu"), (_GPU, backend_for("gpu")))
    for name in names
}


def choose_device(backend: str | None, providers: str | Sequence[Any] | None) -> Device:
    """The backend asked for, or that of the first usable provider, or the default."""
    if not providers:
        return as_device(backend)
    if backend is not None:
        raise ValueError("expected either backend= or providers=, got both")
    failures = []
    for provider in [providers] if isinstance(providers, str) else providers:
        name, options = provider if isinstance(provider, tuple) else (provider, {})
        try:
            return device_of(name, options)
        except (RuntimeError, ValueError) as error:
            failures.append(f"{name}: {error}")
    raise RuntimeError("none of the providers can be used. " + " ".join(failures))


def device_of(provider: str, options: Mapping[str, Any]) -> Device:
    """Open a provider's backend, or raise the reason that it cannot be used."""
    wanted = _BACKENDS.get(provider, provider)
    if wanted == backend_for("gpu") and int(options.get("device_id", 0)):
        wanted = f"{wanted}:{options['device_id']}"
    return as_device(wanted)


def known_providers() -> list[str]:
    return list(_BACKENDS)


def provider_name(device: str) -> str:
    known = {backend_for("cpu"): CPU_PROVIDER, backend_for("gpu"): GPU_PROVIDER}
    return known.get(device.partition(":")[0], device)
