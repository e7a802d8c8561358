"""ONNX Runtime's Python interface for inference, on tynx. It is also `tynx.ort`."""

from tynx_onnx._runtime.session import ModelMetadata
from tynx_onnx.ort._adapters import AdapterFormat, LoraAdapter
from tynx_onnx.ort._binding import IOBinding
from tynx_onnx.ort._enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    OrtMemType,
)
from tynx_onnx.ort._install import install
from tynx_onnx.ort._interface import NodeArg
from tynx_onnx.ort._options import OrtArenaCfg, OrtMemoryInfo, RunOptions, SessionOptions
from tynx_onnx.ort._process import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from tynx_onnx.ort._providers import (
    OrtEpDevice,
    OrtHardwareDevice,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
)
from tynx_onnx.ort._session import InferenceSession
from tynx_onnx.ort._values import OrtDevice, OrtValue, copy_tensors

__all__ = [
    "AdapterFormat",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "LoraAdapter",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

__version__ = get_version_string()
SessionIOBinding = IOBinding

# Programs reach the exceptions as attributes of it, and it re-exports the names above.
from tynx_onnx.ort import capi as capi  # noqa: E402
