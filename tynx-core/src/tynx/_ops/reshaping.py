"""Methods that change a tensor's shape in place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tynx._engine.state import current, set_grad_enabled
from tynx._engine.tensor import Tensor, become, local
from tynx._engine.tracing import graph_break
from tynx._ops import history, shapes
from tynx._ops.arguments import Sizes, as_shape
from tynx._primitives.checks import valid_shape
from tynx._primitives.sources import zeros_as


def _standing_for(tensor: Tensor) -> list[Tensor]:
    """The objects that a change of shape must reach. A replay could not repeat one from outside."""
    if (trace := current.trace) is None:
        return [tensor]
    passed = [x for x, proxy in zip(trace.arguments, trace.proxies, strict=True) if proxy is tensor]
    if passed or local(tensor) is not tensor:
        graph_break("changing in place the shape of a tensor from outside the compiled function")
    return [tensor, *passed]


def _displace(tensor: Tensor, view_of: Callable[[Tensor], Tensor]) -> None:
    """Make a tensor a view of what it was, so that it still shares storage with its aliases."""
    is_trained = tensor.requires_grad and tensor.is_leaf
    former = object.__new__(Tensor)
    become(former, tensor)
    with set_grad_enabled(not is_trained):
        become(tensor, view_of(former))
    assert tensor._view is not None
    tensor._view.displaces = True
    if is_trained:
        tensor._node, tensor._leaf = former._node, former._leaf


def reshaping(view_of: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The `unsqueeze_` to `unsqueeze`, or to another function that gives a view in one step."""
    name = f"{view_of.__name__}_"

    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if self.requires_grad and self.is_leaf and current.grad_enabled:
            raise RuntimeError(
                f"{name}: cannot change a leaf tensor that requires grad; do it under "
                "tynx.no_grad()"
            )
        for tensor in _standing_for(self):
            _displace(tensor, lambda former: view_of(former, *args, **kwargs))
        return self

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`{view_of.__name__}`, in place."
    return method


def resize_(self: Tensor, *sizes: Sizes) -> Tensor:
    """Take a shape, keeping the first elements. To grow adds zeros, in storage of its own."""
    shape = valid_shape(as_shape(sizes))
    if shape == self.shape:
        return self
    if self.requires_grad:
        raise RuntimeError("resize_: expected a tensor that does not require grad")
    missing = math.prod(shape) - self.numel()
    for tensor in _standing_for(self):
        if missing > 0:
            grown = shapes.cat([shapes.ravel(tensor), zeros_as(tensor, (missing,))])
            history.set_data(tensor, shapes.view(grown, shape))
            continue
        if missing:
            _displace(tensor, lambda former: shapes.view(former, -1))
            _displace(tensor, lambda former: shapes.narrow(former, 0, 0, math.prod(shape)))
        _displace(tensor, lambda former: shapes.view(former, shape))
    return self


def resize_as_(self: Tensor, other: Tensor) -> Tensor:
    """`resize_` to `other`'s shape."""
    return resize_(self, other.shape)
