"""PyTorch's type promotion, for tensors mixed with each other and with numbers."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from tynx import _dtypes
from tynx._devices import Device, as_device, require_dtype
from tynx._dtypes import DType, category, promote_types
from tynx._engine.dispatch import apply
from tynx._engine.tensor import Tensor
from tynx._primitives.elementwise import cast
from tynx._primitives.sources import scalar

Number: TypeAlias = bool | int | float
Operand: TypeAlias = Tensor | Number


def is_operand(value: object) -> bool:
    """Whether arithmetic takes this: a tensor, or a Python or NumPy number."""
    return isinstance(value, Tensor | int | float | np.integer | np.floating | np.bool_)


def number_dtype(value: Any) -> DType:
    """The dtype that a number has on its own."""
    if isinstance(value, bool | np.bool_):
        return _dtypes.bool_
    if isinstance(value, int | np.integer):
        return _dtypes.int64
    if isinstance(value, float | np.floating):
        return _dtypes.float32
    hint = "; wrap it with tynx.from_numpy" if isinstance(value, np.ndarray) else ""
    raise TypeError(f"expected a Tensor or a number, got {type(value).__name__}{hint}")


def result_type(*operands: Operand) -> DType:
    """The dtype of arithmetic on these. 0-d tensors, then numbers, count only by category."""
    tiers: list[DType | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Tensor):
            tier, dtype = int(not operand.shape), operand.dtype
        else:
            tier, dtype = 2, number_dtype(operand)
        tiers[tier] = promote_types(tiers[tier] or dtype, dtype)
    return max((dtype for dtype in tiers if dtype is not None), key=category)


def as_type(x: Tensor, dtype: DType) -> Tensor:
    """`x` in a dtype: `x` itself if it has it."""
    if x.dtype is dtype:
        return x
    require_dtype(x.device, dtype)
    result: Tensor = apply(cast, (x,), {"dtype": dtype})
    return result


def as_floating(x: Tensor) -> Tensor:
    """`x`, in float32 if it is not floating-point."""
    return x if x.dtype.is_floating_point else as_type(x, _dtypes.float32)


def _scalars_moved(operands: tuple[Operand, ...], devices: set[Device]) -> tuple[Operand, ...]:
    """As in PyTorch, a 0-d tensor on the CPU goes with tensors on any other device."""
    cpu = as_device("cpu")
    other = min(devices - {cpu})
    return tuple(
        x.to(other) if isinstance(x, Tensor) and not x.shape and x.device is cpu else x
        for x in operands
    )


def promoted(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands as tensors of their common dtype, or of a float dtype with `floating`.

    The results are for use as operands only: a number's tensor may be shared.
    """
    dtype = result_type(*operands)
    if floating and not dtype.is_floating_point:
        dtype = _dtypes.float32
    devices = {x.device for x in operands if isinstance(x, Tensor)}
    if len(devices) > 1:
        operands = _scalars_moved(operands, devices)
    device = as_device(next((x.device for x in operands if isinstance(x, Tensor)), None))
    return [
        as_type(x, dtype) if isinstance(x, Tensor) else scalar(x, dtype, device) for x in operands
    ]
