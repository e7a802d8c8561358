"""ONNX Runtime's own operators on images, among them those of optimised Stable Diffusion files."""

from __future__ import annotations

from typing import Literal

from tynx import Tensor
from tynx.extend.arrays import keep_where, pieces
from tynx.extend.primitives import take
from tynx_onnx._operators import activations, convolution, normalization, pooling
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    MICROSOFT,
    along,
    as_float,
    clamped,
    counting,
    expect_length,
    expect_rank,
    moved,
    permuted,
    reshaped,
)
from tynx_onnx._operators.indexing import checked
from tynx_onnx._operators.windows import AutoPad


@lowers("BiasAdd", domain=MICROSOFT)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@lowers("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    if x.shape[-1] % 2:
        raise ValueError(f"expected an even number of features, got shape {list(x.shape)}")
    values, gates = pieces(x + bias, x.ndim - 1, [x.shape[-1] // 2] * 2)
    return values * activations.gelu(gates)


@lowers("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    expect_rank("X", x, 4)
    y = as_float(moved(x, 3, 1) if channels_last else x)
    y = normalization.group_norm(y, gamma, beta, num_groups=groups, epsilon=epsilon)
    y = (activations.swish(y) if activation else y).to(x.dtype)
    return moved(y, 1, 3) if channels_last else y


@lowers("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    expect_rank("skip", skip, 2, 4)
    channels = 3 if channels_last else 1
    if skip.ndim == 2:
        skip = moved(reshaped(skip, *skip.shape, 1, 1), 1, channels)
    total = x + skip if bias is None else x + skip + along(bias, channels, 4)
    y = group_norm(
        total,
        gamma,
        beta,
        activation=activation,
        groups=groups,
        channels_last=channels_last,
        epsilon=epsilon,
    )
    return y, total


@lowers("NhwcConv", domain=MICROSOFT)
def nhwc_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """The weight has its channels last too, whatever the schema's text says."""
    y = convolution.conv(
        moved(x, x.ndim - 1, 1),
        moved(weight, weight.ndim - 1, 1),
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return moved(y, 1, y.ndim - 1)


@lowers("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_dynamic_pads(
    x: Tensor,
    weight: Tensor,
    pads: list[int] | None = None,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    return convolution.conv_transpose(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        pads=pads,
        strides=strides,
    )


@lowers("MaxpoolWithMask", domain=MICROSOFT, ignores=("storage_order",))
def max_pool_with_mask(
    ctx: Context,
    x: Tensor,
    mask: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """The mask marks padding at the ends of rows. A window of padding gives the least float."""
    shown = keep_where(mask != 0, x, -3.4028234663852886e38)
    return pooling.max_pool(
        ctx, shown, kernel_shape=kernel_shape, auto_pad=auto_pad, pads=pads, strides=strides
    )[0]


def _samples(start: Tensor, end: Tensor, count: int, size: int) -> Tensor:
    """Evenly spaced coordinates, with a row for each box. A lone one is in the middle."""
    if count == 1:
        return 0.5 * (start + end) * (size - 1)
    step = (end - start) * (size - 1) / (count - 1)
    between = start * (size - 1) + counting(count, start).to(start.dtype) * step
    is_last = counting(count, start) == count - 1
    return keep_where(~is_last, between) + keep_where(is_last, end * (size - 1))


@lowers("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    crop_size: list[int],
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Tensor:
    expect_rank("X", x, 4)
    expect_rank("rois", rois, 2)
    expect_length("crop_size", crop_size, 2)
    (images, channels, height, width), boxes = x.shape, rois.shape[0]
    top, left, bottom, right = pieces(rois, 1, [1] * 4)
    ys = reshaped(_samples(top, bottom, crop_size[0], height), boxes, crop_size[0], 1)
    xs = reshaped(_samples(left, right, crop_size[1], width), boxes, 1, crop_size[1])
    inside = (ys >= 0) & (ys <= height - 1) & (xs >= 0) & (xs <= width - 1)
    ys, xs = clamped(ys.nan_to_num(), 0, height - 1), clamped(xs.nan_to_num(), 0, width - 1)
    pixels = reshaped(permuted(x, 0, 2, 3, 1), images * height * width, channels)
    image = along(checked(batch_indices.long(), images), 0, 3)

    def at(row: Tensor, column: Tensor) -> Tensor:
        return take(pixels, (image * height + row.long()) * width + column.long(), axis=0)

    def between(first: Tensor, second: Tensor, where: Tensor) -> Tensor:
        return first + (second - first) * (where - where.floor()).unsqueeze(3)

    if mode == "nearest":
        y = at((ys + 0.5).floor(), (xs + 0.5).floor())
    else:
        upper, lower = (
            between(at(row, xs.floor()), at(row, xs.ceil()), xs) for row in (ys.floor(), ys.ceil())
        )
        y = between(upper, lower, ys)
    return permuted(keep_where(inside.unsqueeze(3), y, extrapolation_value), 0, 3, 1, 2)
