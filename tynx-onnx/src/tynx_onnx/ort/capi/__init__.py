"""The private modules of ONNX Runtime that libraries import. They only re-export."""

from tynx_onnx.ort.capi import _pybind_state as _pybind_state
from tynx_onnx.ort.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from tynx_onnx.ort.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
