"""Multi-head attention."""

from __future__ import annotations

import math
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.shapes import cat
from tynx.nn import init
from tynx.nn._functional import attention as functions
from tynx.nn._functional.linear import linear
from tynx.nn._functional.padding import pad
from tynx.nn._layers.base import Layer
from tynx.nn._layers.linear import Linear


class MultiheadAttention(Layer):
    """Attention in several heads, between projections of a query, a key and a value."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: expected heads that divide {embed_dim}, got {num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        joint = self.kdim == self.vdim == embed_dim
        self._add_parameter("in_proj_weight", (3 * embed_dim, embed_dim), device, dtype, joint)
        for name, size in (("q", embed_dim), ("k", self.kdim), ("v", self.vdim)):
            self._add_parameter(f"{name}_proj_weight", (embed_dim, size), device, dtype, not joint)
        self._add_parameter("in_proj_bias", (3 * embed_dim,), device, dtype, bias)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        for name in ("bias_k", "bias_v"):
            self._add_parameter(name, (1, 1, embed_dim), device, dtype, add_bias_kv)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name in ("bias_k", "bias_v"):
                init.xavier_normal_(parameter)
            elif name in ("in_proj_bias", "out_proj.bias"):
                init.zeros_(parameter)

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        joint, bias = self.in_proj_weight, self.in_proj_bias
        if joint is not None and query is key is value:
            return list(linear(query, joint, bias).chunk(3, -1))
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if joint is None else joint.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return list(map(linear, (query, key, value), weights, biases))

    def _mask(
        self, q: Tensor, k: Tensor, attn_mask: Tensor | None, padding: Tensor | None
    ) -> Tensor | None:
        """One additive mask for scores of shape (batch, heads, queries, keys)."""
        (batch, rows, _), columns, mask = q.shape, k.shape[1], None
        if attn_mask is not None:
            allowed = (rows, columns), (batch * self.num_heads, rows, columns)
            if attn_mask.shape != allowed[attn_mask.ndim == 3]:
                raise ShapeError(
                    f"MultiheadAttention: expected an attn_mask of shape {allowed[0]} or "
                    f"{allowed[1]}, got {attn_mask.shape}"
                )
            mask = functions.additive_mask(attn_mask, q, blocked=True)
            mask = mask.unflatten(0, (batch, self.num_heads)) if mask.ndim == 3 else mask
        if padding is not None:
            if padding.shape != (batch, columns):
                raise ShapeError(
                    f"MultiheadAttention: expected a key_padding_mask of shape {(batch, columns)}, "
                    f"got {padding.shape}"
                )
            hidden = functions.additive_mask(padding, q, blocked=True).reshape(batch, 1, 1, columns)
            mask = hidden if mask is None else mask + hidden
        return mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the weights. True in a bool mask keeps a pair from attending.

        `need_weights=False` is faster. As in PyTorch, `is_causal` only describes `attn_mask`.
        """
        if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
            raise ShapeError(
                "MultiheadAttention: expected a query, key and value of 2 or 3 dims, with a value "
                f"for each key; got {query.shape}, {key.shape} and {value.shape}"
            )
        if is_causal and attn_mask is None:
            raise ValueError(
                "MultiheadAttention: is_causal needs an attn_mask, such as "
                "Transformer.generate_square_subsequent_mask gives"
            )
        q, k, v = self._projected(query, key, value)
        if query.ndim == 2:
            q, k, v = (x.unsqueeze(0) for x in (q, k, v))
            key_padding_mask = None if key_padding_mask is None else key_padding_mask.unsqueeze(0)
        elif not self.batch_first:
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        if q.shape[0] != k.shape[0]:
            raise ShapeError(
                f"MultiheadAttention: expected one batch size with batch_first={self.batch_first}, "
                f"got shapes {query.shape} and {key.shape}"
            )
        mask = self._mask(q, k, attn_mask, key_padding_mask)
        if self.bias_k is not None:
            extras = (x.expand(q.shape[0], 1, -1) for x in (self.bias_k, self.bias_v))
            k, v = (cat(pair, 1) for pair in zip((k, v), extras, strict=True))
        if self.add_zero_attn:
            k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
        if mask is not None and (added := self.add_zero_attn + (self.bias_k is not None)):
            mask = pad(mask, (0, added))

        q, k, v = (
            x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v)
        )
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = functions.attention_weights(q, k, mask, 1 / math.sqrt(self.head_dim), p)
            heads, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            heads = functions.scaled_dot_product_attention(q, k, v, mask, p)
        order = (0, 2, 1, 3) if self.batch_first or query.ndim == 2 else (2, 0, 1, 3)
        output: Tensor = self.out_proj(heads.permute(order).flatten(2))
        if query.ndim == 2:
            return output.squeeze(0), None if weights is None else weights.squeeze(0)
        return output, weights
