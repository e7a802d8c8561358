"""Max and average pooling, by window or to a given size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tynx._dim import is_dynamic, same, size_max, size_min
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._ops.arguments import Sizes
from tynx._primitives import pooling as primitives
from tynx._primitives.elementwise import keep_where, widened
from tynx._primitives.indexing import take
from tynx._primitives.sources import positions
from tynx._primitives.windows import Window
from tynx.nn._functional.convolution import batched, per_axis, unbatched

OutputSize = int | Sequence[int | None] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _named(function: _Function, name: str) -> _Function:
    function.__name__ = function.__qualname__ = name
    return function


def _window(
    x: Tensor, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Window:
    rank = len(x.shape) - 2
    kernel, pads = per_axis(size, rank, "kernel_size"), per_axis(padding, rank, "padding")
    strides, gaps = per_axis(stride or size, rank, "stride"), per_axis(dilation, rank, "dilation")
    after = []
    for length, width, step, pad, gap in zip(x.shape[2:], kernel, strides, pads, gaps, strict=True):
        if pad > width // 2:
            raise ValueError(f"expected a padding of at most half of {kernel}, got {padding}")
        extra = 0
        if ceil_mode:
            room = length + 2 * pad - gap * (width - 1) - 1
            # The last window may overhang, but must start before the padding at the end.
            last = size_min(-(-room // step), (length + pad - 1) // step)
            extra = size_max(last * step - room, 0)
        after.append(pad + extra)
    return Window(kernel, strides, pads, tuple(after), gaps)


def _flat_positions(x: Tensor) -> Tensor:
    return positions(math.prod(x.shape[2:]), x.device).reshape(1, 1, *x.shape[2:])


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def function(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest element of each window, and on request its flat position in the channel."""
        x = batched(name, input, rank)
        window = _window(x, kernel_size, stride, padding, dilation, ceil_mode)
        result = unbatched(primitives.max_pool(x, **window._asdict()), input, rank)
        if not return_indices:
            return result
        columns = window.unfold(x.detach(), -math.inf)
        sources = window.unfold(_flat_positions(x), -1)
        peaks = (columns == columns.amax(2, keepdim=True)) | (columns != columns)
        chosen = (peaks & (sources >= 0)).argmax(2, keepdim=True)
        return result, sources.expand(columns.shape).gather(2, chosen).reshape(result.shape)

    return _named(function, name)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    def function(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window."""
        x = batched(name, input, rank)
        window = _window(x, kernel_size, stride, padding, 1, ceil_mode)
        means = primitives.avg_pool(x, **window._asdict())
        if divisor_override is not None:
            return unbatched(means * (math.prod(window.kernel) / divisor_override), input, rank)
        size: Shape = x.shape[2:]
        if count_include_pad:
            pads = window.pads_before
            size = tuple([n + 2 * pad for n, pad in zip(size, pads, strict=True)])
            overhang = tuple([n - pad for n, pad in zip(window.pads_after, pads, strict=True)])
            window = window._replace(pads_before=(0,) * rank, pads_after=overhang)
        if not same(window.pads_after, (0,) * rank):
            means = means / primitives.avg_pool(x.new_ones(1, 1, *size), **window._asdict())
        return unbatched(means, input, rank)

    return _named(function, name)


def _adapted_axis(x: Tensor, axis: int, count: int, greatest: bool) -> Tensor:
    length = x.shape[axis]
    bins = positions(count, x.device).unsqueeze(1)
    starts, ends = bins * length // count, ((bins + 1) * length + (count - 1)) // count
    sources = starts + positions(length // count + 2, x.device)
    windows = take(x, sources.minimum(ends - 1), axis=axis)
    if greatest:
        return windows.max(axis + 1).values
    trailing = (1,) * (len(x.shape) - axis - 1)
    inside = keep_where((sources < ends).reshape(sources.shape + trailing), widened(windows))
    return (inside.sum(axis + 1) / (ends - starts).reshape(count, *trailing)).to(x.dtype)


def _adapted(x: Tensor, output_size: OutputSize, greatest: bool) -> Tensor:
    old, rank = x.shape[2:], len(x.shape) - 2
    wanted = output_size if isinstance(output_size, Sequence) else (output_size,) * rank
    if len(wanted) != rank or any(size is not None and size < 1 for size in wanted):
        raise ShapeError(f"expected {rank} positive output sizes, got {output_size}")
    new = tuple([n if size is None else size for n, size in zip(old, wanted, strict=True)])
    if same(new, (1,) * rank):
        if greatest:
            return x.flatten(2).max(2).values.reshape(*x.shape[:2], *new)
        return x.mean(tuple(range(2, rank + 2)), keepdim=True)
    if not is_dynamic(old) and all(n % size == 0 for n, size in zip(old, new, strict=True)):
        window = _window(
            x, [n // size for n, size in zip(old, new, strict=True)], None, 0, 1, False
        )
        return (primitives.max_pool if greatest else primitives.avg_pool)(x, **window._asdict())
    for axis in reversed(range(rank)):
        x = _adapted_axis(x, axis + 2, new[axis], greatest)
    return x


def _adaptive_pool(kind: str, rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_{kind}_pool{rank}d"

    def function(input: Tensor, output_size: OutputSize) -> Tensor:
        """Pool to a spatial size, where None keeps an axis's size."""
        pooled = _adapted(batched(name, input, rank), output_size, kind == "max")
        return unbatched(pooled, input, rank)

    return _named(function, name)


max_pool1d = _max_pool(1)
max_pool2d = _max_pool(2)
max_pool3d = _max_pool(3)
avg_pool1d = _avg_pool(1)
avg_pool2d = _avg_pool(2)
avg_pool3d = _avg_pool(3)
adaptive_avg_pool1d = _adaptive_pool("avg", 1)
adaptive_avg_pool2d = _adaptive_pool("avg", 2)
adaptive_avg_pool3d = _adaptive_pool("avg", 3)
adaptive_max_pool1d = _adaptive_pool("max", 1)
adaptive_max_pool2d = _adaptive_pool("max", 2)
adaptive_max_pool3d = _adaptive_pool("max", 3)
