"""In-place methods. Each computes a new value and binds it to the tensor and its aliases."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from tynx._dim import same
from tynx._dtypes import bool_, category
from tynx._engine.aliasing import assign
from tynx._engine.state import is_grad_enabled
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.tracing import is_tracing
from tynx._errors import DTypeError, ShapeError
from tynx._ops.promotion import Operand, as_type
from tynx._primitives import movement
from tynx._primitives.checks import broadcasts_to
from tynx._primitives.elementwise import where
from tynx._primitives.sources import filled, scalar

_Arguments = ParamSpec("_Arguments")


def conformed(value: Tensor, shape: Shape, target: Tensor) -> Tensor:
    """`value` broadcast to `shape`, in `target`'s dtype and on its device."""
    if value.dtype is not target.dtype or value.device is not target.device:
        value = value.to(target.device, target.dtype)
    if not is_tracing() and value.shape == shape and value._node is None:
        return value
    extra = max(len(value.shape) - len(shape), 0)
    if any(size != 1 for size in value.shape[:extra]) or not broadcasts_to(
        value.shape[extra:], shape
    ):
        raise ShapeError(
            f"assignment: expected a value that broadcasts to {shape}, got {value.shape}"
        )
    value = movement.reshape(value, shape=value.shape[extra:])
    return value if same(value.shape, shape) else movement.expand(value, shape=shape)


def copy_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """Overwrite with `src`, broadcast, cast and moved as need be."""
    if not isinstance(src, Tensor):
        raise TypeError(f"copy_: expected a Tensor, got {type(src).__name__}")
    value = conformed(src, self.shape, self)
    if self.requires_grad and not value.requires_grad and is_grad_enabled():
        # As in PyTorch, what was overwritten gets a gradient of zero rather than none.
        value = where(scalar(True, bool_, self.device), value, self)
    assign(self, value)
    return self


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Overwrite with one value."""
    if not isinstance(value, Tensor):
        value = filled(self.shape, value, self.dtype, self.device)
    return copy_(self, value)


def zero_(self: Tensor) -> Tensor:
    """Overwrite with zeros."""
    return fill_(self, 0)


def in_place(
    function: Callable[Concatenate[Any, _Arguments], Tensor],
) -> Callable[Concatenate[Tensor, _Arguments], Tensor]:
    """The `add_` to a function's `add`."""
    name = f"{function.__name__}_"

    def method(self: Tensor, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Tensor:
        result = function(self, *args, **kwargs)
        if result.shape != self.shape:
            raise ShapeError(f"{name}: expected a result of shape {self.shape}, got {result.shape}")
        if result.dtype is not self.dtype and category(result.dtype) > category(self.dtype):
            raise DTypeError(f"{name}: a {self.dtype} tensor cannot hold a {result.dtype} result")
        assign(self, as_type(result, self.dtype))
        return self

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`{function.__name__}`, in place."
    return method
