"""`onnxruntime.backend`: the standard `onnx.backend` interface."""

import tynx_onnx

__all__ = ["prepare", "run", "supports_device"]

prepare, run = tynx_onnx.backend.prepare, tynx_onnx.backend.run_model
supports_device = tynx_onnx.backend.supports_device
