"""Going on eagerly from the middle of a trace, so that a function's body never runs twice."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tynx._capture.evaluation import compute
from tynx._capture.program import Value
from tynx._dim import substitute
from tynx._engine.aliasing import alias, assign, copy_of
from tynx._engine.dispatch import NO_SETTINGS, buffer_of
from tynx._engine.state import committing, no_grad, set_grad_enabled
from tynx._engine.tape import OperationNode
from tynx._engine.tensor import Tensor, View, root_cell, wrap
from tynx.backend import Buffer

if TYPE_CHECKING:
    from tynx._capture.trace import Shadow, Trace


def materialise(trace: Trace) -> None:
    """Compute every value that something still holds, and make the trace's writes."""
    tensors, nodes, sizes = trace.live_tensors(), list(trace.nodes), trace.scope.hints
    written = [shadow for shadow in trace.shadows.values() if shadow.written]
    held = [tensor._cell.buffer for tensor in tensors] + [shadow.cell.buffer for shadow in written]
    held += [buffer for node in nodes for buffer in node.saved or ()] + trace.host_calls
    wanted = list(dict.fromkeys(value for value in held if type(value) is Value))
    given = {shadow.value: buffer_of(shadow.origin) for shadow in trace.shadows.values()}
    given |= {value: source.traced for value, source in trace.host_inputs.items()}
    buffers = dict(zip(wanted, compute(wanted, given, sizes, trace.device), strict=True))

    def real(value: Buffer, tensor: Tensor | OperationNode | None) -> Buffer:
        if type(value) is not Value:
            return value
        if tensor is None or tensor.device is trace.device:
            return buffers[value]
        # Only constants can be on another backend than the graph.
        return tensor.device._backend.from_numpy(trace.device._backend.to_numpy(buffers[value]))

    for node in nodes:
        if node.saved is not None:
            place = node if isinstance(node, OperationNode) else None
            node.saved[:] = [real(buffer, place) for buffer in node.saved]
    for tensor in tensors:
        tensor._cell.buffer = real(tensor._cell.buffer, tensor)
        tensor.shape = substitute(tensor.shape, sizes)

    originals = {id(stand_in): original for original, stand_in in trace.stand_ins.values()}
    originals |= {id(proxy): x for proxy, x in zip(trace.proxies, trace.arguments, strict=True)}
    with committing():
        for shadow in written:
            with no_grad():
                assign(shadow.origin, _like(real(shadow.cell.buffer, None), shadow.origin))
        for tensor in tensors:
            if (sharing := trace.shadows.get(root_cell(tensor))) is not None:
                _reattach(tensor, sharing, originals.get(id(tensor)))
        for leaf, grad in trace.grads.items():
            kept = grad is not None and grad._view is not None and grad._view.parent is leaf.grad
            if not kept:
                leaf.grad = grad


def _like(buffer: Buffer, tensor: Tensor) -> Tensor:
    return wrap(buffer, tensor.shape, tensor.dtype, tensor.device)


def _reattach(tensor: Tensor, shadow: Shadow, original: Tensor | None) -> None:
    """Make a tensor on a shadow cell an alias of the storage that the cell stood for."""
    link = tensor._view
    if link is not None:
        fresh = link.version == shadow.cell.version
        link.root, link.version = shadow.root, shadow.root.version if fresh else -1
        return
    if original is not None and shadow.written and tensor._node is not original._node:
        with set_grad_enabled(True):
            assign(original, copy_of(tensor))
    if original is None:
        original = shadow.origin if shadow.grad_of is not None else alias(shadow.origin)
    is_own_leaf = tensor._leaf is not None and tensor._leaf is not original._leaf
    tensor._cell = _like(tensor._cell.buffer, tensor)._cell
    tensor._view = View(original, None, NO_SETTINGS, tracked=not is_own_leaf)
