"""Laying out a batch of images, and saving it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx.vision.transforms._pixels import as_unit, in_dtype, to_pil_image

__all__ = ["make_grid", "save_image"]


def make_grid(
    tensor: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """A batch as one image, `nrow` to a row. `normalize` scales its range, or each's, to [0, 1]."""
    batch = (tensor if isinstance(tensor, Tensor) else tynx.stack(tensor)).detach()
    if not 2 <= batch.ndim <= 4:
        raise ValueError(f"make_grid: expected an image or a batch, got shape {batch.shape}")
    batch = batch.reshape((1,) * (4 - batch.ndim) + batch.shape)
    batch = batch.repeat(1, 3, 1, 1) if batch.shape[1] == 1 else batch
    if normalize:
        axes = (1, 2, 3) if scale_each else (0, 1, 2, 3)
        found = batch.amin(axes, keepdim=True), batch.amax(axes, keepdim=True)
        low, high = found if value_range is None else map(batch.new_tensor, value_range)
        batch = (batch.clamp(low, high) - low) / (high - low).clamp(min=1e-5)
    if len(batch) == 1:
        return batch[0]
    columns = min(nrow, len(batch))
    batch = F.pad(batch, (padding, 0, padding, 0, 0, 0, 0, -len(batch) % columns), value=pad_value)
    cells = batch.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4)
    return F.pad(cells.flatten(3).flatten(1, 2), (0, padding, 0, padding), value=pad_value)


def save_image(
    tensor: Tensor | Sequence[Tensor], fp: Any, format: str | None = None, **options: Any
) -> None:
    """Write an image, or a batch as a grid, to a path or a file. Takes `make_grid`'s options."""
    grid = as_unit(make_grid(tensor, **options))
    to_pil_image(in_dtype(grid * 255, tynx.uint8)).save(fp, format)
