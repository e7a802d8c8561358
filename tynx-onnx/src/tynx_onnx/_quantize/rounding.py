"""Rounds a weight to integers with symmetric scales.

With calibration data, each term's rounding error is passed on to the terms that are still to round,
in the proportions that best cancel it in the layer's output. That is the method of GPTQ (Frantar et
al., 2022), in the form that needs one Cholesky factor and no inverse.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tynx_onnx._quantize.draft import Array
from tynx_onnx._quantize.layers import Weight
from tynx_onnx._quantize.moments import Moments

BLOCK = 32
_PANEL = 64
_ELEMENTS_AT_ONCE = 1 << 16


class Format(NamedTuple):
    low: int
    high: int
    block: int | None
    """The terms that share a scale, or None for a whole channel."""
    peaks: tuple[float, ...]
    """The codes to try for the largest element of a block. The best fit sets the scale."""

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()

    def bytes_for(self, weight: Weight) -> int:
        block = self.block or weight.terms
        return weight.channels * -(-weight.terms // block) * (block * self.bits // 8 + 4)


CHANNELS_8 = Format(-127, 127, None, (127, 126, 125, 124))
# A negative peak flips the scale's sign as needed, so that the odd level out is never wasted.
BLOCKS_4 = Format(-8, 7, BLOCK, (-8, -8.8, -8.4, -7.6, -7.2, -6.8, 7, 7.4))
BLOCKS_8 = Format(-128, 127, BLOCK, (-128, -127, -126))


class Rounded(NamedTuple):
    format: Format
    codes: Array
    """int8 `[channels, terms]`."""
    scales: Array
    """float32 `[channels, blocks]`."""
    drift: Array
    """What each channel's output loses on average, and its bias should make up."""

    def values(self) -> Array:
        terms = self.codes.shape[1]
        values: Array = self.codes * self.scales.repeat(self.format.block or terms, 1)[:, :terms]
        return values


def round_weight(
    weight: Weight, form: Format, moments: Moments | None = None, floor: Array | None = None
) -> Rounded:
    """`floor` is the least scale that each channel may have."""
    matrix, block = weight.matrix(), form.block or weight.terms
    moments = moments if moments and moments.rows else None
    step = max(1, _ELEMENTS_AT_ONCE // weight.terms)
    parts = [matrix[start : start + step] for start in range(0, len(matrix), step)]
    scales = np.concatenate([_best_scales(part, form, block) for part in parts])
    if floor is not None:
        scales = np.maximum(scales, floor[:, None], dtype=np.float32)
    if form.block:  # These are stored in the weight's own type.
        scales = scales.astype(weight.array.dtype).astype(np.float32)
    # Zeros fit any scale. A large one would magnify a kernel's rounding, and stop their training.
    scales[scales == 0] = np.abs(scales).min(initial=1, where=scales != 0)
    steps = scales.repeat(block, 1)[:, : weight.terms]
    if moments is None:
        codes = np.rint(matrix / steps).clip(form.low, form.high).astype(np.int8)
        return Rounded(form, codes, scales, np.zeros(weight.channels, np.float32))

    matrix, steps = (each.reshape(weight.groups, -1, weight.terms) for each in (matrix, steps))
    codes = np.empty(matrix.shape, np.int8)
    for span, products in zip(moments.spans, moments.products, strict=True):
        trusted = _shrunk(products, moments.rows)
        codes[..., span] = _with_feedback(matrix[..., span], steps[..., span], trusted, form)
    # The mean of a few vectors is mostly noise.
    drift = (matrix - codes * steps) @ (moments.sums / (moments.rows + 16))[..., None]
    return Rounded(form, codes.reshape(-1, weight.terms), scales, drift.reshape(-1))


def _best_scales(matrix: Array, form: Format, block: int) -> Array:
    blocks = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % block)]).reshape(-1, block)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    peaks = np.where(np.abs(peaks) < 1e-30, 0, peaks if form.block else np.abs(peaks))
    units = blocks / np.where(peaks == 0, 1, peaks)
    best, least = np.zeros(len(blocks), np.float32), np.full(len(blocks), np.inf, np.float32)
    for peak in form.peaks:
        codes = np.rint(units * peak).clip(form.low, form.high)
        # The scale that fits these codes best, by least squares.
        scale = np.einsum("ij,ij->i", units, codes) / np.einsum("ij,ij->i", codes, codes).clip(1)
        misses = units - codes * scale[:, None]
        error = np.einsum("ij,ij->i", misses, misses)
        best, least = np.where(error < least, scale, best), np.minimum(error, least)
    scales: Array = (best * peaks[:, 0]).reshape(len(matrix), -1).astype(np.float32)
    return scales


def _shrunk(products: Array, rows: int) -> Array:
    """Second moments, drawn towards those of unrelated terms as far as the sample is small."""
    terms = products.shape[1]
    trusted, diagonal = products.astype(np.float64), np.arange(terms)
    energy = trusted[:, diagonal, diagonal]
    typical = energy.mean(1, keepdims=True)
    doubt = 0.5 * terms / rows
    damping = doubt * energy + (0.01 + 0.1 * doubt) * np.where(typical > 0, typical, 1)
    trusted[:, diagonal, diagonal] += damping
    return trusted


def _with_feedback(matrix: Array, steps: Array, products: Array, form: Format) -> Array:
    """The codes of `[groups, channels, terms]`. Terms that carry the most go first."""
    order = np.argsort(-np.einsum("gii->i", products), kind="stable")
    backwards = order[::-1]
    factor = np.linalg.cholesky(products[:, backwards[:, None], backwards])[:, ::-1, ::-1]
    # Row k says how much of each earlier term's error goes to term k.
    shares = (factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2)
    shares = np.ascontiguousarray(shares, np.float32)
    exact, steps = (np.ascontiguousarray(x.swapaxes(1, 2)[:, order]) for x in (matrix, steps))
    errors, codes = np.empty_like(exact), np.empty(matrix.shape, np.int8)
    for start in range(0, len(order), _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = exact[:, panel] + shares[:, panel, :start] @ errors[:, :start]
        for k in range(start, start + wanted.shape[1]):
            owed = shares[:, k : k + 1, start:k] @ errors[:, start:k]
            code = np.rint((wanted[:, k - start] + owed[:, 0]) / steps[:, k])
            code = np.minimum(np.maximum(code, form.low), form.high)
            errors[:, k] = exact[:, k] - code * steps[:, k]
            codes[..., order[k]] = code
    return codes
