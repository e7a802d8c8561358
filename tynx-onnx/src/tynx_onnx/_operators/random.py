"""Random operators. They draw from tynx's generator, or from a node's own if it has a seed."""

from __future__ import annotations

import weakref

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where
from tynx.extend.graph import outside_trace
from tynx.extend.primitives import cumsum, softmax
from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import as_float, expect_rank, reshaped, tensor_dtype

_SEEDED: dict[int, tynx.Generator] = {}


def _generator(ctx: Context, seed: float | None) -> tynx.Generator | None:
    """As in ONNX Runtime, a seeded stream starts when a model is loaded, and each call goes on."""
    if seed is None:
        return None
    key = id(ctx.node)
    if key not in _SEEDED:
        with outside_trace():
            generator = tynx.Generator().manual_seed(int(np.float64(seed).view(np.uint64)))
        _SEEDED.setdefault(key, generator)
        weakref.finalize(ctx.node, _SEEDED.pop, key, None)
    return _SEEDED[key]


def _uniform(ctx: Context, shape: tuple[int, ...], seed: float | None) -> Tensor:
    return tynx.rand(shape, generator=_generator(ctx, seed), device=ctx.device)


@lowers("RandomUniform")
def random_uniform(
    ctx: Context,
    *,
    shape: list[int],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    generator, kind = _generator(ctx, seed), tensor_dtype(dtype)
    return tynx.rand(shape, generator=generator, dtype=kind, device=ctx.device) * (high - low) + low


@lowers("RandomNormal")
def random_normal(
    ctx: Context,
    *,
    shape: list[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    generator, kind = _generator(ctx, seed), tensor_dtype(dtype)
    return tynx.randn(shape, generator=generator, dtype=kind, device=ctx.device) * scale + mean


@lowers("RandomUniformLike", gradient=False)
def random_uniform_like(
    ctx: Context,
    x: Tensor,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    dtype = dtype or dtype_code(x.dtype)
    return random_uniform(ctx, shape=list(x.shape), dtype=dtype, high=high, low=low, seed=seed)


@lowers("RandomNormalLike", gradient=False)
def random_normal_like(
    ctx: Context,
    x: Tensor,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    dtype = dtype or dtype_code(x.dtype)
    return random_normal(ctx, shape=list(x.shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@lowers("Bernoulli", since=15, gradient=False)
def bernoulli(ctx: Context, p: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return (_uniform(ctx, p.shape, seed) < p).to(tensor_dtype(dtype) if dtype else p.dtype)


@lowers("Multinomial", since=7)
def multinomial(
    ctx: Context, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    expect_rank("an input", logits, 2)
    bounds = cumsum(softmax(as_float(logits.detach()), axis=1), axis=1).unsqueeze(1)
    draws = _uniform(ctx, (logits.shape[0], sample_size, 1), seed) * bounds[:, :, -1:]
    return (bounds[:, :, :-1] <= draws).sum(2).to(tensor_dtype(dtype))


def _unchanged(ctx: Context, x: Tensor) -> tuple[Tensor, Tensor | None]:
    # Until opset 10 the mask had the data's type.
    dtype = tynx.bool if ctx.opset >= 10 else x.dtype
    return x, tynx.ones_like(x, dtype=dtype) if ctx.wants(1) else None


@lowers("Dropout", since=12, gradient=(0,))
def dropout(
    ctx: Context,
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: bool = False,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if not training_mode:
        return _unchanged(ctx, x)
    if isinstance(ratio, Tensor):
        ratio = as_float(reshaped(ratio.detach()))
    elif not 0 <= ratio < 1:
        raise ValueError(f"expected a ratio in [0, 1), got {ratio}")
    kept = _uniform(ctx, x.shape, seed) >= ratio
    return keep_where(kept, (x / (1 - ratio)).to(x.dtype)), kept


# These versions leave the mode to the runtime. A model's `train()` switches them.
@lowers("Dropout", until=12, ignores=("is_test", "ratio"))
def dropout_for_inference(ctx: Context, x: Tensor) -> tuple[Tensor, Tensor | None]:
    return _unchanged(ctx, x)
