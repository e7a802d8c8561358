"""The option classes. Those of their fields that only tune ONNX Runtime are kept, and unused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tynx_onnx._runtime.providers import CPU_PROVIDER, GPU_PROVIDER
from tynx_onnx.ort._adapters import LoraAdapter
from tynx_onnx.ort._enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtExecutionProviderDevicePolicy,
    OrtMemType,
)
from tynx_onnx.ort._errors import Fail, InvalidArgument
from tynx_onnx.ort._providers import OrtEpDevice, get_available_providers
from tynx_onnx.ort._values import OrtValue


def _entry(entries: Mapping[str, str], key: str, owner: str) -> str:
    if key not in entries:
        raise RuntimeError(f"{owner} has no configuration entry {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _config: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, NDArray[Any]] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, memoryview] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _providers: list[Any] = field(default_factory=list, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._config, key, "SessionOptions")

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Use this tensor in place of the file's own, in sessions made afterwards."""
        if name in self._initializers:
            raise InvalidArgument._of(f"the initializer {name!r} has been added already")
        self._initializers[name] = ort_value.numpy()

    def add_external_initializers(
        self, names: Sequence[str], ort_values: Sequence[OrtValue]
    ) -> None:
        for name, value in zip(names, ort_values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        self._sizes_by_name[dim_name] = dim_value

    def add_free_dimension_override_by_denotation(self, denotation: str, dim_value: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = dim_value

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        self._providers.append((provider_name, dict(provider_options)))

    def add_provider_for_devices(
        self, ep_devices: Sequence[OrtEpDevice], provider_options: Mapping[str, str]
    ) -> None:
        for device in ep_devices:
            self.add_provider(device.ep_name, provider_options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        wants_gpu = policy in (policy.PREFER_GPU, policy.MAX_PERFORMANCE)
        has_gpu = wants_gpu and GPU_PROVIDER in get_available_providers()
        self.add_provider(GPU_PROVIDER if has_gpu else CPU_PROVIDER, {})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, library_name: str) -> None:
        raise Fail._of(
            f"{library_name!r} is built for ONNX Runtime, and tynx cannot load it; define its "
            "operators with tynx.onnx.register_operator"
        )


@dataclass(slots=True, eq=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _config: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _adapters: list[LoraAdapter] = field(default_factory=list, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._config, key, "RunOptions")

    def add_active_adapter(self, adapter: LoraAdapter) -> None:
        if not isinstance(adapter, LoraAdapter):
            raise TypeError(f"expected a tynx.ort.LoraAdapter, got {type(adapter).__name__}")
        self._adapters.append(adapter)


@dataclass
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Tunes ONNX Runtime's allocator. tynx plans a graph's memory itself."""

    def __init__(self, *settings: Any) -> None: ...
