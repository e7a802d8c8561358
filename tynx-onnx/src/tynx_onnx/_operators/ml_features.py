"""The numeric preprocessing of `ai.onnx.ml`."""

from __future__ import annotations

import math
from typing import Literal

from tynx import Tensor
from tynx.extend.primitives import concat, take, where
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import ML, expect_rank, reshaped
from tynx_onnx._operators.ml_scores import table
from tynx_onnx._operators.padding import pad


def _per_feature(ctx: Context, name: str, numbers: list[float] | list[int], x: Tensor) -> Tensor:
    if len(numbers) != 1 and (not x.ndim or len(numbers) != x.shape[-1]):
        raise ValueError(f"expected 1 value in {name}, or one for each feature; got {len(numbers)}")
    return table(ctx, name, numbers, x.dtype)


@lowers("ArrayFeatureExtractor", domain=ML, moves=True)
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    x = reshaped(x, 1, x.shape[0]) if x.ndim == 1 else x
    return take(x, reshaped(indices, math.prod(indices.shape)), axis=x.ndim - 1)


@lowers("Binarizer", domain=ML, gradient=False)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@lowers("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: list[int]) -> Tensor:
    if len(inputs) != len(inputdimensions):
        raise ValueError(f"expected {len(inputdimensions)} inputs, got {len(inputs)}")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows, rest = (x.shape[0], x.shape[1:]) if x.ndim > 1 else (1, x.shape)
        x = reshaped(x.float(), rows, math.prod(rest))
        parts.append(pad(x, [0, width - x.shape[1]], 0, [1]))
    return concat(*parts, axis=1)


@lowers("Imputer", domain=ML)
def imputer(
    ctx: Context,
    x: Tensor,
    *,
    imputed_value_floats: list[float] | None = None,
    imputed_value_int64s: list[int] | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    is_float = x.dtype.is_floating_point
    imputed = (imputed_value_floats if is_float else imputed_value_int64s) or []
    replaced = replaced_value_float if is_float else replaced_value_int64
    is_missing = x != x if math.isnan(replaced) else x == replaced
    return where(is_missing, _per_feature(ctx, "the imputed values", imputed, x), x)


@lowers("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    expect_rank("features", x, 1, 2)
    x = x.float()
    terms = x * x if norm == "L2" else x.abs()
    size = x.amax(-1, True) if norm == "MAX" else terms.sum(-1, True)
    size = size.masked_fill(size == 0, 1)
    return x / (size.sqrt() if norm == "L2" else size)


@lowers("Scaler", domain=ML)
def scaler(
    ctx: Context, x: Tensor, *, offset: list[float] | None = None, scale: list[float] | None = None
) -> Tensor:
    x = x if x.dtype == "float64" else x.float()
    x = x - _per_feature(ctx, "offset", offset or [0.0], x)
    return (x * _per_feature(ctx, "scale", scale or [1.0], x)).float()
