"""Chooses the 256 levels of an activation from the values that it took."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tynx_onnx._quantize.draft import Array

_BINS = 1 << 16
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << 16) | 0x8000).view(np.float32)
_SHARES = np.geomspace(1, 1 / 16, 41)
_CLIPPING_COST = 4.0
"""Large values matter more than their squares say, and new data has larger ones."""
_WORTHWHILE = 0.9


class Grid(NamedTuple):
    """A uint8 code `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


class Histogram:
    """Counts float32 values by their first 16 bits, so no range has to be known beforehand."""

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.low = self.high = np.float32(0)

    def add(self, values: Array) -> None:
        if values.size:
            bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
            self.counts += np.bincount(bits >> 16, minlength=_BINS)
            self.low = np.minimum(self.low, values.min())
            self.high = np.maximum(self.high, values.max())

    def grid(self) -> Grid | None:
        """The grid with the least squared error, or None if the values suggest no range."""
        low, high = float(self.low), float(self.high)
        if not 1e-20 < high - low < 1e30:
            return None
        self.counts[[0, _BINS // 2]] = 0  # Zero is always a level.
        (used,) = self.counts.nonzero()
        values, counts = _CENTRES[used].astype(np.float64).clip(low, high), self.counts[used]
        lows, highs = low * _SHARES[:, None], high * _SHARES[:, None]
        below = np.square(np.minimum(values - lows, 0)) @ counts
        above = np.square(np.maximum(values - highs, 0)) @ counts
        rounding = counts.sum() * np.square((highs.T - lows) / 255) / 12
        errors = rounding + _CLIPPING_COST * (below[:, None] + above[None])
        first, last = np.unravel_index(errors.argmin(), errors.shape)
        # Values that lie on the whole range's levels, as pixels do, lose by any clipping.
        if errors[first, last] < _WORTHWHILE * errors[0, 0]:
            low, high = lows[first, 0], highs[last, 0]
        scale = float(np.float32((high - low) / 255))
        return Grid(scale, round(-low / scale))
