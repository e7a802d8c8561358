"""What the models of `ai.onnx.ml` share: their rows, labels and last transforms.

The standard says little about binary classifiers. These follow ONNX Runtime, which the converters
are written against.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where
from tynx.extend.primitives import concat, take
from tynx_onnx._ir.values import Known, Value
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import expect_rank, reshaped

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def as_rows(x: Tensor) -> Tensor:
    """Float features `[rows, features]`. A vector is one row."""
    expect_rank("features", x, 1, 2)
    x = x if x.dtype == "float64" else x.float()
    return x if x.ndim == 2 else reshaped(x, 1, x.shape[0])


def table(ctx: Context, name: str, numbers: Any, dtype: str, *shape: int) -> Tensor:
    """An attribute's numbers as a tensor."""

    def build() -> Known:
        array = np.asarray(numbers, dtype)
        try:
            return Known(array.reshape(shape or -1))
        except ValueError:
            raise ValueError(f"expected {name} to fill {list(shape)}, got {array.size}") from None

    return ctx.tensor(ctx.remembered(build, (name, dtype, shape)))


def label_table(integers: list[int] | None, strings: list[str] | None) -> NDArray[Any]:
    if bool(integers) == bool(strings):
        raise ValueError("expected either integers or strings as the labels, and not both")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def labelled(ctx: Context, positions: Tensor, labels: NDArray[Any]) -> Value:
    if labels.dtype == object:
        return Known(labels[positions.numpy()], "string")
    if np.array_equal(labels, np.arange(len(labels))):
        return positions
    return take(ctx.tensor(labels), positions, axis=0)


def transformed(scores: Tensor, transform: Transform) -> Tensor:
    match transform:
        case "SOFTMAX":
            return scores.softmax(1)
        case "LOGISTIC":
            return scores.sigmoid()
        case "SOFTMAX_ZERO":
            powers = keep_where(scores.abs() > 1e-7, (scores - scores.amax(1, True)).exp())
            return powers / powers.sum(1, True)
        case "PROBIT":
            return math.sqrt(2) * _rough_erfinv(2 * scores - 1)
    return scores


def _rough_erfinv(x: Tensor) -> Tensor:
    """Winitzki's approximation, good to 0.2%. ONNX's reference and ONNX Runtime both use it."""
    log = ((1 - x) * (1 + x)).log()
    half = 2 / (3.14159 * 0.147) + log / 2
    return tynx.sign(x) * ((half * half - log / 0.147).sqrt() - half).sqrt()


def both_classes(score: Tensor, transform: Transform, is_probability: bool) -> Tensor:
    """Two columns from the positive class's one, which is a probability or else a margin."""
    if transform == "PROBIT":
        score, is_probability = transformed(score, transform), False
    if is_probability and transform != "LOGISTIC":
        return concat(1 - score, score, axis=1)
    pair = concat(-score, score, axis=1)
    return pair.sigmoid() if transform == "LOGISTIC" else pair
