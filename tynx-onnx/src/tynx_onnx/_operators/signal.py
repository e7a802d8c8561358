"""Fourier transforms, and the mel filter bank."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.arrays import transposed, zeros_as
from tynx.extend.primitives import take
from tynx_onnx._ir.dtypes import dtype_name, numpy_dtype
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import (
    as_float,
    axis_of,
    constant,
    counting,
    moved,
    reshaped,
)
from tynx_onnx._operators.padding import pad

# Up to this length, one matrix product is faster than splitting the transform.
_DIRECT_LENGTH = 512


class _Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor

    @staticmethod
    def of(values: NDArray[Any], like: Tensor) -> _Complex:
        return _Complex(constant(values.real, like), constant(values.imag, like))

    def times(self, other: _Complex) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def shaped(self, *shape: int) -> _Complex:
        return _Complex(*(reshaped(part, *shape) for part in self))

    def transposed(self) -> _Complex:
        return _Complex(*map(transposed, self))

    def resized(self, length: int) -> _Complex:
        return _Complex(*(_resized(part, length) for part in self))

    def swapped(self) -> _Complex:
        """Between two swaps of its parts, a forward transform is an inverse one."""
        return _Complex(self.imaginary, self.real)


def _resized(x: Tensor, length: int) -> Tensor:
    return pad(x, [0, length - x.shape[-1]], axes=[-1])


def _roots(steps: NDArray[Any], length: int) -> NDArray[Any]:
    """exp(-2πi · steps / length), with its zeros exact."""
    roots: NDArray[Any] = np.exp(-2j * np.pi * (steps % length) / length)
    return roots.round(15)


def _matrix(length: int, bins: int, like: Tensor) -> _Complex:
    return _Complex.of(_roots(np.outer(np.arange(length), np.arange(bins)), length), like)


def _transform(x: _Complex) -> _Complex:
    """The forward transform along the last axis."""
    like, lead, length = x.real, x.real.shape[:-1], int(x.real.shape[-1])
    if length <= _DIRECT_LENGTH:
        (a, b), (c, d) = x, _matrix(length, length, like)
        return _Complex(a @ c - b @ d, a @ d + b @ c)
    rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if rows > 1:  # Cooley and Tukey's split.
        columns = length // rows
        turns = _Complex.of(_roots(np.outer(np.arange(columns), np.arange(rows)), length), like)
        inner = _transform(x.shaped(*lead, rows, columns).transposed()).times(turns)
        return _transform(inner.transposed()).transposed().shaped(*lead, length)
    # Bluestein's: a prime length as a convolution, of a length that splits.
    padded, chirp = 1 << (2 * length).bit_length(), _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(x.times(_Complex.of(chirp, like)).resized(padded))
    spectrum = spectrum.times(_Complex.of(np.fft.fft(kernel) / padded, like))
    convolved = _transform(spectrum.swapped()).swapped()
    return convolved.resized(length).times(_Complex.of(chirp, like))


def _spectrum(real: Tensor, imaginary: Tensor | None, bins: int) -> _Complex:
    length = int(real.shape[-1])
    if imaginary is None and length <= _DIRECT_LENGTH:
        return _Complex(*(real @ part for part in _matrix(length, bins, real)))
    whole = _Complex(real, zeros_as(real) if imaginary is None else imaginary)
    return _transform(whole).resized(bins)


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"expected a last axis of 1 (real) or 2 (complex), got {list(x.shape)}")
    wide = as_float(x)
    return wide[..., 0], wide[..., 1] if x.shape[-1] == 2 else None


def _real_signal(half: _Complex, length: int) -> Tensor:
    """The inverse of a one-sided transform. Each bin also stands for its mirror image."""
    counts = np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2)
    doubled = _Complex(*(part * constant(counts, part) for part in half.resized(len(counts))))
    return _transform(doubled.resized(length).swapped()).imaginary / length


@lowers("DFT", since=20)
def dft(
    x: Tensor, dft_length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis, last = axis_of(axis, x.ndim), x.ndim - 2
    if axis > last:
        raise ValueError("expected an axis other than the last, which holds the parts of a number")
    real, imaginary = _parts(moved(x, axis, last))
    size = x.shape[axis]
    length = int(
        (2 * (size - 1) if inverse and onesided else size) if dft_length is None else dft_length
    )
    if length < 1:
        raise ValueError(f"expected a length of 1 or more, got {length}")
    if inverse and onesided:
        if imaginary is None:
            raise ValueError("expected a complex input for a one-sided inverse transform")
        parts = [_real_signal(_Complex(real, imaginary), length)]
    elif inverse:
        whole = _Complex(real, zeros_as(real) if imaginary is None else imaginary).resized(length)
        parts = [part / length for part in _transform(whole.swapped()).swapped()]
    else:
        imaginary = None if imaginary is None else _resized(imaginary, length)
        bins = length // 2 + 1 if onesided else length
        parts = list(_spectrum(_resized(real, length), imaginary, bins))
    return moved(tynx.stack(parts, -1), last, axis).to(x.dtype)


@lowers("DFT", since=17, until=20)
def dft_with_fixed_axis(
    x: Tensor, dft_length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@lowers("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: int,
    window: Tensor | None = None,
    frame_length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    # PyTorch's exporter leaves out the last axis of a real signal.
    signal = signal.unsqueeze(2) if signal.ndim == 2 else signal
    if signal.ndim != 3:
        raise ValueError(f"expected a signal (batch, time, 1 or 2), got {list(signal.shape)}")
    size = signal.shape[1]
    length = frame_length or (size if window is None else window.shape[0])
    if (
        not 0 < length <= size
        or frame_step < 1
        or not (window is None or window.shape == (length,))
    ):
        raise ValueError(
            f"expected a positive step, and a frame that fits {size} samples and matches the "
            f"window; got a step of {frame_step} and a frame of {length}"
        )
    starts = counting((size - length) // frame_step + 1, signal, 0, 2) * frame_step
    frames = as_float(take(signal, starts + counting(length, signal), axis=1))
    if window is not None:
        frames = frames * as_float(window).unsqueeze(1)
    return (dft(frames, onesided=onesided) + _rounding_floor(frames)).to(signal.dtype)


def _rounding_floor(frames: Tensor) -> Tensor:
    """Far less than the transform's rounding error, but enough that only silence gives a 0.

    Exporters write a phase as `atan(imaginary / real)`, which is NaN for an empty bin, and -π for a
    negative real one where PyTorch has π. Such files rely on another runtime's rounding errors.
    """
    return frames.detach().abs().amax((2, 3), True) * tynx.finfo(frames.dtype).eps ** 2


@lowers("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    *,
    output_datatype: int = 1,
) -> NDArray[Any]:
    bands, length = int(num_mel_bins), int(dft_length)
    # Evenly spaced mels are a geometric series in 700 + hertz.
    low, high = 700 + float(lower_edge_hertz), 700 + float(upper_edge_hertz)
    hertz = low * (high / low) ** (np.arange(bands + 2) / (bands + 2)) - 700
    edges = (length + 1) * hertz // int(sample_rate)
    if edges.min() < 0 or edges.max() > length // 2 + 1:
        raise ValueError(
            f"expected edges from 0 to {sample_rate / 2} Hz, got {lower_edge_hertz} and "
            f"{upper_edge_hertz}"
        )
    bins, left, peak, right = (
        np.arange(length // 2 + 1)[:, None],
        edges[:-2],
        edges[1:-1],
        edges[2:],
    )
    rising, falling = (bins - left) / (peak - left).clip(1), (right - bins) / (right - peak).clip(1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return weights.astype(numpy_dtype(dtype_name(output_datatype)))
