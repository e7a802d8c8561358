"""The one dispatch point. Autograd and capture both listen here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tynx._engine.plans import Plan, planned
from tynx._engine.state import current, using
from tynx._engine.tape import recorded
from tynx._engine.tensor import Tensor, wrap

if TYPE_CHECKING:
    from tynx._devices import Device
    from tynx._engine.primitive import Primitive
    from tynx.backend import Buffer, Settings

NO_SETTINGS: Settings = {}


class Watcher:
    """Collects what `apply` runs. It takes autocast's place, which also turns shortcuts off."""

    def __init__(self) -> None:
        self.steps: list[tuple[Plan, Sequence[Tensor]]] = []

    def __call__(self, primitive: Primitive, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return operands


def apply(
    primitive: Primitive,
    operands: Sequence[Tensor],
    settings: Settings = NO_SETTINGS,
    device: Device | None = None,
) -> Any:
    """Run a primitive, or record it if a trace is open. `device` is for one with no operands."""
    if (autocast := current.autocast) is not None and type(autocast) is not Watcher:
        # Neither the casts nor a decomposition may be cast again.
        with using(autocast=None):
            return apply(primitive, autocast(primitive, operands), settings, device)
    trace = current.trace
    if device is None:
        device = operands[0].device
    if trace is not None:
        operands = [trace.local(operand) for operand in operands]
        trace = current.trace  # Reading an operand can break the graph.
    buffers = []
    tracked = False
    for operand in operands:
        if operand.device is not device:
            raise RuntimeError(
                f"{primitive.name}: expected all tensors on one backend, got {device} and "
                f"{operand.device}; move one with .to()"
            )
        view = operand._view
        if view is not None and view.version != view.root.version:
            refresh(operand)
        buffers.append(operand._cell.buffer)
        if operand._node is not None:
            tracked = current.grad_enabled
    if trace is None:
        plan = planned(primitive, operands, settings, device)
        if type(autocast) is Watcher and operands:
            autocast.steps.append((plan, operands))
    else:
        plan = Plan(primitive, operands, settings, device)

    decomposition = primitive.decomposition
    if decomposition is not None and tracked and _beyond_gradient_rule(primitive, operands):
        return decomposition(*operands, **settings)

    if trace is not None:
        output = trace.record(primitive, buffers, settings, plan.result, device)
    elif decomposition is None or plan.is_accepted():
        output = device._run(primitive.name, buffers, settings)
    elif not tracked:
        return decomposition(*operands, **settings)
    else:
        # The primitive's own gradient rule applies, so ties break alike on every backend.
        with using(grad_enabled=False):
            output = buffer_of(decomposition(*operands, **settings))
    if primitive.results > 1:
        pairs = zip(output, plan.result, strict=True)
        return [wrap(buffer, shape, dtype, device) for buffer, (shape, dtype) in pairs]
    node = None
    if tracked and plan.records:
        parents = [operand._node for operand in operands]
        saved = [
            buffer if keeps else None for buffer, keeps in zip(buffers, plan.keeps, strict=True)
        ]
        if primitive.keeps_other_factor and not primitive.keeps_inputs:
            saved[0] = None if parents[1] is None else buffers[0]
            saved[1] = None if parents[0] is None else buffers[1]
        saved.append(output if primitive.keeps_output else None)
        node = recorded(plan, settings, parents, saved)
        if trace is not None:
            trace.watch_node(node)
    return wrap(output, plan.shape, plan.dtype, device, node)


def apply_many(
    primitive: Primitive,
    operands: Sequence[Tensor],
    settings: Settings,
    device: Device | None = None,
) -> Sequence[Tensor]:
    """`apply`, with the results in a sequence however many there are."""
    results = apply(primitive, operands, settings, device)
    return list(results) if primitive.results > 1 else [results]


def _beyond_gradient_rule(primitive: Primitive, operands: Sequence[Tensor]) -> bool:
    first = primitive.differentiable
    return first is not None and any(operand._node is not None for operand in operands[first:])


def refresh(tensor: Tensor) -> None:
    """Derive a view again if its root has been written, and likewise the views above it."""
    stale = []
    while (view := tensor._view) is not None and view.version != view.root.version:
        stale.append((tensor, view, view.root.version))
        tensor = view.parent
    for tensor, view, version in reversed(stale):
        fresh = view.parent
        if view.primitive is not None:
            with using(grad_enabled=view.tracked):
                fresh = apply(view.primitive, (fresh,), view.settings)
        tensor._cell.buffer = fresh._cell.buffer
        if view.tracked:
            tensor._node = fresh._node
        view.version = version


def settled(tensor: Tensor) -> Tensor:
    """The tensor as this thread must see it, with its buffer and its tape node up to date."""
    if (trace := current.trace) is not None:
        tensor = trace.local(tensor)
    if tensor._view is not None:
        refresh(tensor)
    return tensor


def buffer_of(tensor: Tensor) -> Buffer:
    """A tensor's present buffer. In a trace that is a symbolic value."""
    return settled(tensor)._cell.buffer
