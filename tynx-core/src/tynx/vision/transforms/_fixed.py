"""Transforms that treat every image alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tynx import Tensor
from tynx.vision.transforms import functional as F
from tynx.vision.transforms._geometry import Fill, InterpolationMode, Size
from tynx.vision.transforms._pixels import Image


@dataclass(eq=False)
class Compose:
    """Several transforms, in order."""

    transforms: Sequence[Callable[[Any], Any]]

    def __call__(self, img: Image) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


@dataclass(eq=False)
class Lambda:
    """A function as a transform."""

    lambd: Callable[[Any], Any]

    def __call__(self, img: Image) -> Any:
        return self.lambd(img)


@dataclass(eq=False)
class ToTensor:
    """To (channels, height, width), with bytes scaled to [0, 1]. Float tensors pass through."""

    def __call__(self, pic: Image) -> Tensor:
        return F.to_tensor(pic)


@dataclass(eq=False)
class PILToTensor:
    """To (channels, height, width), unscaled."""

    def __call__(self, pic: Image) -> Tensor:
        return F.pil_to_tensor(pic)


@dataclass(eq=False)
class ToPILImage:
    """From bytes, or from floats between 0 and 1."""

    mode: str | None = None

    def __call__(self, pic: Any) -> Image:
        return F.to_pil_image(pic, self.mode)


@dataclass(eq=False)
class Normalize:
    """`(tensor - mean) / std`, by channel."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    inplace: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        return F.normalize(tensor, self.mean, self.std, self.inplace)


@dataclass(eq=False)
class Resize:
    """To a height and a width; or, given one number, the shorter side to that."""

    size: Size
    interpolation: Any = InterpolationMode.BILINEAR
    max_size: int | None = None
    antialias: bool | None = True

    def __call__(self, img: Image) -> Image:
        return F.resize(img, self.size, self.interpolation, self.max_size, self.antialias)


@dataclass(eq=False)
class CenterCrop:
    """The middle of an image, padded with black if that is too small."""

    size: Size

    def __call__(self, img: Image) -> Image:
        return F.center_crop(img, self.size)


@dataclass(eq=False)
class Pad:
    """Pads with `fill`, or by the mode "edge", "reflect" or "symmetric"."""

    padding: Size
    fill: Fill = 0
    padding_mode: str = "constant"

    def __call__(self, img: Image) -> Image:
        return F.pad(img, self.padding, self.fill, self.padding_mode)


@dataclass(eq=False)
class Grayscale:
    """The luma, in 1 channel or in 3 equal ones."""

    num_output_channels: int = 1

    def __call__(self, img: Image) -> Image:
        return F.rgb_to_grayscale(img, self.num_output_channels)
