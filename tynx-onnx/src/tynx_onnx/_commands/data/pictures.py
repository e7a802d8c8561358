"""Images in the form that a model takes."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

import tynx
from tynx.extend.data import read_image
from tynx_onnx._commands.data.samples import Rows
from tynx_onnx._commands.feeds import Array, as_declared
from tynx_onnx._commands.text import shape_text
from tynx_onnx._ir.interface import ValueInfo

USUAL_SIDE = 224
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_CACHED_PIXELS = 1 << 27


class Pictures(NamedTuple):
    """How a model takes images."""

    info: ValueInfo
    channels: int
    size: tuple[int, int]
    channels_last: bool
    mean: Array
    std: Array

    def __call__(self, pixels: Array) -> Array:
        """From `[n, 1 or 3, h, w]`, with bytes scaled to [0, 1]."""
        if pixels.shape[1] == 3 and self.channels == 1:
            pixels = np.einsum("nchw,c->nhw", pixels, _LUMA)[:, None]
        if pixels.shape[2:] != self.size:
            resize = tynx.nn.functional.interpolate
            pixels = resize(tynx.from_numpy(pixels), self.size, mode="bilinear").numpy()
        pixels = np.broadcast_to(pixels, (len(pixels), self.channels, *self.size))
        pixels = (pixels - self.mean) / self.std
        pixels = np.round(pixels * 255) if self.info.dtype == "uint8" else pixels
        pixels = pixels.transpose(0, 2, 3, 1) if self.channels_last else pixels
        shape = {2: (-1,), 3: self.size}.get(len(self.info.shape), pixels.shape[1:])
        return as_declared(pixels.reshape(len(pixels), *shape), self.info)

    def reader(self, paths: Sequence[str], *, crop: bool = True) -> Rows:
        """Decodes these files as they are asked for, and keeps as many as there is room for."""
        decoded: dict[int, Array] = {}
        room = _CACHED_PIXELS // (self.channels * math.prod(self.size))

        def image(index: int) -> Array:
            if index in decoded:
                return decoded[index]
            mode: Literal["RGB", "L"] = "RGB" if self.channels == 3 else "L"
            pixels = read_image(paths[index], mode, self.size, crop=crop)
            if len(decoded) < room:
                decoded[index] = pixels
            return pixels

        return lambda indices: [self(np.stack(list(map(image, indices))))]

    def described(self, scaled: bool) -> str:
        steps = [f"{'RGB' if self.channels == 3 else 'grey'}, {self.size[0]}x{self.size[1]}"]
        steps += ["scaled to [0, 1]"] * (scaled and self.info.dtype != "uint8")
        for verb, values, neutral in (("minus", self.mean, 0), ("over", self.std, 1)):
            if (values != neutral).any():
                steps.append(f"{verb} {','.join(f'{value:g}' for value in values.flat)}")
        return ", ".join(steps)


def pictures_for(
    info: ValueInfo, arguments: argparse.Namespace, usual: Sequence[int] = (USUAL_SIDE,)
) -> Pictures | None:
    """None if this input takes no images. A size that nothing fixes is the `usual` one."""
    sizes = [size if isinstance(size, int) else 0 for size in info.shape[1:]]
    channels_last = len(sizes) == 3 and sizes[0] not in (1, 3) and sizes[2] in (1, 3)
    if len(sizes) == 1 and sizes[0] and math.isqrt(sizes[0]) ** 2 == sizes[0]:
        sizes = [math.isqrt(sizes[0])] * 2
    channels, *sides = sizes[2:] + sizes[:2] if channels_last else [1, *sizes][-3:]
    if len(sizes) not in (2, 3) or channels not in (0, 1, 3):
        return None
    asked = arguments.image_size or usual
    size = sides[0] or asked[0], sides[1] or asked[-1]
    if arguments.image_size and (len(asked) > 2 or size != (asked[0], asked[-1])):
        raise ValueError(f"--image-size: the model takes {shape_text(info.shape)}, got {asked}")
    channels = channels or 3
    for option, values in (("--mean", arguments.mean), ("--std", arguments.std)):
        if values and len(values) not in (1, channels):
            raise ValueError(f"{option}: expected 1 value or {channels}, got {len(values)}")
    given = arguments.mean or [0], arguments.std or [1]
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in given)
    return Pictures(info, channels, size, channels_last, mean, std)
