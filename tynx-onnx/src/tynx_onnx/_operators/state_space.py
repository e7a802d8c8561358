"""Sequence layers that carry a state from one call to the next."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from tynx import Tensor
from tynx.extend.arrays import pieces, slice_axis, zeros_as
from tynx.extend.primitives import concat
from tynx_onnx._operators import delta_rule
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.activations import softplus, swish
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    as_float,
    expanded,
    expect_rank,
    permuted,
    reshaped,
)
from tynx_onnx._operators.convolution import conv
from tynx_onnx._operators.normalization import rms_norm

Rule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]


def _initial_state(past: Tensor | None, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if past is not None and past.shape != shape:
        raise ValueError(f"expected a past state of shape {list(shape)}, got {list(past.shape)}")
    return zeros_as(like, shape) if past is None else past


@lowers("CausalConvWithState", since=27)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    expect_rank("an input", x, 3)
    expect_rank("a weight", weight, 3)
    length, history = x.shape[2], (weight.shape[2] - 1) * dilation
    joined = concat(_initial_state(past, x, (*x.shape[:2], history)), x, axis=2)
    if length == 0:
        return x, joined
    bias = None if bias is None else as_float(bias)
    y = conv(as_float(joined), as_float(weight), bias, dilations=[dilation], group=x.shape[1])
    y = y if activation == "none" else swish(y)
    return y.to(x.dtype), slice_axis(joined, 2, length, history)


@lowers("CausalConvWithState", domain=MICROSOFT)
def microsoft_causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    if not channels_last:
        return causal_conv(x, weight, bias, past, activation=activation, dilation=dilation)
    past = None if past is None else past.flatten(2).transpose(1, 2)
    results = causal_conv(
        x.flatten(2).transpose(1, 2), weight, bias, past, activation=activation, dilation=dilation
    )
    return tuple(reshaped(y.transpose(1, 2), y.shape[0], y.shape[2], *x.shape[2:]) for y in results)


def _heads(x: Tensor, count: int, states: int) -> Tensor:
    """`[batch, time, count × size]` as `[batch, states, heads of each state, time, size]`."""
    expect_rank("an input", x, 3)
    if count < 1 or x.shape[2] % count:
        raise ValueError(f"expected a number of heads that divides {x.shape[2]}, got {count}")
    if states < 1 or (count % states and states % count):
        raise ValueError(f"expected a multiple or a divisor of {states} heads, got {count}")
    (batch, time), size = x.shape[:2], x.shape[2] // count
    split = permuted(reshaped(as_float(x), batch, time, count, 1, size), 0, 2, 3, 1, 4)
    repeated = expanded(split, max(states // count, 1), time, size)
    return reshaped(repeated, batch, states, max(count // states, 1), time, size)


def _expect_gates(rule: Rule, decay: Tensor | None, beta: Tensor | None) -> None:
    if (decay is not None, beta is not None) != ("gated" in rule, "delta" in rule):
        raise ValueError(f"expected decay and beta exactly where the rule {rule} uses them")


def _attend(
    q: Tensor,
    k: Tensor,
    value: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    scale: float,
    keeps_states: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`q` and `k` have been through `_heads`, and the rest are `[batch, time, heads × size]`."""
    batch, heads, _, length, size = k.shape
    v = _heads(value, heads, heads)
    state = _initial_state(past, value, (batch, heads, size, v.shape[4]))
    sequence = delta_rule.Sequences(
        q * (scale or size**-0.5),
        k,
        v,
        None if decay is None else _heads(decay, heads, heads),
        None if beta is None else _heads(beta, beta.shape[-1], heads),
    )
    y, states = delta_rule.scan(sequence, as_float(state).unsqueeze(2), keeps_states)
    y = reshaped(permuted(y, 0, 3, 1, 2, 4), batch, length, heads * y.shape[2] * y.shape[4])
    trajectory = None
    if keeps_states:
        trajectory = concat(*states, axis=2)[:, :, 1:].transpose(1, 2).to(state.dtype)
    return y.to(value.dtype), states[-1][:, :, 0].to(state.dtype), trajectory


