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

# The float results of each have the type of its first input. Round, Sign and Mod are left out: they
# are exact in 16 bits, and ONNX Runtime gives them rounded inputs too.
_ARITHMETIC = frozenset(
    """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Clip Cos Cosh Div Erf Exp Expm1 Floor Log Log1p
    Max Mean Min Mul Neg Pow Reciprocal Sin Sinh Sqrt Sub Sum Tan
    CumProd CumSum LogCumSumExp ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare TopK
    Affine BiasGelu Celu Dropout Elu FastGelu GatedAdd GatedRMSNorm GeGLU Gelu HardSigmoid HardSwish
    Hardmax LRN LeakyRelu LogSoftmax Mish PRelu ParametricSoftplus QuickGelu Relu ScaledTanh Selu
    Shrink Sigmoid Softmax Softplus Softsign Swish Tanh ThresholdedRelu
    Col2Im Conv ConvTranspose DFT DeformConv Det Einsum FusedConv FusedGemm FusedMatMul Gemm MatMul
    MatMulNBits STFT TransposeMatMul
    AffineGrid AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample ImageScaler
    LpPool MaxPool MaxRoiPool MaxUnpool Resize RoiAlign Upsample
    Attention CausalConvWithState GRU GroupQueryAttention LSTM MRotaryEmbedding MultiHeadAttention
    RNN RotaryEmbedding
    """.split()  # noqa: SIM905
)


def is_arithmetic(node: OnnxNode) -> bool:
    # A norm's second and third outputs are statistics, which have a type of their own.
    is_plain_norm = node.op_type.endswith("Normalization") and not any(node.outputs[1:3])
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
