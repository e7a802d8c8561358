"""Convolutions, and the sliding blocks that they are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._ops.arguments import Sizes, as_shape
from tynx._primitives import convolution as primitives
from tynx._primitives import pooling
from tynx._primitives.movement import pad, reshape
from tynx._primitives.windows import Window


def per_axis(setting: Sizes, rank: int, name: str) -> Shape:
    """A setting for each spatial axis, from one value or from one for each."""
    values = as_shape((setting,))
    if len(values) not in (1, rank):
        raise ShapeError(f"expected one {name} or {rank} of them, got {setting}")
    return values * (rank // len(values))


def batched(name: str, input: Tensor, rank: int) -> Tensor:
    """An input with a batch axis, channels and `rank` spatial axes. It may lack the batch axis."""
    if len(input.shape) == rank + 2:
        return input
    if len(input.shape) != rank + 1:
        raise ShapeError(
            f"{name}: expected an input of {rank + 2} dims (batch, channels, …), or {rank + 1} "
            f"without the batch; got shape {input.shape}"
        )
    return reshape(input, shape=(1, *input.shape))


def unbatched(result: Tensor, input: Tensor, rank: int) -> Tensor:
    """The result for `batched(input)`, without the batch axis if `input` had none."""
    return result if len(input.shape) == rank + 2 else reshape(result, shape=result.shape[1:])


def padding_amounts(
    padding: Sizes | str, kernel: Sequence[int], strides: Shape, dilations: Shape
) -> tuple[Shape, Shape]:
    """The padding before and after each spatial axis."""
    if not isinstance(padding, str) or padding == "valid":
        amounts = per_axis(0 if isinstance(padding, str) else padding, len(strides), "padding")
        return amounts, amounts
    if padding != "same" or set(strides) != {1}:
        raise ValueError(
            f'expected a padding of sizes, "valid", or "same" with a stride of 1; got {padding!r} '
            f"with stride {strides}"
        )
    totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    return tuple([n // 2 for n in totals]), tuple([n - n // 2 for n in totals])


def _settings(
    name: str, rank: int, weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> dict[str, Any]:
    if len(weight.shape) != rank + 2:
        raise ShapeError(f"{name}: expected a weight of {rank + 2} dims, got shape {weight.shape}")
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    before, after = padding_amounts(padding, weight.shape[2:], strides, dilations)
    return {"strides": strides, "pads_before": before, "pads_after": after, "dilations": dilations}


def _convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Cross-correlate with a weight of shape (out channels, in channels / groups, …)."""
        settings = _settings(name, rank, weight, stride, padding, dilation)
        operands = (batched(name, input, rank), weight, *([] if bias is None else [bias]))
        return unbatched(primitives.conv(*operands, groups=groups, **settings), input, rank)

    function.__name__ = function.__qualname__ = name
    return function


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The transpose of a convolution. The weight is (in channels, out channels / groups, …)."""
        x = batched(name, input, rank)
        settings = _settings(name, rank, weight, stride, padding, dilation)
        extras, size, more = per_axis(output_padding, rank, "output_padding"), [], []
        axes = zip(x.shape[2:], weight.shape[2:], extras, *settings.values(), strict=True)
        for length, kernel, extra, step, before, after, gap in axes:
            if not 0 <= extra < max(step, gap):
                raise ValueError(
                    f"{name}: expected an output_padding below the stride or the dilation, got "
                    f"{output_padding}"
                )
            size.append((length - 1) * step - before - after + gap * (kernel - 1) + extra + 1)
            more.append(extra // step)
        if any(more):  # The output is long enough for further windows, which hold zeros.
            x = pad(x, before=(0,) * x.ndim, after=(0, 0, *more), value=0.0)
        y = primitives.conv_input_grad(x, weight, size=tuple(size), groups=groups, **settings)
        if bias is not None:
            y = y + reshape(bias, shape=(y.shape[1], *(1,) * rank))
        return unbatched(y, input, rank)

    function.__name__ = function.__qualname__ = name
    return function


conv1d = _convolution(1)
conv2d = _convolution(2)
conv3d = _convolution(3)
conv_transpose1d = _transposed_convolution(1)
conv_transpose2d = _transposed_convolution(2)
conv_transpose3d = _transposed_convolution(3)


def _blocks(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Window:
    pads, kernel = per_axis(padding, 2, "padding"), per_axis(kernel_size, 2, "kernel_size")
    return Window(
        kernel, per_axis(stride, 2, "stride"), pads, pads, per_axis(dilation, 2, "dilation")
    )


def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """An image's sliding blocks, as (batch, channels × kernel elements, blocks)."""
    columns = _blocks(kernel_size, dilation, padding, stride).unfold(batched("unfold", input, 2))
    return unbatched(columns.flatten(1, 2), input, 2)


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """The transpose of `unfold`: the image that the blocks add up to."""
    window = _blocks(kernel_size, dilation, padding, stride)
    columns = batched("fold", input, 1).unflatten(1, (-1, math.prod(window.kernel)))
    size = per_axis(output_size, 2, "output_size")
    return unbatched(pooling.fold(columns, size=size, **window._asdict()), input, 1)
