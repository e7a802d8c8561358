"""The arithmetic of weight norm and spectral norm, which each have two interfaces."""

from __future__ import annotations

from tynx._engine.state import no_grad
from tynx._engine.tensor import Tensor
from tynx._ops.arguments import as_axis
from tynx._ops.sampling import randn
from tynx.nn._functional.linear import normalize
from tynx.nn._layers.convolution import _ConvTranspose
from tynx.nn.module import Module


def norm_except(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`; as in PyTorch, for None or -1 that of the whole."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != as_axis(dim, weight.ndim, "norm")]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


def rescaled(length: Tensor, direction: Tensor, dim: int | None) -> Tensor:
    """Weight norm (Salimans and Kingma, 2016)."""
    return direction * (length / norm_except(direction, dim))


class PowerIteration:
    """Estimates a weight's largest singular value from its two singular vectors, `u` and `v`."""

    def __init__(self, module: Module, count: int, eps: float, dim: int | None) -> None:
        if count < 1:
            raise ValueError(f"spectral_norm: expected n_power_iterations above 0, got {count}")
        self.count, self.eps = count, eps
        self.dim = int(isinstance(module, _ConvTranspose)) if dim is None else dim

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def unit(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    def first_guess(self, weight: Tensor) -> list[Tensor]:
        sizes = self._matrix(weight).shape
        return [self.unit(randn(n, dtype=weight.dtype, device=weight.device)) for n in sizes]

    @no_grad()
    def improve(self, weight: Tensor, u: Tensor, v: Tensor, count: int, u_first: bool) -> None:
        matrix = self._matrix(weight)
        halves = [(u, matrix, v), (v, matrix.T, u)]
        for target, factor, source in (halves if u_first else halves[::-1]) * count:
            target.copy_(self.unit(factor @ source))

    def normalised(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Spectral norm (Miyato and others, 2018)."""
        return weight / (u @ (self._matrix(weight) @ v))
