"""Run, fine-tune and save ONNX models with tynx. These names are also in `tynx.onnx`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tynx_onnx import backend as backend
    from tynx_onnx._convert.function import convert
    from tynx_onnx._errors import (
        ConversionError,
        ExportError,
        InvalidModelError,
        NotTrainableError,
        UnsupportedOperatorError,
    )
    from tynx_onnx._export.function import export
    from tynx_onnx._interface import ValueInfo
    from tynx_onnx._loading import load, load_onnx
    from tynx_onnx._model import Model
    from tynx_onnx._preprocess import preprocess
    from tynx_onnx._registry import register_operator
    from tynx_onnx._session import ModelMetadata, Session
    from tynx_onnx._training.report import BlockedGradient, TensorReport, TrainabilityReport

__all__ = [
    "BlockedGradient",
    "ConversionError",
    "ExportError",
    "InvalidModelError",
    "Model",
    "ModelMetadata",
    "NotTrainableError",
    "Session",
    "TensorReport",
    "TrainabilityReport",
    "UnsupportedOperatorError",
    "ValueInfo",
    "backend",
    "convert",
    "export",
    "load",
    "load_onnx",
    "preprocess",
    "register_operator",
]

# Listing the backends imports every plugin, and must not pay for importing onnx.
_HOMES = {
    "BlockedGradient": "_training.report",
    "ConversionError": "_errors",
    "ExportError": "_errors",
    "InvalidModelError": "_errors",
    "Model": "_model",
    "ModelMetadata": "_session",
    "NotTrainableError": "_errors",
    "Session": "_session",
    "TensorReport": "_training.report",
    "TrainabilityReport": "_training.report",
    "UnsupportedOperatorError": "_errors",
    "ValueInfo": "_interface",
    "backend": "backend",
    "convert": "_convert.function",
    "export": "_export.function",
    "load": "_loading",
    "load_onnx": "_loading",
    "preprocess": "_preprocess",
    "register_operator": "_registry",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tynx_onnx' has no attribute {name!r}")
        module = importlib.import_module(f"tynx_onnx.{_HOMES[name]}")
        return module if _HOMES[name] == name else getattr(module, name)

    def __dir__() -> list[str]:
        return list(__all__)
