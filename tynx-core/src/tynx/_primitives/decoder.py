"""The layers of a language model: RMS norm, rotary embedding, and causal attention over a cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tynx import _dtypes
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives.attention import attention, attention_backward
from tynx._primitives.checks import FLOAT, common_dtype, expect_dtype, expect_rank, expect_shape
from tynx._primitives.elementwise import keep_where, sqrt, widened
from tynx._primitives.movement import concat, expand, reshape, slice_axis
from tynx._primitives.sources import filled, positions, zeros_as


def _rms_norm_rule(x: Operand, weight: Operand, eps: float) -> Result:
    expect_rank("an input", x, 1)
    expect_shape("a weight", weight, x.shape[-1:])
    return x.shape, common_dtype(FLOAT, x, weight)


def _rms_backward_rule(g: Operand, x: Operand, weight: Operand, eps: float) -> Result:
    expect_shape("a gradient", g, _rms_norm_rule(x, weight, eps)[0])
    return x.shape, common_dtype(FLOAT, g, x)


def _root_mean_square(x: Tensor, eps: float) -> Tensor:
    return sqrt((x * x).mean(-1, keepdim=True) + eps)


def _normalised(x: Tensor, eps: float) -> Tensor:
    return widened(x) / _root_mean_square(widened(x), eps)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_normalised(x, eps) * widened(weight)).to(x.dtype)


def _weight_gradient(g: Tensor, y: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return g * _normalised(x, eps).to(x.dtype)


def _rms_norm_backward(g: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    scaled, unit = widened(g) * widened(weight), _normalised(x, eps)
    across = scaled - unit * (scaled * unit).mean(-1, keepdim=True)
    return (across / _root_mean_square(widened(x), eps)).to(x.dtype)


rms_norm = Primitive(
    "rms_norm",
    _rms_norm_rule,
    each(lambda g, y, x, weight, eps: rms_norm_backward(g, x, weight, eps=eps), _weight_gradient),
    Keeps.INPUTS,
    decomposition=_rms_norm,
)
rms_norm_backward: Primitive = Primitive(
    "rms_norm_backward", _rms_backward_rule, decomposition=_rms_norm_backward
)


def _rotary_rule(x: Operand, cos: Operand, sin: Operand, interleaved: bool) -> Result:
    if (
        (len(x.shape), len(cos.shape)) != (4, 3)
        or cos.shape[0] not in (x.shape[0], 1)
        or cos.shape[1] != x.shape[2]
        or 2 * cos.shape[2] > x.shape[3]
    ):
        raise ShapeError(
            f"expected shapes (b, h, m, d) and (b or 1, m, up to d / 2), got {x.shape} and "
            f"{cos.shape}"
        )
    expect_shape("sines", sin, cos.shape)
    return x.shape, common_dtype(FLOAT, x, cos, sin)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[2]
    cos, sin = (part.unsqueeze(1) for part in (cos, sin))
    first, second = (
        slice_axis(x, 3, half, pairs, 2) if interleaved else slice_axis(x, 3, half * pairs, pairs)
        for half in (0, 1)
    )
    turned = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        woven = concat(*(reshape(half, shape=(*half.shape, 1)) for half in turned), axis=4)
        turned = [reshape(woven, shape=(*x.shape[:3], 2 * pairs))]
    return concat(*turned, slice_axis(x, 3, 2 * pairs, x.shape[3] - 2 * pairs), axis=3)


rotary: Primitive = Primitive(
    "rotary",
    _rotary_rule,
    each(lambda g, y, x, cos, sin, **how: rotary(g, cos, -sin, **how)),
    Keeps.INPUTS,
    decomposition=_rotary,
    differentiable=1,
)


def _causal_rule(
    q: Operand, k: Operand, v: Operand, starts: Operand, scale: float, window: int
) -> Result:
    if (
        any(len(operand.shape) != 4 for operand in (q, k, v))
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or k.shape[:3] != v.shape[:3]
        or k.shape[1] == 0
        or q.shape[1] % k.shape[1]
    ):
        raise ShapeError(
            f"expected shapes (b, h, m, d), (b, g, n, d) and (b, g, n, e) where g divides h, got "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    expect_dtype("starts", starts, _dtypes.int64)
    expect_shape("starts", starts, q.shape[:1])
    return (*q.shape[:3], v.shape[3]), common_dtype(FLOAT, q, k, v)


def _causal_backward_rule(g: Operand, *operands: Operand, **settings: Any) -> list[Result]:
    expect_shape("a gradient", g, causal_attention.rule(*operands, **settings)[0])
    return [(operand.shape, common_dtype(FLOAT, g, operand)) for operand in operands[:3]]


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """The heads that share keys, as one head with their queries in turn."""
    return reshape(x, shape=(*k.shape[:2], x.shape[1] // k.shape[1] * x.shape[2], x.shape[3]))


def _causal_mask(q: Tensor, k: Tensor, starts: Tensor, window: int) -> Tensor:
    (batch, heads, count, _), length, device = q.shape, k.shape[2], q.device
    at = reshape(starts, shape=(batch, 1, 1, 1)) + positions(count, device).unsqueeze(1)
    at = at.minimum(filled((), length - 1, _dtypes.int64, device)).maximum(zeros_as(at, ()))
    behind = at - positions(length, device)
    seen = (behind >= 0) & (behind < window) if window else behind >= 0
    mask = keep_where(seen, zeros_as(q, ()), -math.inf)
    sharing = heads // k.shape[1]
    mask = expand(mask, shape=(batch, sharing, count, length))
    return reshape(mask, shape=(batch, 1, sharing * count, length))


def _causal(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float, window: int) -> Tensor:
    y = attention(_grouped(q, k), k, v, _causal_mask(q, k, starts, window), scale=scale)
    return reshape(y, shape=(*q.shape[:3], v.shape[3]))


def _causal_backward(*operands: Tensor, scale: float, window: int) -> Sequence[Tensor]:
    g, q, k, v, starts = operands
    given = _grouped(g, k), _grouped(q, k), k, v, _causal_mask(q, k, starts, window)
    queries, keys, values = attention_backward.many(*given, scale=scale)
    return [reshape(queries, shape=q.shape), keys, values]


causal_attention: Primitive = Primitive(
    "causal_attention",
    _causal_rule,
    lambda g, y, needs, *operands, **how: causal_attention_backward.many(g, *operands, **how),
    Keeps.INPUTS,
    decomposition=_causal,
    differentiable=3,
)
causal_attention_backward: Primitive = Primitive(
    "causal_attention_backward", _causal_backward_rule, decomposition=_causal_backward, results=3
)
