"""Where ONNX Runtime keeps its exceptions, beside its classes."""

from tynx_onnx.ort import *  # noqa: F403
from tynx_onnx.ort._errors import *  # noqa: F403
