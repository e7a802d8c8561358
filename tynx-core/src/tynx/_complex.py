"""Complex values as a pair of real tensors: enough to take a spectrum apart, and to mask it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.shapes import stack


def _on_both_parts(name: str) -> Callable[..., ComplexTensor]:
    def method(self: ComplexTensor, *args: Any, **kwargs: Any) -> ComplexTensor:
        parts = (self.real, self.imag)
        return ComplexTensor(*(getattr(part, name)(*args, **kwargs) for part in parts))

    return method


class ComplexTensor:
    """What `stft` gives. It is no `Tensor`: `abs`, `angle`, `real` and `imag` lead back to one."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag
        self.shape, self.ndim, self.device = real.shape, real.ndim, real.device
        self.dtype = f"complex{16 * real.dtype.itemsize}"

    __getitem__ = _on_both_parts("__getitem__")
    __neg__ = _on_both_parts("__neg__")
    __truediv__ = _on_both_parts("__truediv__")
    clone = _on_both_parts("clone")
    contiguous = _on_both_parts("contiguous")
    cpu = _on_both_parts("cpu")
    detach = _on_both_parts("detach")
    permute = _on_both_parts("permute")
    reshape = _on_both_parts("reshape")
    squeeze = _on_both_parts("squeeze")
    transpose = _on_both_parts("transpose")
    unsqueeze = _on_both_parts("unsqueeze")
    view = _on_both_parts("view")

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.real.size(dim)

    def abs(self) -> Tensor:
        """The magnitudes. The gradient at 0 is 0."""
        return view_as_real(self).norm(2, -1)

    __abs__ = abs

    def angle(self) -> Tensor:
        """The phases, from -π to π. The gradient at 0 is 0."""
        is_zero = (self.real == 0) & (self.imag == 0)
        return self.imag.masked_fill(is_zero, 0).atan2(self.real.masked_fill(is_zero, 1))

    def conj(self) -> ComplexTensor:
        """The complex conjugates."""
        return ComplexTensor(self.real, -self.imag)

    def numpy(self) -> NDArray[Any]:
        """The values, as a complex array."""
        return np.asarray(self.real.numpy() + 1j * self.imag.numpy())

    def __add__(self, other: ComplexTensor) -> ComplexTensor:
        return ComplexTensor(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: ComplexTensor) -> ComplexTensor:
        return self + -other

    def __mul__(self, other: ComplexTensor | Tensor | float) -> ComplexTensor:
        if not isinstance(other, ComplexTensor):
            return ComplexTensor(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return ComplexTensor(real, self.real * other.imag + self.imag * other.real)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"ComplexTensor(real={self.real!r}, imag={self.imag!r})"


def view_as_real(input: ComplexTensor) -> Tensor:
    """The real and imaginary parts along a new last axis. A copy, not a view."""
    return stack([input.real, input.imag], -1)


def view_as_complex(input: Tensor) -> ComplexTensor:
    """The complex values whose parts lie along the last axis."""
    if input.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex: expected a last size of 2, got shape {input.shape}")
    return ComplexTensor(input[..., 0], input[..., 1])


def polar(abs: Tensor, angle: Tensor) -> ComplexTensor:
    """The complex values of these magnitudes and phases."""
    return ComplexTensor(abs * angle.cos(), abs * angle.sin())
