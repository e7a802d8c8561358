"""Libraries read which of ONNX Runtime's packages this is."""

from tynx_onnx.ort._process import VERSION

package_name = "onnxruntime"
__version__ = VERSION
