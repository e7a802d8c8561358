"""Operators that were experimental until opset 10, and that old files still carry."""

from __future__ import annotations

from tynx import Tensor
from tynx_onnx._operators import activations, shapes
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import along, constant, expect_length, expect_rank


@lowers("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@lowers("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return activations.tanh(x * beta) * alpha


@lowers("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return activations.softplus(x * beta) * alpha


@lowers("ImageScaler")
def image_scaler(x: Tensor, *, bias: list[float] | None = None, scale: float = 1.0) -> Tensor:
    expect_rank("an input", x, 4)
    return x * scale + along(constant(bias, x), 1, 4) if bias else x * scale


@lowers("Crop")
def crop(x: Tensor, *, border: list[int], scale: list[int] | None = None) -> Tensor:
    expect_rank("an input", x, 4)
    expect_length("border", border, 4)
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return shapes.slice_(x, [top, left], [top + height, left + width], [2, 3])


lowers("DynamicSlice", moves=True)(shapes.slice_)
