"""`apply`, unrolled for the commonest calls: float elementwise operations with nothing listening.

On small tensors the general path costs more than the kernel does. These skip it when no trace is
open, no gradient is needed, and the result has the first operand's shape and dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tynx._engine.dispatch import NO_SETTINGS
from tynx._engine.primitive import Primitive
from tynx._engine.state import current
from tynx._engine.tensor import Cell, Tensor

_Function = TypeVar("_Function", bound=Callable[..., Tensor])
_allocate: Any = object.__new__


def _like(model: Tensor, buffer: Any) -> Tensor:
    cell = _allocate(Cell)
    cell.buffer = buffer
    cell.version = 0
    tensor: Tensor = _allocate(Tensor)
    tensor._cell = cell
    tensor._node = tensor._view = tensor._leaf = None
    tensor.shape = model.shape
    tensor.dtype = model.dtype
    tensor.device = model.device
    return tensor


def unary_shortcut(primitive: Primitive, general: _Function) -> _Function:
    """`general(input)`, which for floats must be the required `primitive` and no more."""
    name = primitive.name

    @functools.wraps(general)
    def function(input: Tensor) -> Tensor:
        if (
            type(input) is Tensor
            and input._node is None
            and input._view is None
            and input.dtype.is_floating_point
            and current.trace is None
        ):
            return _like(input, input.device._run(name, (input._cell.buffer,), NO_SETTINGS))
        return general(input)

    return cast(_Function, function)


def operator_shortcut(
    primitive: Primitive, general: Callable[[Any, Any], Tensor]
) -> Callable[[Tensor, Any], Tensor]:
    """The operator for `general(a, b)`, which for two floats must be `primitive` and no more."""
    name = primitive.name

    def method(a: Tensor, b: Any) -> Tensor:
        if (
            type(b) is Tensor
            and a._node is b._node is None
            and a._view is b._view is None
            and current.trace is None
            and a.dtype is b.dtype
            and a.device is b.device
            and a.shape == b.shape
            and a.dtype.is_floating_point
        ):
            return _like(a, a.device._run(name, (a._cell.buffer, b._cell.buffer), NO_SETTINGS))
        return general(a, b)

    return method