@lowers("LinearAttention", since=27, ignores=("chunk_size",))
def linear_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: Rule = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    _expect_gates(update_rule, decay, beta)
    heads = v_num_heads or kv_num_heads
    if kv_num_heads < 1 or heads % kv_num_heads or q_num_heads % kv_num_heads:
        raise ValueError(
            f"expected multiples of {kv_num_heads} heads, got {q_num_heads} and {heads}"
        )
    # Here each query head is repeated as often as its key, however many there are.
    repeated = q_num_heads * heads // kv_num_heads
    q = _heads(query, q_num_heads, repeated)
    q = reshaped(q, q.shape[0], heads, repeated // heads, *q.shape[3:])
    k = _heads(key, kv_num_heads, heads)
    return _attend(q, k, value, past, decay, beta, scale, ctx.wants(2))


@lowers("LinearAttention", domain=MICROSOFT, ignores=("chunk_size",))
def microsoft_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Rule = "gated_delta",
) -> tuple[Tensor | None, ...]:
    decay, beta = (
        decay if "gated" in update_rule else None,
        beta if "delta" in update_rule else None,
    )
    _expect_gates(update_rule, decay, beta)
    q = _heads(query, q_num_heads, kv_num_heads)
    k = _heads(key, min(key.shape[-1] // max(q.shape[4], 1), kv_num_heads), kv_num_heads)
    return _attend(q, k, value, past, decay, beta, scale)[:2]


@lowers("GatedDeltaNet", domain=MICROSOFT, ignores=("chunk_size",))
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    boundaries: list[int] | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    past: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    beta_activation: Literal["none", "sigmoid"] = "none",
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: Literal[0] = 0,
    update_rule: Rule = "gated_delta",
) -> tuple[Tensor, Tensor]:
    if key is None or value is None:
        query, key, value = _unpacked(query, past)
    expect_rank("a value", value, 3, 4)
    lead, heads, key_heads = value.shape[:-2], value.shape[-2], key.shape[-2]
    decay, beta = (
        decay if "gated" in update_rule else None,
        beta if "delta" in update_rule else None,
    )
    _expect_gates(update_rule, decay, beta)
    q, k = as_float(query), as_float(key)
    if qk_l2_norm:
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-12).rsqrt() for x in (q, k))
    if beta is not None and beta_activation == "sigmoid":
        beta = as_float(beta).sigmoid()
    if decay is not None and gate_activation != "none":
        if a_log is None or dt_bias is None:
            raise ValueError(f"expected a_log and dt_bias, for the activation {gate_activation}")
        rate, raw = along(a_log.exp(), 0, 2), as_float(decay).reshape(*lead, heads, -1)
        raw = raw + dt_bias.reshape(heads, -1)
        is_bounded = gate_activation in ("sigmoid", "kda")
        decay = gate_lower_bound * (rate * raw).sigmoid() if is_bounded else -rate * softplus(raw)
    rows = [x if x is None else x.flatten(len(lead)) for x in (q, k, as_float(value), decay, beta)]

    def run(parts: list[Any], state: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k = (_heads(x, key_heads, heads) for x in parts[:2])
        state = None if state is None else state.transpose(2, 3)
        y, state, _ = _attend(q, k, parts[2], state, parts[3], parts[4], scale)
        return y, state.transpose(2, 3)

    if boundaries is None:
        if len(lead) == 1 and past is None:
            raise ValueError("expected initial_state or cu_seqlens, to tell the batch size")
        batch = lead[0] if len(lead) == 2 or past is None else past.shape[0]
        length = math.prod(lead) // batch
        y, state = run(
            [x if x is None else reshaped(x, batch, length, x.shape[-1]) for x in rows], past
        )
        return reshaped(y, *value.shape).to(value.dtype), state
    if (
        len(lead) != 1
        or boundaries != sorted(boundaries)
        or boundaries[:1] + boundaries[-1:] != [0, lead[0]]
    ):
        raise ValueError(f"expected cu_seqlens that rise from 0 to {lead[0]}, got {boundaries}")
    results = [
        run(
            [x if x is None else x[None, a:b] for x in rows],
            None if past is None else past[i : i + 1],
        )
        for i, (a, b) in enumerate(pairwise(boundaries))
    ]
    y = reshaped(concat(*(y for y, _ in results), axis=1), *value.shape)
    return y.to(value.dtype), concat(*(state for _, state in results), axis=0)


def _unpacked(packed: Tensor, state: Tensor | None) -> list[Tensor]:
    """The queries, keys and values, whose sizes only the state tells."""
    if state is None or state.ndim != 4:
        raise ValueError("expected a key and a value, or else a 4-d initial_state")
    _, heads, value_size, key_size = state.shape
    width = (packed.shape[-1] - heads * value_size) // 2
    parts = pieces(packed, packed.ndim - 1, [width, width, heads * value_size])
    sizes = key_size, key_size, value_size
    return [
        reshaped(x, *x.shape[:-1], x.shape[-1] // n, n) for x, n in zip(parts, sizes, strict=True)
    ]


@lowers("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    decay = decay_scale * softplus(as_float(a) + dt_bias)
    return decay.to(a.dtype), None if b is None else b.sigmoid()


@lowers("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Tensor:
    expect_rank("a scale", scale, 1)
    size = scale.shape[0]
    if not x.ndim or not size or x.shape[-1] % size:
        raise ValueError(f"expected rows of a multiple of {size}, got shape {list(x.shape)}")
    groups = reshaped(as_float(x), *x.shape[:-1], x.shape[-1] // size, size)
    normal = reshaped(rms_norm(groups, as_float(scale), epsilon=epsilon)[0], *x.shape)
    opening = as_float(gate).sigmoid() if activation == "sigmoid" else swish(as_float(gate))
    return (normal * opening).to(x.dtype)
