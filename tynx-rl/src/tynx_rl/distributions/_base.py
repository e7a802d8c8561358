"""What distributions share, and `Independent`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tynx
from tynx import Tensor
from tynx.extend import checked
from tynx.extend.graph import is_tracing

Shape = tuple[int, ...]


class Distribution:
    """Samples have the shape `sample_shape + batch_shape + event_shape`.

    Values are checked unless `validate_args` is False: a bad one raises a ValueError, or in a
    captured call an IndexError.
    """

    has_rsample = False
    _validates_by_default = True

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.batch_shape, self.event_shape = tuple(batch_shape), tuple(event_shape)
        self._validates = self._validates_by_default if validate_args is None else validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether new distributions check values. On a GPU, each check is a wait."""
        Distribution._validates_by_default = value

    def _valid(self, value: Tensor, expected: str, holds: Callable[[Tensor], Tensor]) -> Tensor:
        """`value`, if it is as expected. Use the result: that is what keeps a check in a graph."""
        if not self._validates:
            return value
        message, verdicts = f"{type(self).__name__}: expected {expected}", holds(value.detach())
        if is_tracing():
            return checked(value, verdicts.all(), message)
        if not verdicts.numpy().all():
            raise ValueError(f"{message}, got {value.detach()}")
        return value

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Shape:
        return (*sample_shape, *self.batch_shape, *self.event_shape)

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {what}")

    def sample(self, sample_shape: Sequence[int] = (), *, seed: int | None = None) -> Tensor:
        """Draw, with no gradient. A `seed` fixes the draw, and leaves the generator alone."""
        with tynx.no_grad(), tynx.random.seeded(seed):
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw, so that gradients reach the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The log of the density or mass at `value`."""
        raise self._lacks("log_prob")

    def entropy(self) -> Tensor:
        """The entropy in nats, of shape `batch_shape`."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    @property
    def mode(self) -> Tensor:
        """The most likely value: a policy's deterministic action."""
        raise self._lacks("mode")

    @property
    def mean(self) -> Tensor:
        """The mean."""
        raise self._lacks("mean")

    @property
    def variance(self) -> Tensor:
        """The variance."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def __repr__(self) -> str:
        shapes = f"batch_shape={self.batch_shape}, event_shape={self.event_shape}"
        return f"{type(self).__name__}({shapes})"


def as_floats(*values: Tensor | float) -> list[Tensor]:
    """Numbers and tensors as floating-point tensors, beside the first tensor among them."""
    like = next((value for value in values if isinstance(value, Tensor)), None)
    dtype = like.dtype if like is not None and like.dtype.is_floating_point else tynx.float32
    device = None if like is None else like.device
    tensors = [x if isinstance(x, Tensor) else tynx.tensor(x, dtype, device) for x in values]
    return [x if x.dtype.is_floating_point else x.to(dtype) for x in tensors]


def sum_last(value: Tensor, count: int) -> Tensor:
    """The sum over the last `count` axes."""
    return value.sum(tuple(range(-count, 0))) if count else value


class Independent(Distribution):
    """Treats the last batch axes of a distribution as one event, so that `log_prob` sums them."""

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        shape, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(shape):
            raise ValueError(
                f"Independent: expected at most {len(shape)} axes of the batch {shape}, got {count}"
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample = base_distribution.has_rsample
        kept = len(shape) - count
        super().__init__(shape[:kept], shape[kept:] + base_distribution.event_shape, validate_args)

    def sample(self, sample_shape: Sequence[int] = (), *, seed: int | None = None) -> Tensor:
        with tynx.random.seeded(seed):
            return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance
