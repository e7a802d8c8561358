"""Initialisers. Each overwrites a tensor in place, records no gradient, and returns it."""

from __future__ import annotations

import math

import numpy as np

from tynx._engine.state import no_grad
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops import creation
from tynx._ops.sampling import rand_like, randn, randn_like
from tynx._random import Generator

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_GAINS = dict.fromkeys(["linear", "sigmoid", *_CONVOLUTIONS], 1.0)
_GAINS |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what a nonlinearity does to the variance."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"calculate_gain: expected one of {known}; got {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    # Private in PyTorch too, but custom layers call it by this name.
    if len(tensor.shape) < 2:
        raise ShapeError(f"expected 2 dims or more for fan in and fan out, got {tensor.shape}")
    field = math.prod(tensor.shape[2:])
    return tensor.shape[1] * field, tensor.shape[0] * field


def _overwrite(tensor: Tensor, values: Tensor) -> Tensor:
    with no_grad():
        return tensor.copy_(values)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value."""
    return _overwrite(tensor, creation.full_like(tensor, val))


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    if len(tensor.shape) != 2:
        raise ShapeError(f"eye_: expected a matrix, got shape {tensor.shape}")
    return _overwrite(tensor, creation.eye(*tensor.shape, device=tensor.device))


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform values in [a, b)."""
    return _overwrite(tensor, rand_like(tensor, generator=generator) * (b - a) + a)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Normal values."""
    return _overwrite(tensor, randn_like(tensor, generator=generator) * std + mean)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal values, conditioned on lying in [a, b]."""
    if min(mean - a, b - mean) > 6 * std:  # `randn` never reaches that far.
        return normal_(tensor, mean, std, generator)
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))
    draws = rand_like(tensor, dtype="float32", generator=generator) * (high - low) + low
    inside = 1 - 2.0**-24  # erfinv is infinite at 1, which would put a sample on a far bound.
    normal = draws.clamp(-inside, inside).erfinv() * (std * math.sqrt(2)) + mean
    return _overwrite(tensor, normal.clamp(a, b))


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform values of variance `gain² * 2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal values of variance `gain² * 2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'expected mode "fan_in" or "fan_out", got {mode!r}')
    fan = _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform values of variance `gain² / fan`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal values of variance `gain² / fan`."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows or columns times `gain`, with the axes after the first flattened."""
    if len(tensor.shape) < 2:
        raise ShapeError(f"orthogonal_: expected 2 dims or more, got shape {tensor.shape}")
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = randn(max(rows, columns), min(rows, columns), generator=generator, device=tensor.device)
    q, r = np.linalg.qr(tall.numpy().astype(np.float64))
    # QR's sign convention would bias the result; this makes it uniform over orthogonal matrices.
    q = q * np.where(np.diagonal(r) < 0, -gain, gain)
    values = (q.T if rows < columns else q).reshape(tensor.shape)
    return _overwrite(tensor, creation.tensor(values, tensor.dtype, tensor.device))
