"""Padding layers. `padding` is one amount, or (before, after) pairs from the last axis."""

from __future__ import annotations

from typing import ClassVar

from tynx._engine.tensor import Tensor
from tynx._ops.arguments import Sizes
from tynx.nn._functional.convolution import per_axis
from tynx.nn._functional.padding import pad
from tynx.nn._layers.base import Layer


class _Pad(Layer):
    _shown = ("padding",)
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = per_axis(padding, 2 * self._rank, "padding")

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads a sequence with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pads an image with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pads a volume with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads a sequence with a value."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads an image with a value."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads a volume with a value."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads a sequence with its mirror image."""

    _rank = 1
    _mode = "reflect"


class ReflectionPad2d(_Pad):
    """Pads an image with its mirror image."""

    _rank = 2
    _mode = "reflect"


class ReflectionPad3d(_Pad):
    """Pads a volume with its mirror image."""

    _rank = 3
    _mode = "reflect"


class ReplicationPad1d(_Pad):
    """Pads a sequence with copies of its edges."""

    _rank = 1
    _mode = "replicate"


class ReplicationPad2d(_Pad):
    """Pads an image with copies of its edges."""

    _rank = 2
    _mode = "replicate"


class ReplicationPad3d(_Pad):
    """Pads a volume with copies of its edges."""

    _rank = 3
    _mode = "replicate"


class CircularPad1d(_Pad):
    """Pads a sequence with its opposite side."""

    _rank = 1
    _mode = "circular"


class CircularPad2d(_Pad):
    """Pads an image with its opposite side."""

    _rank = 2
    _mode = "circular"


class CircularPad3d(_Pad):
    """Pads a volume with its opposite side."""

    _rank = 3
    _mode = "circular"
