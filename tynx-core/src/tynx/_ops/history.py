"""A tensor's place on the tape: `requires_grad`, `.grad`, `detach` and `.data`."""

from __future__ import annotations

from collections.abc import Callable

from tynx._engine.aliasing import alias, assign, copy_of
from tynx._engine.backward import add_to_grad
from tynx._engine.dispatch import settled
from tynx._engine.state import current, no_grad
from tynx._engine.tape import Leaf, TapeNode
from tynx._engine.tensor import Tensor, local
from tynx._engine.tracing import graph_break, set_attribute
from tynx._errors import DTypeError, ShapeError
from tynx._primitives.elementwise import stop_gradient


def requires_grad(self: Tensor) -> bool:
    """Whether operations on this tensor are recorded for `backward`."""
    return settled(self)._node is not None


def is_leaf(self: Tensor) -> bool:
    """Whether this tensor is not the recorded result of an operation."""
    tensor = settled(self)
    return tensor._node is None or tensor._node is tensor._leaf


def grad_fn(self: Tensor) -> TapeNode | None:
    """The step of the backward pass that made this tensor, if any."""
    return None if is_leaf(self) else settled(self)._node


def _leaf(tensor: Tensor) -> Leaf:
    if local(tensor)._leaf is None:
        set_attribute(tensor, "_leaf", Leaf())
    leaf = local(tensor)._leaf
    assert leaf is not None
    return leaf


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set whether a leaf tensor gets a gradient."""
    if not is_leaf(self):
        if requires_grad:
            return self
        raise RuntimeError("requires_grad can only be switched off on a leaf; use detach()")
    if requires_grad and not self.dtype.is_floating_point:
        raise DTypeError(f"requires_grad: expected a floating-point tensor, got {self.dtype}")
    if requires_grad and self._view is not None:
        self._view.tracked = False
    set_attribute(self, "_node", _leaf(self) if requires_grad else None)
    return self


def grad(self: Tensor) -> Tensor | None:
    """The gradient that `backward` has accumulated."""
    leaf = local(self)._leaf
    return None if leaf is None else leaf.read()


def set_grad(self: Tensor, value: Tensor | None) -> None:
    if value is None:
        if (leaf := local(self)._leaf) is not None:
            leaf.write(None)
        return
    if not isinstance(value, Tensor):
        raise TypeError(f"grad: expected a Tensor or None, got {type(value).__name__}")
    if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
        raise ShapeError(
            f"grad: expected {self.dtype} {self.shape} on {self.device}, got {value.dtype} "
            f"{value.shape} on {value.device}"
        )
    _leaf(self).write(value)


def zero_grad(self: Tensor) -> None:
    """Forget the gradient."""
    set_grad(self, None)


def detach(input: Tensor) -> Tensor:
    """An alias through which no gradient flows."""
    trace = current.trace
    if trace is not None and trace.defers_autograd and input.dtype.is_floating_point:
        return stop_gradient(input)
    return alias(input)


def detach_(self: Tensor) -> Tensor:
    """Forget this tensor's history, making it a leaf that requires no grad."""
    if local(self)._view is not None:
        raise RuntimeError("detach_: expected a tensor that is no view; use detach()")
    set_attribute(self, "_node", None)
    return self


def set_data(self: Tensor, value: Tensor) -> None:
    """Replace the values, keeping `requires_grad`. The shape, dtype and device may change."""
    if not isinstance(value, Tensor):
        raise TypeError(f"data: expected a Tensor, got {type(value).__name__}")
    alike = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
    if alike and current.trace is not None and self._view is None:
        with no_grad():
            assign(self, value)
        return
    graph_break("giving a tensor another shape, dtype or device through .data")
    if requires_grad(self) and not value.dtype.is_floating_point:
        raise DTypeError(
            f"data: expected floats for a tensor that requires grad, got {value.dtype}"
        )
    # A new cell, so that `old = w.data` keeps the old values, as in PyTorch.
    self._cell, self._view = copy_of(value)._cell, None
    self.shape, self.dtype, self.device = value.shape, value.dtype, value.device


class RemovableHandle:
    """Removes a hook, through `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove = remove

    def remove(self) -> None:
        """Remove the hook. Removing it again does nothing."""
        self._remove()

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with this tensor's gradient in each backward pass. It may return another."""
    node = settled(self)._node
    if node is None:
        raise RuntimeError("register_hook: expected a tensor that requires grad")
    if current.trace is not None and not current.trace.made(node):
        graph_break("registering a hook on a tensor from outside the compiled function")

    def entry(gradient: Tensor) -> Tensor | None:
        return hook(gradient)

    def remove() -> None:
        node.hooks = tuple(other for other in node.hooks if other is not entry)

    node.hooks = (*node.hooks, entry)
    return RemovableHandle(remove)


def retain_grad(self: Tensor) -> None:
    """Fill `.grad` although this tensor is not a leaf."""
    if not is_leaf(self) and local(self)._leaf is None:
        leaf = _leaf(self)
        register_hook(self, lambda gradient: add_to_grad(leaf, gradient))
