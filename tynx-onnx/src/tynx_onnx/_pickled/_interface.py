from tynx_onnx._ir.interface import ValueInfo

__all__ = ["ValueInfo"]
