"""Reductions, and the positions of extremes."""

from __future__ import annotations

import math
from collections.abc import Callable

import tynx
from tynx import Tensor
from tynx.extend import arrays, primitives
from tynx.extend.arrays import filled, keep_where
from tynx.extend.primitives import flip
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import as_float, axes_of, axis_of, reshaped

Axes = tuple[int, ...]
_Reducer = Callable[[Tensor, Axes, bool], Tensor]


def _reduces(name: str) -> Callable[[_Reducer], _Reducer]:
    """Register a reducer. Given no axes, it must still map each element, as ReduceL1 does."""

    def register(reducer: _Reducer) -> _Reducer:
        @lowers(name)
        def lowering(
            x: Tensor,
            axes: list[int] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            if not axes and not noop_with_empty_axes:
                axes = list(range(x.ndim))
            chosen = {axis_of(axis, x.ndim) for axis in axes or ()}
            return reducer(x, tuple(sorted(chosen)), bool(keepdims)).to(x.dtype)

        return reducer

    return register


@_reduces("ReduceSum")
def total(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return primitives.sum_(x, axes=axes, keepdims=keepdims) if axes else x


@_reduces("ReduceProd")
def product(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return primitives.prod(x, axes=axes, keepdims=keepdims) if axes else x


@_reduces("ReduceMean")
def mean(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    if not axes:
        return x
    return total(as_float(x), axes, keepdims) / math.prod(x.shape[axis] for axis in axes)


def _extreme(x: Tensor, axes: Axes, keepdims: bool, greatest: bool) -> Tensor:
    if not axes:
        return x
    if any(x.shape[axis] == 0 for axis in axes):
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
        neutral = arrays.lowest(x.dtype) if greatest else arrays.highest(x.dtype)
        return filled(tuple(shape), neutral, x.dtype, x.device)
    numbers = x.int() if x.dtype is tynx.bool else x
    return (primitives.max_ if greatest else primitives.min_)(numbers, axes=axes, keepdims=keepdims)


@_reduces("ReduceMax")
def greatest(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return _extreme(x, axes, keepdims, greatest=True)


@_reduces("ReduceMin")
def least(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return _extreme(x, axes, keepdims, greatest=False)


@_reduces("ReduceL1")
def l1_norm(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return total(x.abs(), axes, keepdims)


@_reduces("ReduceSumSquare")
def sum_of_squares(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    x = arrays.widened(x)
    return total(x * x, axes, keepdims)


def root(x: Tensor, degree: float) -> Tensor:
    """The root that ends a norm. Its gradient at 0 is 0, as PyTorch's norms have it."""
    if degree == 1:
        return x
    nonzero = x != 0
    return keep_where(nonzero, keep_where(nonzero, x, 1) ** (1 / degree))


@_reduces("ReduceL2")
def l2_norm(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return root(sum_of_squares(as_float(x), axes, keepdims), 2)


@_reduces("ReduceLogSum")
def log_sum(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    return primitives.log(total(as_float(x), axes, keepdims))


@_reduces("ReduceLogSumExp")
def log_sum_exp(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    x = as_float(x)
    peak = greatest(x.detach(), axes, True)
    peak = keep_where(peak.abs() < math.inf, peak)
    logs = log_sum(primitives.exp(x - peak), axes, keepdims)
    return logs + reshaped(peak, *logs.shape)


def _finds(name: str, find: Callable[..., Tensor]) -> None:
    @lowers(name)
    def lowering(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        (axis,) = axes_of([axis], x.ndim)
        if select_last_index:
            found = -find(flip(x, axes=(axis,)), axis=axis) + (x.shape[axis] - 1)
        else:
            found = find(x, axis=axis)
        return found.unsqueeze(axis) if keepdims else found


_finds("ArgMax", primitives.argmax)
_finds("ArgMin", primitives.argmin)
