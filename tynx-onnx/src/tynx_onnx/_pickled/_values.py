from tynx_onnx._ir.values import Known, Narrow

__all__ = ["Known", "Narrow"]
