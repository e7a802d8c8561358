"""ONNX Runtime's settings for the whole process. Most have nothing to act on here."""

from __future__ import annotations

from importlib import metadata
from typing import Any

import tynx
from tynx_onnx.ort._providers import get_available_providers

VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this is. Libraries compare it with their minimum."""


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"tynx-onnx {metadata.version('tynx-onnx')}, as ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(f"{get_build_info()}\nproviders: {', '.join(get_available_providers())}")


def set_seed(seed: int) -> None:
    tynx.manual_seed(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    if intra_op_num_threads:
        tynx.set_num_threads(intra_op_num_threads)


def has_collective_ops() -> bool:
    return False


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """tynx needs none of those libraries."""


def set_default_logger_severity(severity: int) -> None:
    """tynx has no log: it warns and raises."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """tynx has no log: it warns and raises."""


def disable_telemetry_events() -> None:
    """tynx sends none."""


def enable_telemetry_events() -> None:
    """tynx sends none."""


def create_and_register_allocator(mem_info: Any, arena_cfg: Any) -> None:
    """All sessions share one allocator already."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: Any, provider_options: Any, arena_cfg: Any
) -> None:
    """All sessions share one allocator already."""
