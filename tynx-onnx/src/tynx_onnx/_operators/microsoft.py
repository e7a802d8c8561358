"""The fused layers of ONNX Runtime's domain, which optimised models carry."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend.arrays import transposed
from tynx.extend.primitives import add, sqrt, take
from tynx_onnx._ir import schemas
from tynx_onnx._operators import activations, convolution, linear, normalization
from tynx_onnx._operators._binding.registry import find, lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import MICROSOFT, as_float, counting, expect_rank, moved
from tynx_onnx._operators.windows import AutoPad

Activation = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "ParametricSoftplus",
    "Relu",
    "ScaledTanh",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
    "Celu",
]


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else add(x, bias)


@lowers("Gelu", domain=MICROSOFT)
@lowers("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(biased(x, bias))


@lowers("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(biased(x, bias), approximate="tanh")


@lowers("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@lowers("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    ctx: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    total = add(biased(x, bias), skip)
    y = normalization.layer_normalised(total, gamma, beta, epsilon, total.ndim - 1)
    if not ctx.wants(1) and not ctx.wants(2):
        return y, None, None, total
    mean, variance = normalization.moments(as_float(total), (total.ndim - 1,))
    return y, mean.float(), (1 / sqrt(variance + epsilon)).float(), total


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = add(biased(x, bias), skip)
    y, inverse = normalization.rms_norm(total, gamma, epsilon=epsilon)
    return y, tynx.zeros_like(inverse), inverse, total


@lowers("EmbedLayerNormalization", domain=MICROSOFT, ignores=("mask_index_type",))
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None,
    segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    expect_rank("input_ids", ids, 2)
    if word_embedding is None or position_embedding is None or gamma is None:
        raise ValueError("expected word_embedding, position_embedding and gamma")
    positions = counting(ids.shape[1], ids) if position_ids is None else position_ids.long()
    total = take(word_embedding, ids.long(), axis=0) + take(position_embedding, positions, axis=0)
    if segment_ids is not None and segment_embedding is not None:
        total = total + take(segment_embedding, segment_ids.long(), axis=0)
    lengths = tynx.zeros(ids.shape[0], device=ids.device) if mask is None else (mask == 1).sum(1)
    return normalization.layer_normalised(total, gamma, beta, epsilon, 2), lengths.int(), total


def _arranged(x: Tensor, transpose: int, batch_first: int) -> Tensor:
    x = moved(x, 0, x.ndim - 2) if batch_first else x
    return transposed(x) if transpose and x.ndim > 1 else x


@lowers("FusedMatMul", domain=MICROSOFT)
@lowers("TransposeMatMul", domain=MICROSOFT)
def fused_mat_mul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = _arranged(a, transA, transBatchA) @ _arranged(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


def _activation(name: Activation) -> Callable[..., Tensor]:
    """The lowering of the standard operator that was folded in."""
    lowering = find("", name, schemas.NEWEST_OPSET)
    return lowering.function if lowering else lambda x: x


@lowers("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = linear.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    function = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    taken = inspect.signature(function).parameters
    return function(y, **{k: v for k, v in given.items() if v is not None and k in taken})


@lowers("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_params: list[float] | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    y = convolution.conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    function = _activation(activation)
    names = list(inspect.signature(function).parameters)[1:]
    return function(biased(y, skip), **dict(zip(names, activation_params or [], strict=False)))
