"""MultivariateNormal."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tynx
from tynx import Tensor, linalg
from tynx_rl.distributions._base import Distribution, as_floats


def _cholesky(matrix: Tensor) -> Tensor:
    try:
        return linalg.cholesky(matrix)
    except tynx.CaptureError:
        raise
    except RuntimeError as error:
        raise ValueError(f"MultivariateNormal: {error}") from error


def _inverse(lower: Tensor) -> Tensor:
    identity = tynx.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return linalg.solve_triangular(lower, identity, upper=False)


class MultivariateNormal(Distribution):
    """Normal vectors about `loc`, given their covariance, its inverse, or its Cholesky factor."""

    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ValueError(
                "MultivariateNormal: expected one of covariance_matrix, precision_matrix and "
                f"scale_tril, got {len(given)}"
            )
        loc, matrix = as_floats(loc, *given)
        if not loc.shape or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                f"MultivariateNormal: expected (…, n) and (…, n, n), got {loc.shape} and "
                f"{matrix.shape}"
            )
        batch = tynx.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch, loc.shape[-1:], validate_args)
        self.loc = self._valid(loc, "a loc that is not NaN", lambda x: x == x).expand(*batch, -1)
        if scale_tril is not None:
            expected = "a lower triangular scale_tril with a positive diagonal"
            self._factor = self._valid(
                matrix, expected, lambda x: (x == x.tril()).all(-1) & (x.diagonal(0, -2, -1) > 0)
            )
            return
        matrix = self._valid(matrix, "a symmetric matrix", lambda x: x.isclose(x.mT, atol=1e-6))
        if precision_matrix is None:
            self._factor = _cholesky(matrix)
        else:
            self._factor = _inverse(_cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT)

    def _batched(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, -1, -1)

    @property
    def scale_tril(self) -> Tensor:
        """The Cholesky factor of the covariance."""
        return self._batched(self._factor)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._batched(self._factor @ self._factor.mT)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = _inverse(self._factor)
        return self._batched(inverse.mT @ inverse)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._factor.square().sum(-1).expand(self.loc.shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*self._extended_shape(sample_shape), 1)
        noise = tynx.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + (self._factor @ noise).squeeze(-1)

    def _spread(self, columns: Tensor) -> Tensor:
        """The sum of the columns' squared Mahalanobis lengths."""
        return linalg.solve_triangular(self._factor, columns, upper=False).square().sum((-2, -1))

    def _log_normaliser(self) -> Tensor:
        log_scale = self._factor.diagonal(0, -2, -1).log().sum(-1)
        return log_scale + self.event_shape[0] * math.log(math.tau) / 2

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"MultivariateNormal: expected values that end in {self.event_shape}, got "
                f"{value.shape}"
            )
        return -0.5 * self._spread((value - self.loc).unsqueeze(-1)) - self._log_normaliser()

    def entropy(self) -> Tensor:
        return (self._log_normaliser() + self.event_shape[0] / 2).expand(self.batch_shape)
