"""Convolution, its transpose, and Col2Im."""

from __future__ import annotations

import math
from typing import Any

from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import Window
from tynx.extend.primitives import add
from tynx.extend.sizes import size_max
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import along, expect_length, expect_rank, reshaped
from tynx_onnx._operators.windows import (
    AutoPad,
    per_axis,
    spans,
    spatial_shape,
    split_padding,
    window_over,
)


def kernel_of(weight: Tensor, kernel_shape: list[int] | None) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError(
            f"expected a weight with kernel_shape={kernel_shape}, got shape {list(weight.shape)}"
        )
    return weight.shape[2:]


def conv_settings(window: Window, groups: int) -> dict[str, Any]:
    settings: dict[str, Any] = window._asdict()
    del settings["kernel"]
    return settings | {"groups": groups}


@lowers("Conv")
def conv(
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
    kernel = kernel_of(weight, kernel_shape)
    window = window_over(spatial_shape(x), kernel, strides, pads, dilations, auto_pad)
    operands = (x, weight) if bias is None else (x, weight, bias)
    return primitives.conv(*operands, **conv_settings(window, group))


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    size, rank = spatial_shape(x), x.ndim - 2
    explicit = pads if auto_pad in ("NOTSET", "") else None
    window = window_over(size, kernel_of(weight, kernel_shape), strides, explicit, dilations)
    extra = per_axis("output_padding", output_padding, rank, 0)
    covered = [(n - 1) * s + k for n, s, k in zip(size, window.strides, spans(window), strict=True)]
    whole = [n + more for n, more in zip(covered, extra, strict=True)]

    if output_shape or auto_pad.startswith("SAME"):
        strided = [n * stride for n, stride in zip(size, window.strides, strict=True)]
        # Some files give the batch and the channels too.
        wanted = output_shape[2:] if len(output_shape or ()) == x.ndim else output_shape or strided  # type: ignore[index]
        expect_length("output_shape", wanted, rank)
        totals = [size_max(have - want, 0) for have, want in zip(whole, wanted, strict=True)]
        window = split_padding(window, totals, more_after=auto_pad == "SAME_UPPER")
    else:
        wanted = [n - a - b for n, a, b in zip(whole, *window[2:4], strict=True)]
    if any(n < 1 for n in wanted):
        raise ValueError(f"expected padding that leaves some output, got the size {wanted}")

    # The primitive takes a size that the forward window maps back to `size`. That allows less than
    # a stride of trailing positions that no window covers; any more are zeros.
    after, computed = [], []
    for axis, length in enumerate(wanted):
        uncovered = length + window.pads_before[axis] - covered[axis]
        after.append(size_max(-uncovered, 0))
        computed.append(length - uncovered if uncovered >= window.strides[axis] else length)
    window = window._replace(pads_after=tuple(after))
    y = primitives.conv_input_grad(x, weight, size=tuple(computed), **conv_settings(window, group))
    if computed != wanted:
        missing = (want - have for want, have in zip(wanted, computed, strict=True))
        y = primitives.pad(y, before=(0,) * y.ndim, after=(0, 0, *missing), value=0.0)
    return y if bias is None else add(y, along(bias, 1, y.ndim))


@lowers("Col2Im", since=18)
def col2im(
    x: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    expect_rank("an input", x, 3)
    window = window_over(image_shape, block_shape, strides, pads, dilations)
    block, count = math.prod(block_shape), math.prod(window.counts(tuple(image_shape)))
    if x.shape[1] % block or x.shape[2] != count:
        raise ValueError(
            f"expected an input (batch, channels × {block}, {count}), got {list(x.shape)}"
        )
    columns = reshaped(x, x.shape[0], x.shape[1] // block, block, count)
    numbers = columns.int() if x.dtype == "bool" else columns
    return primitives.fold(numbers, size=tuple(image_shape), **window._asdict()).to(x.dtype)
