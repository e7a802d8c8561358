"""An image is a PIL image, or a tensor of (…, channels, height, width): bytes, or floats to 1."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias

import numpy as np

import tynx
from tynx import Tensor

Image: TypeAlias = Any
_Arguments = ParamSpec("_Arguments")


def pillow() -> Any:
    """`PIL.Image`."""
    try:
        import PIL.Image
    except ImportError as error:
        raise ImportError("images need Pillow: pip install pillow") from error
    return PIL.Image


def extent(img: Image) -> tuple[int, int]:
    """The height and the width."""
    if isinstance(img, Tensor) and img.ndim > 1:
        return img.shape[-2], img.shape[-1]
    if not hasattr(img, "getbands"):
        got = f"shape {img.shape}" if isinstance(img, Tensor) else f"a {type(img).__name__}"
        raise TypeError(f"expected a PIL image, or a tensor of 2 dims or more; got {got}")
    return img.height, img.width


def pil_to_tensor(pic: Image) -> Tensor:
    """A PIL image's values, unscaled, as (channels, height, width)."""
    extent(pic)
    return tynx.from_numpy(np.atleast_3d(np.asarray(pic)).transpose(2, 0, 1))


def as_unit(img: Tensor) -> Tensor:
    """Bytes scaled to [0, 1], and floats as they are."""
    if img.dtype != tynx.uint8 and not img.dtype.is_floating_point:
        raise TypeError(f"expected an image of floats or uint8, got {img.dtype}")
    return img / 255 if img.dtype == tynx.uint8 else img


def in_dtype(values: Tensor, dtype: Any) -> Tensor:
    """Floats in an image's dtype, without scaling."""
    if dtype.is_floating_point:
        return values.to(dtype)
    return (values.clamp(0, 255) if dtype == tynx.uint8 else values).round().to(dtype)


def to_tensor(pic: Image) -> Tensor:
    """A PIL image or a (height, width, channels) array as a tensor, with bytes scaled to [0, 1].

    A tensor, which `tynx.utils.data.ImageFolder` gives, keeps its axes.
    """
    if isinstance(pic, Tensor):
        return as_unit(pic)
    array = np.asarray(pic)
    if array.ndim not in (2, 3):
        raise TypeError(f"to_tensor: expected an image, got a {type(pic).__name__} {array.shape}")
    array = np.atleast_3d(array).transpose(2, 0, 1)
    if array.dtype in (np.uint8, bool):
        array = array.astype(np.float32) / np.float32(255 if array.dtype == np.uint8 else 1)
    return tynx.from_numpy(array)


def to_pil_image(pic: Any, mode: str | None = None) -> Image:
    """A tensor, or a (height, width, channels) array, of bytes or of floats from 0 to 1."""
    array = np.asarray(pic.detach() if isinstance(pic, Tensor) else pic)
    if isinstance(pic, Tensor) and array.ndim == 3:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] > 4:
        raise ValueError(f"to_pil_image: expected 1 to 4 channels, got shape {pic.shape}")
    if array.dtype.kind == "f" and mode != "F":
        array = (array * 255).clip(0, 255).astype(np.uint8)
    picture = pillow().fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    return picture if mode is None else pillow().frombytes(mode, picture.size, picture.tobytes())


def on_unit_floats(
    function: Callable[Concatenate[Tensor, _Arguments], Tensor],
) -> Callable[Concatenate[Image, _Arguments], Image]:
    """Let a function of grey or RGB floats take any image, and give one of the same kind."""

    @functools.wraps(function)
    def call(img: Image, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Image:
        if not isinstance(img, Tensor):
            extent(img)
            plain = img if img.mode in ("L", "RGB") else img.convert("RGB")
            return to_pil_image(call(pil_to_tensor(plain), *args, **kwargs))
        if img.ndim < 3 or img.shape[-3] not in (1, 3):
            raise ValueError(f"{function.__name__}: expected 1 or 3 channels, got {img.shape}")
        result = function(as_unit(img), *args, **kwargs)
        return in_dtype(result * 255, img.dtype) if img.dtype == tynx.uint8 else result

    return call


def normalize(
    tensor: Tensor,
    mean: float | Sequence[float],
    std: float | Sequence[float],
    inplace: bool = False,
) -> Tensor:
    """`(tensor - mean) / std`, by channel."""
    if not isinstance(tensor, Tensor) or not tensor.dtype.is_floating_point:
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"normalize: expected a float tensor, got {got}; use ToTensor first")
    shift, scale = (np.asarray(x, np.float64).reshape(-1, 1, 1) for x in (mean, std))
    if tensor.ndim < 3 or {len(shift), len(scale)} - {1, tensor.shape[-3]} or not scale.all():
        raise ValueError(
            f"normalize: expected a mean and a nonzero std for each channel of {tensor.shape}, "
            f"got {mean} and {std}"
        )
    result = (tensor - tensor.new_tensor(shift)) / tensor.new_tensor(scale)
    return tensor.copy_(result) if inplace else result
