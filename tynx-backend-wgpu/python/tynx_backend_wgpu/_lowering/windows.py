"""Convolution and pooling. Their windows are a strided view of a channels-last image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _values as values
from .._dtypes import least
from .._kernels import ceil_div
from .._kernels.gemm import gemm
from .._kernels.reduce import first_extreme, reduce_last
from .._planner import Planner
from .._values import Load, Shape, Value, along


class Sweep(NamedTuple):
    """Along one axis, tap t of window i is at `start + i * stride + t * dilation`."""

    windows: int
    taps: int
    start: int
    stride: int
    dilation: int


def _sweeps(size: Shape, kernel: Shape, **how: Shape) -> list[Sweep]:
    settings = (how[name] for name in ("strides", "pads_before", "pads_after", "dilations"))
    return [
        Sweep(
            (n + before + after - dilation * (k - 1) - 1) // stride + 1,
            k,
            -before,
            stride,
            dilation,
        )
        for n, k, stride, before, after, dilation in zip(size, kernel, *settings, strict=True)
    ]


def _channels_last(x: Value) -> Value:
    return values.permute(x, [0, *range(2, len(x.shape)), 1])


def _channels_first(x: Value) -> Value:
    return values.permute(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _image(planner: Planner, x: Value) -> Load:
    """[n, *size, c], with the channels side by side in memory."""
    x = _channels_last(planner.widen(x))
    if (
        isinstance(x, Load)
        and values.is_plain(x)
        and (x.address.strides[-1] == 1 or x.shape[-1] == 1)
    ):
        return x
    return planner.row_major(x)


def _windows(image: Load, sweeps: Sequence[Sweep], fill: float = 0) -> Load:
    """[n, *windows, c, *taps]"""
    d = len(sweeps)
    windows, taps = [sweep.windows for sweep in sweeps], [sweep.taps for sweep in sweeps]
    shape = (image.shape[0], *windows, image.shape[-1], *taps)
    spatial = [
        along(len(shape), {1 + i: sweep.stride, d + 2 + i: sweep.dilation}, sweep.start)
        for i, sweep in enumerate(sweeps)
    ]
    positions = [along(len(shape), {0: 1}), *spatial, along(len(shape), {d + 1: 1})]
    return values.gathered(image, shape, positions, fill)


def _whole_vectors(planner: Planner, x: Value, groups: int) -> Value:
    """Pad axis 1 with zeros to a multiple of four, if the channels can then be read as vectors."""
    if groups > 1 or x.shape[1] < 3 or x.shape[1] % 4 == 0:
        return x
    after = [-size % 4 if axis == 1 else 0 for axis, size in enumerate(x.shape)]
    return values.pad(planner.plain(x), [0] * len(after), after, 0)


def _is_thin(groups: int, inputs: int, outputs: int) -> bool:
    """Whether each group is too small a matrix for tiles, as in a depthwise convolution."""
    return groups > 1 and inputs * outputs < 64


def _pack(planner: Planner, filters: Value) -> Load:
    """Lay [groups, outputs, inputs, *taps] out so that the outputs are side by side."""
    turn = [*range(3, len(filters.shape)), 2, 0, 1]
    packed = planner.row_major(values.permute(planner.widen(filters), turn))
    return planner.plain(values.permute(packed, values.inverse(turn)))


def _correlate(planner: Planner, windows: Value, filters: Value) -> Value:
    """[n, *windows, groups * inputs, *taps] by [groups, outputs, inputs, *taps], channels last."""
    groups, outputs, inputs, *taps = filters.shape
    d = len(taps)
    places = windows.shape[: d + 1]
    if _is_thin(groups, inputs, outputs):
        spread = values.reshape(windows, (*places, groups, 1, inputs, *taps))
        result = reduce_last(planner, "add", planner.apply("mul", spread, filters), d + 1, False)
    else:
        split = values.reshape(windows, (*places, groups, inputs, *taps))
        a = values.permute(split, [d + 1, *range(d + 1), *range(d + 3, 2 * d + 3), d + 2])
        b = values.permute(filters, [0, 1, *range(3, d + 3), 2])
        result = values.permute(gemm(planner, a, b, 1, d + 1), [*range(1, d + 2), 0, d + 2])
    return planner.reshape(result, (*places, groups * outputs))


def _by_group(planner: Planner, weight: Value, groups: int) -> Value:
    return planner.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))


def conv(
    planner: Planner,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    groups: int,
    **how: Shape,
) -> Value:
    sweeps = _sweeps(x.shape[2:], weight.shape[2:], **how)
    shape = (x.shape[0], *(sweep.windows for sweep in sweeps), weight.shape[0])
    y: Value = values.constant(0, planner.widen(x).dtype, shape)
    if 0 not in x.shape:
        image = _image(planner, _whole_vectors(planner, x, groups))
        filters = _pack(
            planner, _by_group(planner, _whole_vectors(planner, weight, groups), groups)
        )
        y = _correlate(planner, _windows(image, sweeps), filters)
    if bias is not None:
        y = planner.apply("add", y, planner.widen(bias))
    return planner.cast(_channels_first(y), x.dtype)


class Phase(NamedTuple):
    """Along one axis, the input positions that the same taps reach."""

    first: int
    first_tap: int
    tap_step: int
    sweep: Sweep
    """Over the forward result: the windows from which those taps came."""


def _phases(size: int, forward: Sweep) -> list[Phase]:
    _, taps, start, stride, dilation = forward
    common, phases = math.gcd(stride, dilation), []
    for first in range(min(stride, size)):
        reaching = [t for t in range(taps) if (first - start - t * dilation) % stride == 0]
        tap = reaching[0] if reaching else 0
        window, count = (first - start - tap * dilation) // stride, ceil_div(size - first, stride)
        sweep = Sweep(count, len(reaching), window, 1, -(dilation // common))
        phases.append(Phase(first, tap, stride // common, sweep))
    return phases


def _transposed(
    planner: Planner,
    shape: Shape,
    dtype: str,
    forward: Sequence[Sweep],
    collect: Callable[[list[Sweep], Callable[[Value], Value]], Value],
) -> Value:
    """The gradient of a channels-last input of `shape`, one phase of the strides at a time.

    Within a phase it is an ordinary sweep over the result's gradient, so no product is wasted.
    `collect` gets that sweep, and a function that picks the phase's taps from the last axes.
    """
    result = planner.fresh(shape, dtype)
    for phases in itertools.product(*map(_phases, shape[1:-1], forward)):
        sweeps = [phase.sweep for phase in phases]

        def pick(value: Value, phases: Sequence[Phase] = phases) -> Value:
            kept = value.shape[: -len(phases)]
            starts = [*[0] * len(kept), *(phase.first_tap for phase in phases)]
            steps = [*[1] * len(kept), *(phase.tap_step for phase in phases)]
            return values.select(value, starts, (*kept, *(p.sweep.taps for p in phases)), steps)

        sizes = (shape[0], *(sweep.windows for sweep in sweeps), shape[-1])
        reached = all(sweep.taps for sweep in sweeps)
        part = (
            planner.cast(collect(sweeps, pick), dtype)
            if reached
            else values.constant(0, dtype, sizes)
        )
        if sizes == shape:
            return _channels_first(part)
        starts, steps = [phase.first for phase in phases], [sweep.stride for sweep in forward]
        planner.store((values.select(result, [0, *starts, 0], sizes, [1, *steps, 1]), part))
    return _channels_first(result)


def _conv_input_grad(
    planner: Planner, g: Value, weight: Value, groups: int, size: Shape, **how: Shape
) -> Value:
    shape = (g.shape[0], *size, weight.shape[1] * groups)
    if 0 in g.shape:
        return _channels_first(values.constant(0, g.dtype, shape))
    image, grouped = _image(planner, g), _by_group(planner, weight, groups)
    filters = _pack(planner, values.permute(grouped, [0, 2, 1, *range(3, len(grouped.shape))]))

    def collect(sweeps: list[Sweep], pick: Callable[[Value], Value]) -> Value:
        return _correlate(planner, _windows(image, sweeps), pick(filters))

    return _transposed(planner, shape, g.dtype, _sweeps(size, weight.shape[2:], **how), collect)


def _conv_weight_grad(
    planner: Planner, g: Value, x: Value, groups: int, kernel: Shape, **how: Shape
) -> Value:
    d, channels = len(kernel), x.shape[1] // groups
    if 0 in x.shape or 0 in g.shape:
        return values.constant(0, x.dtype, (g.shape[1], channels, *kernel))
    image = _image(planner, _whole_vectors(planner, x, groups))
    windows = _windows(image, _sweeps(x.shape[2:], kernel, **how))
    places, inputs, outputs = (
        windows.shape[: d + 1],
        image.shape[-1] // groups,
        g.shape[1] // groups,
    )
    # Both become [groups, …, n, *windows], with the sum running over the last axes.
    a = values.reshape(_image(planner, g), (*places, groups, outputs))
    a = values.permute(a, [d + 1, d + 2, *range(d + 1)])
    b = values.reshape(windows, (*places, groups, inputs, *kernel))
    b = values.permute(b, [d + 1, *range(d + 3, 2 * d + 3), d + 2, *range(d + 1)])
    if _is_thin(groups, inputs, outputs):
        a = values.reshape(a, (groups, outputs, *[1] * (d + 1), *places))
        b = values.reshape(b, (groups, 1, *kernel, inputs, *places))
        turn = [*range(2, d + 2), 1, d + 2, 0]
        products = values.permute(planner.apply("mul", a, b), [*turn, *range(d + 3, 2 * d + 4)])
        result = values.permute(
            reduce_last(planner, "add", products, d + 1, False), values.inverse(turn)
        )
    else:
        result = gemm(planner, a, b, 1, d + 1)
    result = _channels_first(planner.reshape(result, (g.shape[1], *kernel, inputs)))
    return planner.cast(values.narrow(result, 1, 0, channels), x.dtype)


def _pool_windows(planner: Planner, x: Value, fill: float, kernel: Shape, **how: Shape) -> Value:
    """Pooling reads its input where it lies: a change of layout would cost as much as it does."""
    image = planner.plain(_channels_last(planner.widen(x)))
    return _windows(image, _sweeps(x.shape[2:], kernel, **how), fill)


def _max_pool(planner: Planner, x: Value, kernel: Shape, **how: Shape) -> Value:
    windows = _pool_windows(planner, x, least(x.dtype), kernel, **how)
    result = reduce_last(planner, "maximum", windows, len(kernel), False)
    return planner.cast(_channels_first(result), x.dtype)


def _share(planner: Planner, total: Value, kernel: Shape) -> Value:
    return planner.apply("div", total, values.constant(math.prod(kernel), total.dtype))


def _avg_pool(planner: Planner, x: Value, kernel: Shape, **how: Shape) -> Value:
    total = reduce_last(
        planner, "add", _pool_windows(planner, x, 0, kernel, **how), len(kernel), False
    )
    return planner.cast(_channels_first(_share(planner, total, kernel)), x.dtype)


def _max_pool_backward(planner: Planner, g: Value, x: Value, kernel: Shape, **how: Shape) -> Value:
    windows, d = _pool_windows(planner, x, least(x.dtype), kernel, **how), len(kernel)
    winners, image = (
        planner.plain(first_extreme(planner, "maximum", windows, d, False)),
        _image(planner, g),
    )

    def collect(sweeps: list[Sweep], pick: Callable[[Value], Value]) -> Value:
        won = planner.apply("eq", _windows(winners, sweeps), pick(values.counting(kernel)))
        terms = planner.apply(
            "where", won, _windows(image, sweeps), values.constant(0, image.dtype)
        )
        return reduce_last(planner, "add", terms, d, False)

    forward = _sweeps(x.shape[2:], kernel, **how)
    return _transposed(planner, _channels_last(x).shape, x.dtype, forward, collect)


def _avg_pool_backward(
    planner: Planner, g: Value, kernel: Shape, size: Shape, **how: Shape
) -> Value:
    image, forward = _image(planner, g), _sweeps(size, kernel, **how)
    if all(sweep.windows == 1 for sweep in forward):
        # With one window the stride means nothing, and a stride of 1 has a single phase.
        forward = [sweep._replace(stride=1) for sweep in forward]

    def collect(sweeps: list[Sweep], pick: Callable[[Value], Value]) -> Value:
        total = reduce_last(planner, "add", _windows(image, sweeps), len(kernel), False)
        return _share(planner, total, kernel)

    return _transposed(planner, (g.shape[0], *size, g.shape[1]), g.dtype, forward, collect)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "conv": conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "max_pool": _max_pool,
    "max_pool_backward": _max_pool_backward,
    "avg_pool": _avg_pool,
    "avg_pool_backward": _avg_pool_backward,
}
