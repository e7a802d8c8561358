"""What the families share: axes, constants and precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend import DType, as_dtype, has_dtype, primitives
from tynx.extend.arrays import positions, scalar
from tynx.extend.primitives import maximum, minimum
from tynx.extend.sizes import broadcast_shapes, broadcasts_to, replaced, same
from tynx_onnx._ir.dtypes import dtype_name

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
ML = "ai.onnx.ml"


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"expected an axis from {-rank} to {rank - 1}, got {axis}")
    return int(axis) % rank


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given."""
    resolved = tuple([axis_of(axis, rank) for axis in axes])
    if len(set(resolved)) != len(resolved):
        raise ValueError(f"expected each axis once, got {list(axes)}")
    return resolved


def expect_rank(name: str, x: Tensor, *ranks: int) -> None:
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"expected {name} of rank {wanted}, got shape {list(x.shape)}")


def expect_length(name: str, values: Sequence[Any], length: int) -> None:
    if len(values) != length:
        raise ValueError(f"expected {length} values in {name}, got {list(values)}")


def expect_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if not broadcasts_to(x.shape, shape):
        raise ValueError(f"expected {name} to broadcast to {list(shape)}, got {list(x.shape)}")


def reshaped(x: Tensor, *shape: int) -> Tensor:
    """`x` in a shape that is given in full. Unlike `Tensor.reshape`, it makes no alias."""
    return x if same(x.shape, shape) else primitives.reshape(x, shape=shape)


def permuted(x: Tensor, *axes: int) -> Tensor:
    return x if axes == tuple(range(x.ndim)) else primitives.permute(x, axes=axes)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` with one axis moved."""
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return permuted(x, *axes)


def expanded(x: Tensor, *shape: int) -> Tensor:
    """`x` broadcast together with a shape."""
    shape = broadcast_shapes(x.shape, shape)
    return x if same(x.shape, shape) else primitives.expand(x, shape=shape)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A 1-d tensor laid along one of `rank` axes."""
    expect_rank("one value for each position of an axis: a tensor", values, 1)
    return reshaped(values, *replaced((1,) * rank, axis, values.shape[0]))


def counting(size: int, like: Tensor, axis: int = 0, rank: int = 1) -> Tensor:
    """The int64 values 0 to size - 1, along one of `rank` axes."""
    return along(positions(size, like.device), axis, rank)


def comparable(size: int, *positions: Tensor) -> Sequence[Tensor]:
    """Integers to compare with positions below `size`, as floats if those tell them apart.

    A backend fuses a comparison of floats with what reads it.
    """
    return [each.float() for each in positions] if size < 1 << 24 else positions


def constant(values: Any, like: Tensor, dtype: str | None = None) -> Tensor:
    """Host numbers on `like`'s backend, by default in its dtype."""
    return tynx.tensor(np.asarray(values), dtype or like.dtype, like.device)


def operand(value: Tensor | float, like: Tensor) -> Tensor:
    """A tensor as it is, or a number in `like`'s dtype."""
    return value if isinstance(value, Tensor) else scalar(value, like.dtype, like.device)


def clamped(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    return minimum(maximum(x, operand(low, x)), operand(high, x))


def tensor_dtype(code: int) -> DType:
    """The dtype that a `TensorProto.DataType` names."""
    return as_dtype(dtype_name(code))


def widest_float(like: Tensor) -> DType:
    """float64 where `like`'s backend has it."""
    return tynx.float64 if has_dtype(like.device, tynx.float64) else tynx.float32


def as_float(x: Tensor) -> Tensor:
    """`x` in a dtype fit for sums and chains of arithmetic: float32 at least."""
    if x.dtype.is_floating_point:
        return x.float() if x.dtype.itemsize == 2 else x
    return x.to(tynx.float32 if x.dtype.itemsize < 4 else widest_float(x))
