"""What tynx takes from the `onnx` package, without importing all of it.

Importing `onnx` takes half a second and 14 MB, mostly to register narrow types with NumPy. Running
a model usually needs only its protobuf messages, so the rest is imported when it is first used.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from google.protobuf.internal import api_implementation

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
        checker,
        defs,
        helper,
        numpy_helper,
        shape_inference,
    )

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "checker",
    "defs",
    "helper",
    "numpy_helper",
    "shape_inference",
]


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


def _messages() -> ModuleType:
    # upb has one class for a message, however often its module runs, so these are `onnx`'s own.
    if "onnx" not in sys.modules and api_implementation.Type() == "upb":
        package = importlib.util.find_spec("onnx")
        path = Path((package and package.origin) or "onnx").with_name("onnx_ml_pb2.py")
        spec = importlib.util.spec_from_file_location("_tynx_onnx_messages", path)
        if spec and spec.loader and path.is_file():
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if not TYPE_CHECKING:
    _module = _messages()
    for _name in __all__:
        globals()[_name] = (
            _Deferred(f"onnx.{_name}") if _name.islower() else getattr(_module, _name)
        )
