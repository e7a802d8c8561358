"""Mixtures of experts. Each token's experts are read on the host, so that only those compute."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tynx import Tensor
from tynx.extend.arrays import keep_where, slice_axis, transposed, unpacked, zeros_as
from tynx.extend.graph import is_tracing
from tynx.extend.primitives import gather, index_add, softmax, take
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.activations import gelu, swish
from tynx_onnx._operators.block_weights import mat_mul_n_bits
from tynx_onnx._operators.common import MICROSOFT, as_float, constant, expect_rank, reshaped
from tynx_onnx._operators.selection import top_k

_Kind: TypeAlias = Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"]
_Layer: TypeAlias = Callable[[Tensor, int], Tensor]
"""Multiplies rows by one expert's weight."""

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda x: x.relu(),
    "relu2": lambda x: x.relu() * x,
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}


@dataclass(frozen=True)
class _Activation:
    kind: _Kind
    alpha: float
    beta: float
    limit: float | None
    fusion: int
    limits_result: int

    def __call__(self, first: Tensor, third: Tensor | None) -> Tensor:
        if self.kind in _PLAIN:
            return _PLAIN[self.kind](first) if third is None else _PLAIN[self.kind](first) * third
        gate, linear, half = first, third, first.shape[1] // 2
        if linear is None:
            start, step = (half, 1) if self.fusion == 2 else (1, 2)
            gate, linear = (slice_axis(first, 1, at, half, step) for at in (0, start))
        if self.kind == "geglu":
            return gelu(gate, approximate="tanh") * linear
        limit = math.inf if self.limit is None else self.limit
        opening = swish(gate if self.limits_result else gate.clamp(max=limit), alpha=self.alpha)
        opening = opening.clamp(max=limit) if self.limits_result else opening
        return opening * (linear.clamp(-limit, limit) + self.beta)


