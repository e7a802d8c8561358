"""Running sums and products."""

from __future__ import annotations

from collections.abc import Callable

import tynx
from tynx import Tensor
from tynx.extend.primitives import cumsum, flip
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import as_float, axis_of
from tynx_onnx._operators.padding import pad


def _running(name: str, since: int, scan: Callable[[Tensor, int], Tensor], neutral: int) -> None:
    @lowers(name, since=since)
    def lowering(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis_of(axis, x.ndim)
        x = flip(x, axes=(axis,)) if reverse else x
        y = scan(pad(x, [1, -1], neutral, [axis]) if exclusive else x, axis)
        return flip(y, axes=(axis,)) if reverse else y


_running("CumSum", 11, lambda x, axis: cumsum(x, axis=axis), 0)
_running("CumProd", 26, lambda x, axis: tynx.cumprod(x, axis, dtype=x.dtype), 1)


@lowers("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return tynx.logcumsumexp(as_float(x), axis_of(axis, x.ndim)).to(x.dtype)
