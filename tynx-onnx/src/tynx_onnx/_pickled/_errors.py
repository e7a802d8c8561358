from tynx_onnx._ir.errors import (
    ConversionError,
    ExportError,
    InvalidModelError,
    NotTrainableError,
    UnsupportedOperatorError,
)

__all__ = [
    "ConversionError",
    "ExportError",
    "InvalidModelError",
    "NotTrainableError",
    "UnsupportedOperatorError",
]
