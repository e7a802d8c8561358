from tynx_onnx._training.loading import load, load_onnx

__all__ = ["load", "load_onnx"]
