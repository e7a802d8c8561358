"""Scaled dot-product attention."""

from __future__ import annotations

import math

from tynx import _dtypes
from tynx._dim import same
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.shapes import broadcast_shapes
from tynx._primitives.attention import attention
from tynx._primitives.checks import broadcasts_to
from tynx._primitives.decoder import causal_attention
from tynx._primitives.elementwise import keep_where
from tynx._primitives.sources import filled, positions, scalar
from tynx.nn._functional.dropout import dropout, expect_probability


def additive_mask(mask: Tensor, like: Tensor, blocked: bool) -> Tensor:
    """A mask to add to scores. A bool mask's elements that equal `blocked` become -inf."""
    if mask.dtype.is_floating_point:
        return mask.to(like.dtype)
    if mask.dtype is not _dtypes.bool_:
        raise DTypeError(f"expected a bool or floating-point attention mask, got {mask.dtype}")
    return keep_where(~mask if blocked else mask, scalar(0, like.dtype, like.device), -math.inf)


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, dropout_p: float
) -> Tensor:
    """`softmax(query keyᵀ · scale + mask)`, after dropout."""
    scores = query @ key.mT * scale
    return dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)


def _four_axes(x: Tensor, lead: Shape, spread: bool) -> Tensor:
    """`x` with two leading axes: those of `lead` if `spread`, and else ones that broadcast."""
    if not same(x.shape[:-2], lead) and (spread or len(lead) > 2):
        x = x.expand(*lead, *x.shape[-2:])
    if x.ndim == 4:
        return x
    padded = (1,) * (4 - x.ndim) + x.shape
    return x.reshape(math.prod(padded[:-3]), *padded[-3:])


def _needs_no_mask(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Whether the operands are as `causal_attention` takes them, which needs no matrix."""
    return (
        query.ndim == key.ndim == value.ndim == 4
        and same(key.shape[:3], value.shape[:3])
        and same(query.shape[0], key.shape[0])
        and (grouped or same(query.shape[1], key.shape[1]))
        and key.shape[2] > 0
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query keyᵀ · scale + mask) value`. True in a bool mask lets a pair attend.

    A query that may attend to nothing gives zeros.
    """
    name = "scaled_dot_product_attention"
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        shapes = f"{query.shape}, {key.shape} and {value.shape}"
        raise ShapeError(f"{name}: expected shapes (…, length, features), got {shapes}")
    if is_causal and attn_mask is not None:
        raise ValueError(f"{name}: expected attn_mask or is_causal, got both")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    if is_causal and not dropout_p and _needs_no_mask(query, key, value, enable_gqa):
        starts = filled(query.shape[:1], 0, _dtypes.int64, query.device)
        return causal_attention(query, key, value, starts, scale=scale, window=0)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    lead = broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    rows, columns = query.shape[-2], key.shape[-2]
    mask = attends = None
    if is_causal:
        future = positions(rows, query.device).unsqueeze(1) < positions(columns, query.device)
        mask = additive_mask(future, query, blocked=True)
    elif attn_mask is not None:
        if not broadcasts_to(attn_mask.shape, scores := (*lead, rows, columns)):
            raise ShapeError(f"{name}: expected a mask for {scores}, got shape {attn_mask.shape}")
        mask = additive_mask(attn_mask, query, blocked=False)
        mask = mask.reshape((1,) * (2 - mask.ndim) + mask.shape)
        attends = (mask != -math.inf).any(-1, keepdim=True)
        mask = keep_where(attends, mask)
    if expect_probability(dropout_p):
        result = attention_weights(query, key, mask, scale, dropout_p) @ value
    else:
        operands = [_four_axes(x, lead, spread=True) for x in (query, key, value)]
        operands += [] if mask is None else [_four_axes(mask, lead, spread=False)]
        result = attention(*operands, scale=scale)
        result = result if len(lead) == 2 else result.reshape(*lead, *result.shape[2:])
    return result if attends is None else keep_where(attends, result)
