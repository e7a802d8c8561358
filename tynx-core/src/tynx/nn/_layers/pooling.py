"""Pooling layers."""

from __future__ import annotations

from tynx._ops.arguments import Sizes
from tynx.nn._functional import pooling as functions
from tynx.nn._layers.base import FunctionLayer


class _MaxPool(FunctionLayer):
    _shown = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode


class _AvgPool(FunctionLayer):
    _shown = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    )

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad
        self.divisor_override = divisor_override


class _AdaptivePool(FunctionLayer):
    _shown = ("output_size",)

    def __init__(self, output_size: functions.OutputSize) -> None:
        super().__init__()
        self.output_size = output_size


class MaxPool1d(_MaxPool):
    """The greatest element of each window of a sequence."""

    _function = staticmethod(functions.max_pool1d)


class MaxPool2d(_MaxPool):
    """The greatest element of each window of an image."""

    _function = staticmethod(functions.max_pool2d)


class MaxPool3d(_MaxPool):
    """The greatest element of each window of a volume."""

    _function = staticmethod(functions.max_pool3d)


class AvgPool1d(_AvgPool):
    """The mean of each window of a sequence."""

    _function = staticmethod(functions.avg_pool1d)


class AvgPool2d(_AvgPool):
    """The mean of each window of an image."""

    _function = staticmethod(functions.avg_pool2d)


class AvgPool3d(_AvgPool):
    """The mean of each window of a volume."""

    _function = staticmethod(functions.avg_pool3d)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages a sequence down to a given size."""

    _function = staticmethod(functions.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages an image down to a given size."""

    _function = staticmethod(functions.adaptive_avg_pool2d)


class AdaptiveAvgPool3d(_AdaptivePool):
    """Averages a volume down to a given size."""

    _function = staticmethod(functions.adaptive_avg_pool3d)


class AdaptiveMaxPool1d(_AdaptivePool):
    """Max-pools a sequence down to a given size."""

    _function = staticmethod(functions.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptivePool):
    """Max-pools an image down to a given size."""

    _function = staticmethod(functions.adaptive_max_pool2d)


class AdaptiveMaxPool3d(_AdaptivePool):
    """Max-pools a volume down to a given size."""

    _function = staticmethod(functions.adaptive_max_pool3d)
