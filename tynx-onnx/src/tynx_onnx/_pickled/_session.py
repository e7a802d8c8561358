from tynx_onnx._runtime.session import ModelMetadata

__all__ = ["ModelMetadata"]
