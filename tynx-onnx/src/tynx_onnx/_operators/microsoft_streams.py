"""ONNX Runtime's operators for models with several residual streams, and their gates."""

from __future__ import annotations

import math

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where, transposed, zeros_as
from tynx.extend.primitives import scatter
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import MICROSOFT, as_float, reshaped


def _grouped(x: Tensor, branches: int) -> Tensor:
    """`[..., streams, features]`, from that or from `[..., streams * features]`."""
    if not branches:
        return as_float(x)
    if x.shape[-1] % branches:
        raise ValueError(f"expected features for {branches} branches, got shape {list(x.shape)}")
    return reshaped(as_float(x), *x.shape[:-1], branches, x.shape[-1] // branches)


def _per_stream(gates: Tensor, streams: Tensor) -> Tensor:
    if gates.ndim == streams.ndim:
        return as_float(gates)
    return _grouped(gates, streams.shape[-2])


def _normalised(x: Tensor, scale: Tensor | None, epsilon: float) -> Tensor:
    y = x / ((x * x).mean(-1, True) + epsilon).sqrt()
    if scale is None:
        return y
    rows = math.prod(scale.shape) // x.shape[-1]
    return y * reshaped(as_float(scale), rows, x.shape[-1])


@lowers("BranchwiseRMSNorm", domain=MICROSOFT)
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    return reshaped(_normalised(_grouped(x, num_branches), scale, epsilon), *x.shape).to(x.dtype)


@lowers("HyperConnectionPreMix", domain=MICROSOFT)
def pre_mix(
    x: Tensor, gates: Tensor, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Tensor:
    streams = _grouped(x, num_branches)
    return (reduction_scale * (streams * _per_stream(gates, streams)).sum(-2)).to(x.dtype)


@lowers("HyperConnectionPostMix", domain=MICROSOFT)
def post_mix(
    x: Tensor, block: Tensor, gates: Tensor, mix: Tensor | None = None, *, num_branches: int = 0
) -> Tensor:
    streams = _grouped(x, num_branches)
    mixed = streams if mix is None else transposed(as_float(mix)) @ streams
    y = mixed + _per_stream(gates, streams) * as_float(block).unsqueeze(-2)
    return reshaped(y, *x.shape).to(x.dtype)


@lowers("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    scaled = (as_float(x) * (alpha if scale is None else reshaped(as_float(scale)))).to(x.dtype)
    return scaled * scaled.sigmoid()


@lowers("EngramGate", domain=MICROSOFT)
def engram_gate(
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_scale: Tensor,
    query_scale: Tensor,
    output_scale: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    keys = _normalised(as_float(key), key_scale, epsilon)
    dot = (keys * _normalised(as_float(query), query_scale, epsilon)).sum(-1, True)
    dot = dot / math.sqrt(key.shape[-1])
    gated = (tynx.sign(dot) * dot.abs().clamp(min=1e-6).sqrt()).sigmoid() * value.unsqueeze(2)
    return gated.to(key.dtype), _normalised(gated, output_scale, epsilon).to(key.dtype)


def _among_best(scores: Tensor, k: int) -> Tensor:
    best = scores.topk(k, 1).indices
    return (
        scatter(zeros_as(scores), best, zeros_as(scores, best.shape) + 1, axis=1, reduce="set") > 0
    )


@lowers("MoEGroupRouter", domain=MICROSOFT)
def group_router(
    ctx: Context,
    x: Tensor,
    bias: Tensor,
    projection: Tensor | None = None,
    *,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    top_k: int,
    topk_group: int = 1,
) -> tuple[Tensor | None, ...]:
    logits = as_float(x) if projection is None else as_float(x) @ transposed(as_float(projection))
    rows, experts = math.prod(logits.shape[:-1]), logits.shape[-1]
    weights = reshaped(logits, rows, experts).sigmoid()
    if not ctx.wants(0):
        return None, weights + bias, weights
    groups = reshaped((weights + bias).detach(), rows, n_group, experts // n_group)
    merits = groups.topk(min(group_topk, groups.shape[2]), 2).values.sum(2)
    allowed = keep_where(_among_best(merits, topk_group).unsqueeze(2), groups, -math.inf)
    chosen = _among_best(reshaped(allowed, rows, experts), top_k)
    return (keep_where(chosen, weights.clamp(min=1e-20).log(), router_sentinel).to(x.dtype),)
