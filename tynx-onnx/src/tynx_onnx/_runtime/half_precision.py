"""Runs 16-bit float arithmetic in float32: faster on a CPU, and no gradient underflows.

As in ONNX Runtime on a CPU, a chain of such operators is rounded once, where it ends. In between,
each value is a `Narrow`: float32 numbers that stand for the file's type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tynx import Tensor
from tynx.extend.graph import is_recording_calls
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.values import Known, Narrow, Value

_HALVES = ("float16", "bfloat16")

# The float results of each have the type of its first input.
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Clip", "Cos", "CumSum", "Div", "Erf", "Exp", "Log", "Max", "Mean", "Min", "Mul"}
    | {"Neg", "Pow", "Reciprocal", "Sin", "Sqrt", "Sub", "Sum", "ReduceL2", "ReduceMax"}
    | {"ReduceMean", "ReduceSum", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish"}
    | {"LogSoftmax", "PRelu", "Relu", "Sigmoid", "Softmax", "Softplus", "Tanh", "BiasGelu"}
    | {"FastGelu", "QuickGelu", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul"}
    | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize", "Dropout"}
    | {"GRU", "LSTM", "RNN", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"}
)


def is_arithmetic(node: OnnxNode) -> bool:
    # A norm's further outputs are statistics, which have a type of their own.
    is_plain_norm = node.op_type.endswith("Normalization") and not any(node.outputs[1:])
    return node.op_type in _ARITHMETIC or is_plain_norm


def should_widen(dtype: str) -> bool:
    # An export must see the file's own types.
    return dtype in _HALVES and not is_recording_calls()


def in_float32(
    call: Callable[[list[Value], str], Sequence[Value]],
    inputs: list[Value],
    dtype: str,
    device: str,
) -> list[Value]:
    results = call([_widened(value, dtype) for value in inputs], device)
    return [
        Narrow(result, dtype)
        if isinstance(result, Tensor) and result.dtype == "float32"
        else result
        for result in results
    ]


def _widened(value: Value, dtype: str) -> Value:
    if value is None or isinstance(value, list) or value.dtype != dtype:
        return value
    if isinstance(value, Known):
        return Known(value.array.astype(np.float32))
    return (value.values if isinstance(value, Narrow) else value).float()