def _mixed(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    count: int,
    layers: tuple[_Layer, _Layer, _Layer | None],
    activation: _Activation,
) -> Tensor:
    """The sum of each token's `chosen` experts, weighted by `shares`."""
    rows, (first, second, third) = reshaped(as_float(x), chosen.shape[0], x.shape[-1]), layers

    def expert(given: Tensor, index: int) -> Tensor:
        return second(activation(first(given, index), third and third(given, index)), index)

    total = zeros_as(rows)
    if is_tracing():  # A captured graph cannot read the choice, so there every expert computes.
        for index in range(count):
            total = total + expert(rows, index) * keep_where(chosen == index, shares).sum(1, True)
    else:
        choices, flat_shares = chosen.numpy().ravel(), reshaped(shares, chosen.numel(), 1)
        for index in np.unique(choices).tolist():
            places = np.flatnonzero(choices == index)
            tokens = constant(places // chosen.shape[1], chosen)
            share = take(flat_shares, constant(places, chosen), axis=0)
            result = expert(take(rows, tokens, axis=0), index) * share
            total = index_add(total, tokens, result, axis=0)
    return reshaped(total, *x.shape).to(x.dtype)


def _chosen(x: Tensor, logits: Tensor, weights: Tensor, k: int) -> Tensor:
    expect_rank("an input", x, 2, 3)
    expect_rank("the experts' weights", weights, 3)
    shape = math.prod(x.shape[:-1]), weights.shape[0]
    if logits.shape != shape:
        raise ValueError(f"expected router_probs of shape {list(shape)}, got {list(logits.shape)}")
    return top_k(logits.detach(), k)[1]


def _shares(logits: Tensor, chosen: Tensor, normalizes: int) -> Tensor:
    if normalizes:
        return softmax(gather(as_float(logits), chosen, axis=1), axis=1)
    return gather(softmax(as_float(logits), axis=1), chosen, axis=1)


def _with_bias(product: _Layer, bias: Tensor | None) -> _Layer:
    return product if bias is None else lambda x, index: product(x, index) + as_float(bias[index])


def _float_layer(weights: Tensor, bias: Tensor | None) -> _Layer:
    return _with_bias(lambda x, index: x @ transposed(as_float(weights[index])), bias)


@lowers("MoE", domain=MICROSOFT, eager=True)
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    b1: Tensor | None = None,
    w2: Tensor | None = None,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _Kind = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> Tensor:
    if w2 is None:
        raise ValueError("expected the input fc2_experts_weights")
    chosen = _chosen(x, logits, w1, k)
    layers = (
        _float_layer(w1, b1),
        _float_layer(w2, b2),
        None if w3 is None else _float_layer(w3, b3),
    )
    settings = activation_alpha, activation_beta, swiglu_limit, swiglu_fusion
    activation = _Activation(activation_type, *settings, swiglu_limit_after_activation)
    shares = _shares(logits, chosen, normalize_routing_weights)
    return _mixed(x, chosen, shares, w1.shape[0], layers, activation)


def _packed_layer(
    codes: Tensor | None,
    scales: Tensor | None,
    bias: Tensor | None,
    zeros: Tensor | None,
    bits: Any,
    accuracy_level: int,
) -> _Layer:
    if codes is None or scales is None:
        raise ValueError("expected the weights and the scales of each of the experts' layers")
    expect_rank("the experts' weights", codes, 3)
    expect_rank("the experts' scales", scales, 2, 3)
    outputs, inputs = codes.shape[1], codes.shape[2] * 8 // bits

    def by_blocks(x: Tensor, index: int) -> Tensor:
        blocks = scales.shape[2]
        weight = reshaped(codes[index], outputs, blocks, codes.shape[2] // blocks)
        given = x, weight, as_float(scales[index]), None if zeros is None else zeros[index]
        sizes = {"K": inputs, "N": outputs, "block_size": inputs // blocks, "bits": bits}
        return mat_mul_n_bits(*given, **sizes, accuracy_level=accuracy_level)

    def by_rows(x: Tensor, index: int) -> Tensor:
        zero = 1 << (bits - 1) if zeros is None else unpacked(zeros[index], bits)[:outputs, None]
        return (
            x
            @ transposed(unpacked(codes[index], bits).to(x.dtype) - zero)
            * scales[index].flatten()
        )

    return _with_bias(by_blocks if scales.ndim == 3 and scales.shape[2] > 1 else by_rows, bias)


@lowers("QMoE", domain=MICROSOFT, eager=True, ignores=("block_size",))
def quantized_mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    scales1: Tensor | None = None,
    b1: Tensor | None = None,
    w2: Tensor | None = None,
    scales2: Tensor | None = None,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    scales3: Tensor | None = None,
    b3: Tensor | None = None,
    zeros1: Tensor | None = None,
    zeros2: Tensor | None = None,
    zeros3: Tensor | None = None,
    router_weights: Tensor | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: _Kind = "relu",
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc2_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc3_expert_weight_bits: Literal[2, 4, 8] | None = None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: Literal[0] = 0,
    weights_prepacked: Literal[-1, 0] = -1,
) -> Tensor:
    chosen, bits = _chosen(x, logits, w1, k), expert_weight_bits
    layers = (
        _packed_layer(w1, scales1, b1, zeros1, fc1_expert_weight_bits or bits, accuracy_level),
        _packed_layer(w2, scales2, b2, zeros2, fc2_expert_weight_bits or bits, accuracy_level),
        None
        if w3 is None
        else _packed_layer(w3, scales3, b3, zeros3, fc3_expert_weight_bits or bits, accuracy_level),
    )
    settings = activation_alpha, activation_beta, swiglu_limit, swiglu_fusion
    activation = _Activation(activation_type, *settings, swiglu_limit_after_activation)
    if router_weights is None:  # ONNX Runtime's CPU kernel then normalises, asked or not.
        shares = _shares(logits, chosen, True)
    else:
        shares = gather(as_float(router_weights), chosen, axis=1)
        if normalize_routing_weights:
            sums = shares.sum(1, keepdim=True)
            shares = shares / keep_where(sums != 0, sums, 1)
    return _mixed(x, chosen, shares, w1.shape[0], layers, activation)


@lowers("GatedAdd", domain=MICROSOFT)
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    """Adds a shared expert's result."""
    return x + y * gate
