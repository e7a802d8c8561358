"""The same names as in `onnxruntime_pybind11_state`."""

from tynx_onnx.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
