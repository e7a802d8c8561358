"""Changing an image's colours."""

from __future__ import annotations

import tynx
from tynx import Tensor
from tynx.vision.transforms._pixels import on_unit_floats


def _grey(img: Tensor) -> Tensor:
    if img.shape[-3] == 1:
        return img
    return (img * img.new_tensor([0.2989, 0.587, 0.114]).view(3, 1, 1)).sum(-3, keepdim=True)


def _blend(img: Tensor, other: Tensor | float, factor: float) -> Tensor:
    if factor < 0:
        raise ValueError(f"expected a factor of 0 or more, got {factor}")
    return (img * factor + other * (1 - factor)).clamp(0, 1)


@on_unit_floats
def rgb_to_grayscale(img: Tensor, num_output_channels: int = 1) -> Tensor:
    """The luma, in 1 channel or in 3 equal ones."""
    if num_output_channels not in (1, 3):
        raise ValueError(f"expected 1 or 3 output channels, got {num_output_channels}")
    return _grey(img).repeat_interleave(num_output_channels, -3)


@on_unit_floats
def adjust_brightness(img: Tensor, brightness_factor: float) -> Tensor:
    """Black at 0, and unchanged at 1."""
    return _blend(img, 0, brightness_factor)


@on_unit_floats
def adjust_contrast(img: Tensor, contrast_factor: float) -> Tensor:
    """One grey at 0, and unchanged at 1."""
    return _blend(img, _grey(img).mean((-3, -2, -1), keepdim=True), contrast_factor)


@on_unit_floats
def adjust_saturation(img: Tensor, saturation_factor: float) -> Tensor:
    """Without colour at 0, and unchanged at 1."""
    return _blend(img, _grey(img), saturation_factor)


@on_unit_floats
def adjust_hue(img: Tensor, hue_factor: float) -> Tensor:
    """Turn the hues by up to half a turn each way."""
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"adjust_hue: expected a hue_factor in [-0.5, 0.5], got {hue_factor}")
    if img.shape[-3] == 1:
        return img
    red, green, blue = img.split(1, -3)
    value = img.amax(-3, keepdim=True)
    chroma = value - img.amin(-3, keepdim=True)
    others = tynx.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = tynx.where(value == red, green - blue, others) / chroma.masked_fill(chroma == 0, 1)
    phases = (sixths + 6 * hue_factor + img.new_tensor([5, 3, 1]).view(3, 1, 1)) % 6
    return value - chroma * tynx.minimum(phases, 4 - phases).clamp(0, 1)
