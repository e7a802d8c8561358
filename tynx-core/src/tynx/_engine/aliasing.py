"""Views, detached aliases and in-place writes."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from tynx._engine.dispatch import apply, buffer_of, settled
from tynx._engine.state import current, state_lock, using
from tynx._engine.tape import Leaf
from tynx._engine.tensor import Tensor, View, local, wrap

if TYPE_CHECKING:
    from tynx._engine.primitive import Primitive
    from tynx.backend import Settings


def view(primitive: Primitive, tensor: Tensor, settings: Settings) -> Tensor:
    """Apply a primitive so that the result shares storage with its operand."""
    tensor = local(tensor)
    # Made first, so that a write by another thread in between leaves the view stale, not wrong.
    link = View(tensor, primitive, settings, current.grad_enabled)
    result: Tensor = apply(primitive, (tensor,), settings)
    result._view = link
    return result


def lineage(tensor: Tensor) -> list[Tensor]:
    """The tensors from a view's root down to the view."""
    chain = [tensor]
    while tensor._view is not None:
        tensor = tensor._view.parent
        chain.append(tensor)
    return chain[::-1]


def alias(tensor: Tensor) -> Tensor:
    """A tensor that shares storage with this one and has no history."""
    root, *views = lineage(settled(tensor))
    result = wrap(root._cell.buffer, root.shape, root.dtype, root.device)
    result._cell = root._cell
    for original in views:
        link = original._view
        assert link is not None
        parent = result
        result = wrap(original._cell.buffer, original.shape, original.dtype, original.device)
        result._view = View(parent, link.primitive, link.settings, tracked=True)
        result._view.version = link.version
    return result


def copy_of(tensor: Tensor) -> Tensor:
    """A tensor with the same value and history, and storage of its own. No data is copied."""
    tensor = settled(tensor)
    node = tensor._node if current.grad_enabled else None
    return wrap(tensor._cell.buffer, tensor.shape, tensor.dtype, tensor.device, node)


def watch_writes(tensors: Iterable[Tensor]) -> Callable[[], bool]:
    """A function that says whether any of these has been written to since this call."""
    cells = [tensor._cell for tensor in tensors]
    with state_lock:
        versions = [cell.version for cell in cells]
    return lambda: versions != [cell.version for cell in cells]


_Writes = dict[int, tuple[weakref.ref[Tensor], Tensor]]


class _Notes(threading.local):
    open: tuple[_Writes, ...] = ()


_notes = _Notes()


@contextlib.contextmanager
def noting_writes() -> Iterator[_Writes]:
    """Collect, weakly, each tensor that this thread overwrites, with the value that it had."""
    outer, writes = _notes.open, _Writes()
    _notes.open = (*outer, writes)
    try:
        yield writes
    finally:
        _notes.open = outer


def assign(target: Tensor, value: Tensor) -> None:
    """Write `value`, of the same shape, dtype and device, to `target` and all its aliases."""
    if (
        current.trace is None
        and target._view is value._view is None
        and (target._node is value._node is None or not current.grad_enabled)
        and not _notes.open
    ):
        target._cell.buffer = value._cell.buffer
        target._cell.version += 1
        return
    value, target = settled(value), settled(target)
    if current.trace is not None:
        current.trace.before_write(target)
    chain = lineage(target)
    recording = current.grad_enabled
    if recording:
        if any(type(tensor._node) is Leaf and tensor._node is tensor._leaf for tensor in chain):
            raise RuntimeError(
                "an in-place operation cannot change a leaf tensor that requires grad, or a view "
                "of one; do it under tynx.no_grad() or through .data"
            )
        recording = all(tensor._view is None or tensor._view.tracked for tensor in chain)
        if not recording and value._node is not None:
            raise RuntimeError(
                "a view made under no_grad cannot take a value that requires grad; make the view "
                "and the write in the same grad mode"
            )
    for tensor in chain[:0:-1]:
        link = tensor._view
        if link is not None and link.primitive is not None:
            assert link.primitive.write_back is not None
            with using(grad_enabled=recording):
                value = link.primitive.write_back(link.parent, value, **link.settings)
    root = chain[0]
    for writes in _notes.open:
        if id(root) not in writes or writes[id(root)][0]() is not root:
            before = wrap(root._cell.buffer, root.shape, root.dtype, root.device)
            writes[id(root)] = weakref.ref(root), before
    root._cell.buffer = buffer_of(value)
    root._cell.version += 1
    if recording:
        root._node = value._node
