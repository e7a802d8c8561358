"""Move values through a backend, and judge what comes back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tynx.backend import Backend, Buffer

from ._cases_optional import OPTIONAL
from ._data import FLOATS, Value

Check: TypeAlias = tuple[str, Callable[[], None]]
"""A description, and a function that raises when the backend is wrong."""

LAYOUTS = ("permuted", "sliced", "flipped", "expanded")

_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
# Their error is relative to each element. That of the other inexact primitives, where terms
# cancel, is relative to the largest element.
_POINTWISE = {"cast", "add", "sub", "mul", "div", "rem", "pow", "atan2", "prod"}
_POINTWISE |= {"exp", "log", "log1p", "sqrt", "tanh", "erf"}
_EXACT = {"full", "neg", "abs", "floor", "round", "maximum", "minimum", "where", "max", "min"}
_EXACT |= {"reshape", "permute", "expand", "flip", "slice", "slice_assign", "concat", "gather"}
_EXACT |= {"relu", "relu_backward", "max_pool", "pad", "take", "random_uniform", "copy"}
_EXACT |= {"quantize", "lookup"}


def upload(backend: Backend, operand: Value) -> Buffer:
    buffer = backend.from_numpy(np.array(operand.array, order="C"))
    if operand.dtype == "bfloat16":
        return backend.run("cast", [buffer], {"dtype": "bfloat16"})
    return buffer


def download(backend: Backend, buffer: Buffer, dtype: str) -> Value:
    if dtype == "bfloat16":
        buffer = backend.run("cast", [buffer], {"dtype": "float32"})
    return Value(np.array(backend.to_numpy(buffer)), dtype)


def arrange(backend: Backend, operand: Value, layout: str) -> tuple[Buffer, Value]:
    """Make an operand the result of a primitive that a backend may implement as a strided view."""
    array, dtype = operand.array, operand.dtype
    rank = array.ndim
    # An expanded vector is a constant, whose statistics are all rounding error.
    if layout == "dense" or rank < (2 if layout == "expanded" else 1) or array.size == 0:
        return upload(backend, operand), operand
    settings: dict[str, tuple[int, ...]]
    if layout == "permuted":
        primitive, stored, settings = "permute", array.T, {"axes": tuple(reversed(range(rank)))}
    elif layout == "flipped":
        primitive, stored, settings = "flip", np.flip(array), {"axes": tuple(range(rank))}
    elif layout == "expanded":
        primitive, stored, settings = "expand", array[:1], {"shape": array.shape}
        operand = Value(np.broadcast_to(stored, array.shape), dtype)
    else:
        primitive = "slice"
        stored = np.ones((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
        stored[..., 1::2] = array
        starts, steps = (*[0] * (rank - 1), 1), (*[1] * (rank - 1), 2)
        settings = {"starts": starts, "sizes": array.shape, "steps": steps}
    return backend.run(primitive, [upload(backend, Value(stored, dtype))], settings), operand


def compare(primitive: str, actual: Value, expected: Value, slack: float = 0.0) -> None:
    """Raise an AssertionError unless `actual` is what `primitive` may return for `expected`."""
    got, want = actual.array, expected.array
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise AssertionError(
            f"expected {want.dtype}{list(want.shape)}, got {got.dtype}{list(got.shape)}"
        )
    got, want = got.ravel(), want.ravel()
    good = got == want
    if expected.dtype in FLOATS:
        got, want = got.astype(np.float64), want.astype(np.float64)
        good |= np.isnan(got) & np.isnan(want)
        finite = np.isfinite(want)
        if primitive not in _EXACT and finite.any():
            size = np.abs(want[finite])
            # GPUs flush subnormal numbers to zero.
            least = float(np.finfo(expected.array.dtype).tiny)
            scale = size if primitive in _POINTWISE else size.max()
            # Rounding adds up over the steps of a decomposition or a graph.
            steps = 4 if primitive in OPTIONAL or primitive == "graph" else 1
            allowed = steps * _TOLERANCES[expected.dtype] * scale + slack * size.max() + least
            good[finite] |= np.abs(got[finite] - want[finite]) <= allowed
    if not good.all():
        first = int(np.argmin(good))
        at = [int(i) for i in np.unravel_index(first, expected.array.shape)]
        raise AssertionError(
            f"{int((~good).sum())} of {good.size} elements differ, the first at {at}: "
            f"expected {want[first]}, got {got[first]}"
        )


def compare_all(
    backend: Backend,
    primitive: str,
    buffers: Sequence[Buffer],
    expected: Sequence[Value],
    slack: float = 0.0,
) -> None:
    if len(buffers) != len(expected):
        raise AssertionError(f"expected {len(expected)} results, got {len(buffers)}")
    for position, (buffer, want) in enumerate(zip(buffers, expected, strict=True)):
        try:
            compare(primitive, download(backend, buffer, want.dtype), want, slack)
        except AssertionError as error:
            what = "copy" if primitive == "copy" else "result"
            raise AssertionError(f"{what} {position}: {error}") from None


def expect_error(error: type[Exception], backend: Backend, call: Callable[[], object]) -> None:
    try:
        call()
        backend.synchronize()
    except error:
        backend.synchronize()  # An error is reported once, and leaves the backend usable.
    else:
        raise AssertionError(f"expected {error.__name__}, and nothing was raised")
