"""Convolution layers."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.arguments import Sizes
from tynx.nn._functional import convolution as functions
from tynx.nn._functional.convolution import padding_amounts, per_axis
from tynx.nn._functional.padding import pad
from tynx.nn._layers.base import Layer
from tynx.nn._layers.linear import initialise_uniformly

_PLAIN = (functions.conv1d, functions.conv2d, functions.conv3d)
_TRANSPOSED = (functions.conv_transpose1d, functions.conv_transpose2d, functions.conv_transpose3d)


class _ConvNd(Layer):
    _rank: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name, rank = type(self).__name__, self._rank
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: expected groups that divide {in_channels} and {out_channels} channels, "
                f"got {groups}"
            )
        modes = ["zeros"] if self.transposed else ["zeros", "reflect", "replicate", "circular"]
        if padding_mode not in modes:
            raise ValueError(f"{name}: expected a padding_mode in {modes}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, rank, "kernel_size")
        self.stride = per_axis(stride, rank, "stride")
        self.dilation = per_axis(dilation, rank, "dilation")
        amounts, _ = padding_amounts(padding, self.kernel_size, self.stride, self.dilation)
        self.padding: Any = padding if isinstance(padding, str) else amounts
        self.padding_mode = padding_mode
        rows, columns = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        self._add_parameter("weight", (rows, columns // groups, *self.kernel_size), device, dtype)
        self._add_parameter("bias", (out_channels,), device, dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters again."""
        initialise_uniformly(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def extra_repr(self) -> str:
        ones = (1,) * self._rank
        usual = {
            "padding": (0,) * self._rank,
            "dilation": ones,
            "groups": 1,
            "padding_mode": "zeros",
        }
        shown = ["kernel_size", "stride", *(k for k, v in usual.items() if getattr(self, k) != v)]
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in shown)
        without = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, {settings}{without}"


class _Conv(_ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            sides = padding_amounts(padding, self.kernel_size, self.stride, self.dilation)
            pairs = [n for pair in list(zip(*sides, strict=True))[::-1] for n in pair]
            input, padding = pad(input, pairs, self.padding_mode), 0
        return _PLAIN[self._rank - 1](
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class _ConvTranspose(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        window = kernel_size, stride, per_axis(padding, self._rank, "padding"), dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_axis(output_padding, self._rank, "output_padding")

    def forward(self, input: Tensor, output_size: tuple[int, ...] | None = None) -> Tensor:
        rank, extra = self._rank, self.output_padding
        if output_size is not None:
            window = self.kernel_size, self.stride, self.padding, self.dilation
            axes = zip(output_size[-rank:], input.shape[-rank:], *window, strict=True)
            extra = tuple([m - (n - 1) * s + 2 * p - d * (k - 1) - 1 for m, n, k, s, p, d in axes])
            if any(not 0 <= n < step for n, step in zip(extra, self.stride, strict=True)):
                raise ShapeError(
                    f"{type(self).__name__}: an input of shape {input.shape} cannot give the "
                    f"output_size {output_size}"
                )
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return _TRANSPOSED[rank - 1](input, self.weight, self.bias, *settings)


class Conv1d(_Conv):
    """Convolution over a sequence."""

    _rank = 1


class Conv2d(_Conv):
    """Convolution over an image."""

    _rank = 2


class Conv3d(_Conv):
    """Convolution over a volume."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """Transposed convolution over a sequence."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """Transposed convolution over an image."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """Transposed convolution over a volume."""

    _rank = 3


class Unfold(Layer):
    """An image's sliding blocks, as columns."""

    _shown = ("kernel_size", "dilation", "padding", "stride")

    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return functions.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Layer):
    """The image that columns of sliding blocks add up to."""

    _shown = ("output_size", "kernel_size", "dilation", "padding", "stride")

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return functions.fold(input, self.output_size, *window)
