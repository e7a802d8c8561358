"""Conversions between ONNX Runtime's type strings, NumPy's types and PyTorch's."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from tynx_onnx._ir import dtypes
from tynx_onnx._ir.package import TensorProto
from tynx_onnx.ort import InferenceSession


def _types(session: InferenceSession) -> dict[str, str]:
    return {arg.name: arg.type for arg in (*session.get_inputs(), *session.get_outputs())}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        if name not in (types := {arg.name: arg.type for arg in ort_session.get_inputs()}):
            raise ValueError(f"expected one of the inputs {list(types)}, got {name!r}")
        return types[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        if name not in (types := {arg.name: arg.type for arg in ort_session.get_outputs()}):
            raise ValueError(f"expected one of the outputs {list(types)}, got {name!r}")
        return types[name]

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        element = ort_type.removeprefix("tensor(").removesuffix(")")
        return int(TensorProto.DataType.Value(element.upper()))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        name = dtypes.dtype_name(TypeHelper.ort_type_to_onnx_type(ort_type))
        return dtypes.numpy_dtype(name).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        # Only a caller that has PyTorch asks for its types.
        return getattr(importlib.import_module("torch"), np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return dtypes.numpy_dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {k: TypeHelper.ort_type_to_onnx_type(v) for k, v in _types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {k: TypeHelper.ort_type_to_numpy_type(v) for k, v in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {k: TypeHelper.ort_type_to_torch_type(v) for k, v in _types(ort_session).items()}
