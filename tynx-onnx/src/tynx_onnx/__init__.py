"""Run, fine-tune and save ONNX models with tynx. These names are also in `tynx.onnx`."""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tynx_onnx import backend as backend
    from tynx_onnx._convert.converting import convert
    from tynx_onnx._convert.loading_back import load_converted
    from tynx_onnx._export.exporting import export
    from tynx_onnx._ir.errors import (
        ConversionError,
        ExportError,
        InvalidModelError,
        NotTrainableError,
        UnsupportedOperatorError,
    )
    from tynx_onnx._ir.interface import ValueInfo
    from tynx_onnx._language.model import LanguageModel
    from tynx_onnx._operators._binding.registry import register_operator
    from tynx_onnx._quantize.quantizing import quantize
    from tynx_onnx._reading.preprocess import preprocess
    from tynx_onnx._runtime.session import ModelMetadata, Session
    from tynx_onnx._training.loading import load, load_onnx
    from tynx_onnx._training.model import Model
    from tynx_onnx._training.report import BlockedGradient, TensorReport, TrainabilityReport

__all__ = [
    "BlockedGradient",
    "ConversionError",
    "ExportError",
    "InvalidModelError",
    "LanguageModel",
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
    "load_converted",
    "load_onnx",
    "preprocess",
    "quantize",
    "register_operator",
]

__path__.append(os.path.join(os.path.dirname(__file__), "_pickled"))

# Listing the backends imports every plugin, and must not pay for importing onnx.
_HOMES = {
    "BlockedGradient": "_training.report",
    "ConversionError": "_ir.errors",
    "ExportError": "_ir.errors",
    "InvalidModelError": "_ir.errors",
    "LanguageModel": "_language.model",
    "Model": "_training.model",
    "ModelMetadata": "_runtime.session",
    "NotTrainableError": "_ir.errors",
    "Session": "_runtime.session",
    "TensorReport": "_training.report",
    "TrainabilityReport": "_training.report",
    "UnsupportedOperatorError": "_ir.errors",
    "ValueInfo": "_ir.interface",
    "backend": "backend",
    "convert": "_convert.converting",
    "export": "_export.exporting",
    "load": "_training.loading",
    "load_converted": "_convert.loading_back",
    "load_onnx": "_training.loading",
    "preprocess": "_reading.preprocess",
    "quantize": "_quantize.quantizing",
    "register_operator": "_operators._binding.registry",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tynx_onnx' has no attribute {name!r}")
        module = importlib.import_module(f"tynx_onnx.{_HOMES[name]}")
        return module if _HOMES[name] == name else getattr(module, name)

    def __dir__() -> list[str]:
        return list(__all__)
