from tynx_onnx._training.model import Model

__all__ = ["Model"]
