"""Layers that resize images."""

from __future__ import annotations

from collections.abc import Sequence

from tynx._ops.arguments import Sizes
from tynx.nn._functional import resampling as functions
from tynx.nn._layers.base import FunctionLayer

_Factor = float | Sequence[float] | None


class Upsample(FunctionLayer):
    """`tynx.nn.functional.interpolate` as a layer."""

    _shown = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor")
    _function = staticmethod(functions.interpolate)

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: _Factor = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor


class UpsamplingNearest2d(Upsample):
    """`Upsample` in "nearest" mode."""

    def __init__(self, size: Sizes | None = None, scale_factor: _Factor = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`Upsample` in "bilinear" mode, with aligned corners."""

    def __init__(self, size: Sizes | None = None, scale_factor: _Factor = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class PixelShuffle(FunctionLayer):
    """Moves channels into space: (…, c·r², h, w) becomes (…, c, h·r, w·r)."""

    _shown = ("upscale_factor",)
    _function = staticmethod(functions.pixel_shuffle)

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor


class PixelUnshuffle(FunctionLayer):
    """The inverse of `PixelShuffle`."""

    _shown = ("downscale_factor",)
    _function = staticmethod(functions.pixel_unshuffle)

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor
