"""Where ONNX Runtime defines its Python classes."""

from tynx_onnx.ort import *  # noqa: F403
from tynx_onnx.ort import InferenceSession

Session = InferenceSession
