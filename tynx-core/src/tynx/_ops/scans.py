"""Running sums, products and extremes."""

from __future__ import annotations

from typing import Any

from tynx._engine.tensor import Tensor
from tynx._ops.arguments import numpy_names
from tynx._ops.arithmetic import where
from tynx._ops.extremes import ValuesAndIndices, along
from tynx._ops.pointwise import logaddexp
from tynx._ops.promotion import as_floating
from tynx._ops.reductions import accumulator
from tynx._primitives import reduction
from tynx._primitives.elementwise import widened
from tynx._primitives.indexing import gather, spread
from tynx._primitives.movement import reshape
from tynx._primitives.sources import positions


@numpy_names
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running sum. Integers and bools sum as int64."""
    x, axis = along(accumulator(input, dtype), dim, "cumsum")
    total = reduction.cumsum(x, axis=axis)
    return total if input.shape else reshape(total, shape=())


@numpy_names
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running product. Integers and bools multiply as int64."""
    x, axis = along(accumulator(input, dtype), dim, "cumprod")
    return reshape(reduction.cumprod(x, axis=axis), shape=input.shape)


@numpy_names
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow on the way."""
    x, axis = along(as_floating(input), dim, "logcumsumexp")
    return reshape(reduction.scan(widened(x), axis, logaddexp), shape=input.shape).to(x.dtype)


def _running_extreme(input: Tensor, dim: int, greatest: bool) -> ValuesAndIndices:
    x, axis = along(input, dim, "cummax" if greatest else "cummin")

    def winner(earlier: Tensor, later: Tensor) -> Tensor:
        old, new = (gather(x.detach(), indices, axis=axis) for indices in (earlier, later))
        return where((new >= old if greatest else new <= old) | (new != new), later, earlier)

    indices = reduction.scan(
        spread(positions(x.shape[axis], x.device), x.shape, axis), axis, winner
    )
    values = gather(x, indices, axis=axis)
    return ValuesAndIndices(*(reshape(each, shape=input.shape) for each in (values, indices)))


@numpy_names
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The greatest element so far, and where it last occurred."""
    return _running_extreme(input, dim, greatest=True)


@numpy_names
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The least element so far, and where it last occurred."""
    return _running_extreme(input, dim, greatest=False)
