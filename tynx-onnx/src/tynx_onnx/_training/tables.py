"""Recognises, by their values, the tables that are computed and never learnt."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_ROWS_SEEN = 64


def is_uniform(values: _Array) -> bool:
    return bool((values == values.flat[0]).all())


def is_mask(values: _Array, is_bias: bool) -> bool:
    """In the place of a bias, only values that shut something out show a mask."""
    # The first elements rule out nearly every real weight, without a pass over all of it.
    if len(np.unique(values.reshape(-1)[:64])) > 3:
        return False
    distinct = np.unique(values).astype(np.float64)
    if len(distinct) > 3:
        return False
    if distinct[0] <= -1e4:
        return True
    is_matrix = max(values.shape, default=1) < values.size
    two_valued = len(distinct) == 2 and 0 in distinct
    return not is_bias and two_valued and (is_matrix or distinct[1] == 1)


def is_sinusoid(values: _Array) -> bool:
    """Sines and cosines of positions, from any position on, with the channels on any axis."""
    values = values.squeeze()
    for axis in range(values.ndim if values.ndim > 1 else 0):
        moved = np.moveaxis(values, axis, -1)[:_ROWS_SEEN]
        rows = moved.reshape(-1, moved.shape[-1])[:_ROWS_SEEN].astype(np.float64)
        rows = rows[rows.any(1)][:, rows.any(0)]  # A class token or padding has zeros.
        if min(rows.shape) < 2 or not np.isfinite(rows).all() or (rows == rows[0]).all():
            continue
        if _starts_at_zero(rows) or _has_pairs(rows) or _oscillates(rows):
            return True
    return False


def _starts_at_zero(rows: _Array) -> bool:
    """The first row is sin 0 and cos 0, and the next holds sin 1 or cos 1."""
    has_landmark = any((np.abs(rows[1] - x) < 2e-3).any() for x in (math.sin(1), math.cos(1)))
    return has_landmark and bool(np.isin(rows[0], (0, 1)).all() and (np.abs(rows) <= 1).all())


def _has_pairs(rows: _Array) -> bool:
    """However a row orders its sines and cosines, their squares average a half."""
    squares = (rows**2).mean(1)
    amplitude = math.sqrt(2 * squares[0])
    spans = 0.97 * amplitude < np.abs(rows).max() < 1.002 * amplitude
    is_level = bool(np.allclose(squares, squares[0], rtol=2e-3, atol=0))
    return spans and is_level and rows.size >= 12 and len(np.unique(rows)) > 4


def _oscillates(rows: _Array) -> bool:
    """Down a column of any sinusoid, a value's neighbours add up to a fixed multiple of it."""
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    if len(middle) < 3 or rows.size < 16:
        return False
    factors = (middle * around).sum(0) / np.maximum((middle**2).sum(0), 1e-30)
    error, peak = np.abs(around - factors * middle).max(), np.abs(rows).max()
    return bool(error < 3e-3 * peak and np.abs(factors).max() < 2.01 and factors.min() < 1.95)


def are_cosine_and_sine(first: _Array, second: _Array) -> bool:
    a, b = (each.reshape(-1)[-4096:].astype(np.float64) for each in (first, second))
    return len(np.unique(a)) > 3 and bool(np.allclose(a**2 + b**2, 1, atol=4e-3))


def is_geometric(values: _Array) -> bool:
    series = values.reshape(-1).astype(np.float64)
    if series.size < 4 or not ((series > 0) & (series <= 1)).all():
        return False
    ratios = series[1:] / series[:-1]
    return bool(ratios[0] < 0.99 and np.allclose(ratios, ratios[0], rtol=1e-2))


def is_decaying(values: _Array) -> bool:
    """As rotary frequencies are, also once they have been stretched for a longer context."""
    series = values.reshape(-1).astype(np.float64)
    return bool(
        0 < series[0] <= 1 and 0 <= series[-1] < series[0] / 2 and (np.diff(series) <= 0).all()
    )


def is_scale_of_bins(values: _Array, is_vector: bool) -> bool:
    """Evenly spaced values, or a long row of them in order."""
    series = values.reshape(-1).astype(np.float64)
    steps = np.diff(np.unique(series))
    is_even = len(steps) > 1 and bool(np.allclose(steps, steps[0], rtol=2e-2, atol=0))
    rises = np.diff(series)
    return is_even or (is_vector and series.size >= 8 and abs(np.sign(rises).sum()) == len(rises))


def is_round(values: _Array) -> bool:
    eighths = values.astype(np.float64) * 8
    return bool((eighths == np.round(eighths)).all())
