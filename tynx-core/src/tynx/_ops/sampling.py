"""Random tensors. All of them are computed from `uniform`, so all of them capture."""

from __future__ import annotations

import math
from typing import Any

from tynx import _dtypes
from tynx._devices import Device, as_device
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.arguments import Sizes, as_shape, as_size
from tynx._ops.creation import finished, like
from tynx._ops.promotion import Operand
from tynx._ops.shapes import broadcast_shapes
from tynx._ops.sorting import searchsorted
from tynx._ops.validation import checked
from tynx._primitives.elementwise import cos, keep_where, log, log1p, sqrt, widened
from tynx._random import Generator, uniform


def _float_dtype(dtype: Any, operation: str) -> _dtypes.DType:
    resolved = _dtypes.as_dtype(dtype or _dtypes.float32)
    if not resolved.is_floating_point:
        raise DTypeError(f"{operation}: expected a floating-point dtype, got {resolved}")
    return resolved


def rand(
    *sizes: Sizes,
    size: Sizes = (),
    generator: Generator | None = None,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform values in [0, 1)."""
    kind = _float_dtype(dtype, "rand")
    values = uniform(as_shape(sizes or (size,)), as_device(device), generator)
    if kind.itemsize == 2:
        # Rounding to 16 bits could give 1, so drop the bits that don't fit first.
        steps = 2048 if kind is _dtypes.float16 else 256
        values = (values * steps).to(_dtypes.int64) / steps
    return finished(values.to(kind), requires_grad)


def randn(
    *sizes: Sizes,
    size: Sizes = (),
    generator: Generator | None = None,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Standard normal values."""
    kind = _float_dtype(dtype, "randn")
    shape = as_shape(sizes or (size,))
    radius, angle = (uniform(shape, as_device(device), generator) for _ in range(2))
    values = sqrt(log(1 - radius) * -2) * cos(angle * (2 * math.pi))
    return finished(values.to(kind), requires_grad)


def rand_like(input: Tensor, **options: Any) -> Tensor:
    """Uniform values in [0, 1), in `input`'s shape, dtype and device."""
    return rand(input.shape, **like(input, options))


def randn_like(input: Tensor, **options: Any) -> Tensor:
    """Standard normal values in `input`'s shape, dtype and device."""
    return randn(input.shape, **like(input, options))


def _random_bits(shape: Shape, draws: int, device: Device, generator: Generator | None) -> Tensor:
    """Integers that are not negative, with 24 random bits for each draw, up to 63."""
    bits = (uniform(shape, device, generator) * 2.0**24).long()
    for width in (24, 15)[: draws - 1]:
        bits = bits * 2**width + (uniform(shape, device, generator) * 2.0**width).long()
    return bits


def randint(
    low: int = 0,
    high: Any = None,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform integers in [low, high). With one bound, that is `high`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint: expected a tuple or list as the size, got {size!r}")
    low, high, kind = as_size(low), as_size(high), _dtypes.as_dtype(dtype or _dtypes.int64)
    if not _dtypes.lowest(kind) <= low < high <= _dtypes.highest(kind) + 1:
        raise ValueError(f"randint: expected low < high within {kind}, got {low} and {high}")
    bits = _random_bits(as_shape((size,)), 2 + (high - low > 2**24), as_device(device), generator)
    offsets = bits if high - low == 2**63 else bits.fmod(high - low)
    return finished((offsets + low).to(kind), requires_grad)


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    """`randint` in `input`'s shape, dtype and device."""
    return randint(low, high, input.shape, **like(input, options))


def randperm(
    n: int, *, generator: Generator | None = None, dtype: Any = None, device: str | None = None
) -> Tensor:
    """The integers from 0 to `n - 1` in a random order."""
    keys = _random_bits((as_size(n),), 2, as_device(device), generator)
    return keys.argsort().to(dtype or _dtypes.int64)


def normal(
    mean: Operand = 0.0, std: Operand = 1.0, size: Sizes | None = None, **options: Any
) -> Tensor:
    """Normal values, of `size` or of the shape of the tensors given. Takes `randn`'s options."""
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    if bool(given) == (size is not None):
        raise TypeError("normal: expected either a tensor as mean or std, or a size")
    if not isinstance(std, Tensor) and std < 0:
        raise ValueError(f"normal: expected a std of 0 or more, got {std}")
    requires_grad = options.pop("requires_grad", False)
    shape = broadcast_shapes(*(x.shape for x in given)) if size is None else size
    noise = randn(shape, **(like(given[0], options) if given else options))
    if isinstance(std, Tensor):
        noise = checked(noise, (std >= 0).all(), "normal: expected a std of 0 or more")
    return finished((noise * std + mean).detach(), requires_grad)


def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """1 with the probabilities in `input`, or with `p`, and otherwise 0."""
    return _flips(input, input if p is None else p, generator)


def _flips(like: Tensor, p: Operand, generator: Generator | None) -> Tensor:
    draws, message = uniform(like.shape, like.device, generator), "bernoulli: expected p in [0, 1]"
    if isinstance(p, Tensor):
        draws = checked(draws, ((p >= 0) & (p <= 1)).all(), message)
    elif not 0 <= p <= 1:
        raise ValueError(f"{message}, got {p}")
    return (draws < p).to(like.dtype)


def _exponential(shape: Shape, device: Device, generator: Generator | None) -> Tensor:
    """Standard exponential values, never 0."""
    return -log1p(-uniform(shape, device, generator).clamp(min=2.0**-25))


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Indices drawn in proportion to the weights in a vector, or in each row of a matrix."""
    _float_dtype(input.dtype, "multinomial")
    if input.ndim not in (1, 2):
        raise ShapeError(f"multinomial: expected a vector or a matrix, got shape {input.shape}")
    if num_samples < 1 or (not replacement and num_samples > input.shape[-1]):
        raise ValueError(
            f"multinomial: expected 1 sample or more, and at most {input.shape[-1]} without "
            f"replacement; got {num_samples}"
        )
    weights = widened(input.detach())
    usable = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
    message = "multinomial: expected finite weights of 0 or more, with a positive sum"
    weights = checked(weights, usable, message)
    if replacement and num_samples > 1:
        # Scaled so that the last sum is exactly 1, which no draw reaches.
        sums = weights.cumsum(-1)
        draws = uniform((*input.shape[:-1], num_samples), input.device, generator)
        return searchsorted(sums / sums[..., -1:], draws, right=True)
    # A race of exponential clocks: the order of arrival is a sample without replacement.
    speeds = weights / _exponential(input.shape, input.device, generator)
    speeds = keep_where(weights > 0, speeds, -1)
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices


def uniform_(
    self: Tensor, a: float = 0, b: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Overwrite with uniform values in [a, b)."""
    return self.copy_(rand_like(self, generator=generator) * (b - a) + a)


def normal_(
    self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Overwrite with normal values."""
    return self.copy_(normal(mean, std, self.shape, **like(self, {"generator": generator})))


def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Overwrite with 1 with probability `p`, and otherwise 0."""
    return self.copy_(_flips(self, p, generator))


def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Overwrite with exponential values of rate `lambd`."""
    _float_dtype(self.dtype, "exponential_")
    return self.copy_(_exponential(self.shape, self.device, generator) / lambd)


def random_(
    self: Tensor, low: int, high: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Overwrite with uniform integers in [low, high). With one bound, that is `high`."""
    return self.copy_(randint_like(self, low, high, generator=generator))
