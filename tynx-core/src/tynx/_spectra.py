"""The short-time Fourier transform, as a matrix product: it trains, captures and exports."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx._complex import ComplexTensor, view_as_real
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.creation import arange, tensor
from tynx._ops.shapes import cat
from tynx._ops.validation import checked
from tynx.nn.functional import pad


def _cosine_window(
    weights: Sequence[float], length: int, periodic: bool, options: dict[str, Any]
) -> Tensor:
    if length < 0:
        raise ValueError(f"expected a window_length of 0 or more, got {length}")
    angles = np.arange(length) * (math.tau / max(length - (not periodic), 1))
    values = sum(weight * np.cos(k * angles) for k, weight in enumerate(weights))
    options["dtype"] = options.get("dtype") or "float32"
    return tensor(np.ones(1) if length == 1 else values, **options)


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """The Hann window. Takes `dtype`, `device` and `requires_grad`."""
    return _cosine_window((0.5, -0.5), window_length, periodic, options)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    """The Hamming window. Takes `dtype`, `device` and `requires_grad`."""
    return _cosine_window((alpha, -beta), window_length, periodic, options)


def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """The Blackman window. Takes `dtype`, `device` and `requires_grad`."""
    return _cosine_window((0.42, -0.5, 0.08), window_length, periodic, options)


@functools.lru_cache(maxsize=8)
def _basis(size: int, bins: int, dtype: str) -> NDArray[Any]:
    """A row for the real part of each frequency, and then one for each imaginary part."""
    turns = np.outer(np.arange(bins), np.arange(size)) % size
    angles = np.arange(size) * (math.tau / size)
    # Exact zeros keep the first and last bins real, and so their phase off the cut at ±π.
    waves = [
        np.where(abs(x) < 1e-15, 0, x).astype(dtype) for x in (np.cos(angles), -np.sin(angles))
    ]
    return np.concatenate([wave[turns] for wave in waves])


def _basis_for(like: Tensor, size: int, bins: int) -> Tensor:
    wide = "float64" if like.dtype == "float64" else "float32"
    return tensor(_basis(size, bins, wide), like.dtype, like.device)


def _framing(
    name: str, like: Tensor, size: int, hop: int | None, width: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The hop, and the window centred in a frame."""
    hop, width = size // 4 if hop is None else hop, size if width is None else width
    if hop < 1 or not 0 < width <= size:
        raise ValueError(
            f"{name}: expected a positive hop_length, and a win_length from 1 to n_fft; got "
            f"{hop}, {width} and {size}"
        )
    window = like.new_ones(width) if window is None else window
    if window.shape != (width,):
        raise ShapeError(f"{name}: expected a window of shape ({width},), got {window.shape}")
    before = (size - width) // 2
    return hop, pad(window.to(like.dtype), (before, size - width - before))


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Any:
    """The spectrum of each frame of a real signal, or of a batch: (…, frequencies, frames).

    With `return_complex` it is a `ComplexTensor`, and otherwise has a last axis for the two parts.
    """
    if return_complex is None:
        raise ValueError("stft: expected return_complex=True or False, as PyTorch does")
    if not isinstance(input, Tensor) or not input.dtype.is_floating_point:
        raise DTypeError(f"stft: expected a real floating-point signal, got {input.dtype}")
    if input.ndim not in (1, 2):
        raise ShapeError(f"stft: expected a signal or a batch of them, got shape {input.shape}")
    hop, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    if center:
        input = pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode).squeeze(-2)
    if input.shape[-1] < n_fft:
        raise ShapeError(f"stft: expected at least {n_fft} samples, got {input.shape[-1]}")
    bins = n_fft if onesided is False else n_fft // 2 + 1
    frames = input.unfold(-1, n_fft, hop) * (window / math.sqrt(n_fft) if normalized else window)
    parts = (frames @ _basis_for(input, n_fft, bins).T).mT
    spectrum = ComplexTensor(parts[..., :bins, :], parts[..., bins:, :])
    return spectrum if return_complex else view_as_real(spectrum)


def istft(
    input: ComplexTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
) -> Tensor:
    """The real signal whose `stft` is nearest to `input`."""
    if not isinstance(input, ComplexTensor):
        raise TypeError("istft: expected a complex spectrum; make one with tynx.view_as_complex")
    bins = n_fft // 2 + 1
    allowed = (bins, n_fft) if onesided is None else (bins if onesided else n_fft,)
    if input.ndim not in (2, 3) or input.shape[-2] not in allowed:
        raise ShapeError(f"istft: expected (…, {allowed[0]}, frames), got shape {input.shape}")
    hop, window = _framing("istft", input.real, n_fft, hop_length, win_length, window)
    parts = cat([input.real[..., :bins, :], input.imag[..., :bins, :]], -2).mT
    # Each frequency but the first and the middle one also stands for its mirror image.
    uses = np.tile(np.where(2 * np.arange(bins) % n_fft, 2.0, 1.0), 2)
    shares = parts.new_tensor(uses / (math.sqrt(n_fft) if normalized else n_fft))
    frames = (parts * shares) @ _basis_for(parts, n_fft, bins) * window

    count = input.shape[-1]
    total = n_fft + hop * (count - 1)
    starts = arange(count, device=parts.device).unsqueeze(1) * hop
    places = (starts + arange(n_fft, device=parts.device)).flatten()
    signal = parts.new_zeros((*input.shape[:-2], total)).index_add(-1, places, frames.flatten(-2))
    cover = parts.new_zeros(total).index_add(0, places, window.square().repeat(count))
    start = n_fft // 2 if center else 0
    kept = slice(start, total - start if length is None else start + length)
    message = "istft: expected windows that overlap to cover every sample"
    signal = signal[..., kept] / checked(cover[kept], (cover[kept] > 1e-11).all(), message)
    return signal if length is None else pad(signal, (0, length - signal.shape[-1]))
