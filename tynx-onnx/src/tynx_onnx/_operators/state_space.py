"""Sequence layers that carry a state from one call to the next."""

from __future__ import annotations

import math
from typing import Literal

import tynx
from tynx import Tensor
from tynx.extend.arrays import pieces, slice_axis, zeros_as
from tynx.extend.primitives import concat
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.activations import swish
from tynx_onnx._operators.common import as_float, expanded, expect_rank, reshaped
from tynx_onnx._operators.convolution import conv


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


def _heads(x: Tensor, count: int, repeats: int = 1) -> Tensor:
    """`[batch, time, heads × size]` as `[batch, time, heads × repeats, 1, size]`."""
    expect_rank("an input", x, 3)
    if count < 1 or x.shape[2] % count:
        raise ValueError(f"expected a number of heads that divides {x.shape[2]}, got {count}")
    lead, size = x.shape[:2], x.shape[2] // count
    repeated = expanded(reshaped(as_float(x), *lead, count, 1, size), repeats, size)
    return reshaped(repeated, *lead, count * repeats, 1, size)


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
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if (decay is not None, beta is not None) != ("gated" in update_rule, "delta" in update_rule):
        raise ValueError(f"expected decay and beta exactly where the rule {update_rule} uses them")
    heads = v_num_heads or kv_num_heads
    if kv_num_heads < 1 or heads % kv_num_heads or q_num_heads % kv_num_heads:
        raise ValueError(
            f"expected multiples of {kv_num_heads} heads, got {q_num_heads} and {heads}"
        )
    q, k = (
        _heads(x, n, heads // kv_num_heads) for x, n in ((query, q_num_heads), (key, kv_num_heads))
    )
    v, (batch, length), size = _heads(value, heads), query.shape[:2], k.shape[4]
    # The query heads that share a state are the rows of one product.
    q = reshaped(q, batch, length, heads, q.shape[2] // heads, size) * (scale or size**-0.5)
    state = _initial_state(past, query, (batch, heads, size, v.shape[4]))
    state_dtype, state = state.dtype, as_float(state).unsqueeze(1)

    def steps(x: Tensor) -> list[Tensor]:
        return pieces(x, 1, [1] * int(length))

    fades = None if decay is None else steps(_heads(decay, heads).exp().transpose(3, 4))
    rates = None if beta is None else steps(_heads(beta, beta.shape[-1]))
    outputs, states = [zeros_as(q, (batch, 0, *q.shape[2:4], v.shape[4]))], [state[:, :0]]
    for step, (asked, address, update) in enumerate(zip(*map(steps, (q, k, v)), strict=True)):
        state = state if fades is None else state * fades[step]
        update = update if rates is None else rates[step] * (update - address @ state)
        state = state + address.transpose(3, 4) * update
        outputs.append(asked @ state)
        states += [state] * ctx.wants(2)
    y = tynx.cat(outputs, 1)
    y = reshaped(y, batch, length, math.prod(y.shape[2:])).to(query.dtype)
    trajectory = tynx.cat(states, 1).to(state_dtype) if ctx.wants(2) else None
    return y, state[:, 0].to(state_dtype), trajectory
