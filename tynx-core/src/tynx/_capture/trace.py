"""An open trace.

A trace changes nothing outside itself. It sees each older tensor through a stand-in with a shadow
cell, and holds the `.grad` values that it sets, so other threads never meet a symbolic value and a
call that fails leaves no mark.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx._capture.builder import Builder
from tynx._capture.evaluation import compute
from tynx._capture.guards import Guards
from tynx._capture.host_calls import Action, HostCall, host_call
from tynx._capture.materialise import materialise
from tynx._capture.program import Op, Value, now, schedule, used_values
from tynx._devices import Device, as_device
from tynx._dim import SizeScope, hint, is_dynamic
from tynx._dtypes import DType
from tynx._engine import aliasing
from tynx._engine.dispatch import buffer_of, settled
from tynx._engine.primitive import Primitive
from tynx._engine.state import current, using
from tynx._engine.tape import Leaf, TapeNode
from tynx._engine.tensor import Cell, Shape, Tensor, View, root_cell, wrap
from tynx._engine.transfer import checked_buffer
from tynx._errors import CaptureError
from tynx.backend import Buffer, Settings

_OWN_MODULE = re.compile(r"tynx(\.|$|_\w+\.)")


@dataclass(eq=False)
class Shadow:
    """The trace's copy of storage from outside: an argument, a gradient or any other tensor."""

    origin: Tensor
    value: Value
    cell: Cell
    root: Cell
    argument: int | None = None
    grad_of: Leaf | None = None

    @property
    def written(self) -> bool:
        return self.cell.version > 0


class HostInput:
    """Python numbers that each replay reads. They are uploaded only when they have changed."""

    def __init__(self, read: Callable[[], Sequence[float]], dtype: DType, device: Device) -> None:
        self._read, self._dtype, self._device = read, str(dtype), device
        self._last: tuple[Any, Buffer] = (None, None)
        self.traced = self.buffer()
        self.size = len(read())

    def buffer(self) -> Buffer:
        numbers, last = tuple(self._read()), self._last
        if numbers != last[0]:
            array = np.array(numbers, self._dtype)
            last = self._last = numbers, self._device._backend.from_numpy(array)
        return last[1]


def _user_line() -> str:
    """The innermost line that is neither core's nor an add-on's."""
    frame = sys._getframe()
    while frame.f_back is not None and _OWN_MODULE.match(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Trace:
    """Records one call. `strict` turns a graph break into a CaptureError.

    With `defers_autograd` no tape is built and `detach` is recorded, so that the program can be
    optimised first and differentiated afterwards.
    """

    def __init__(
        self, strict: bool, device: Device | None = None, defers_autograd: bool = False
    ) -> None:
        self.strict, self.defers_autograd = strict, defers_autograd
        self.builder, self.scope, self.guards = Builder(), SizeScope(), Guards()
        self._device, self._last_device = device, device
        self._is_materialised = False
        self.problem: str | None = None
        """Where and why the graph broke."""
        self.shadows: dict[Cell, Shadow] = {}
        self._shadows_of_root: dict[Cell, list[Shadow]] = {}
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        """The original and its stand-in, by the id of the original."""
        self.arguments: list[Tensor] = []
        self.proxies: list[Tensor] = []
        self.pinned: dict[int, Tensor] = {}
        """Arguments that the function also reached another way, and so must be passed again."""
        self.grads: dict[Leaf, Tensor | None] = {}
        self.grads_found: dict[Leaf, bool] = {}
        """Whether there was a gradient, for each leaf that was read before it was set."""
        self.host_inputs: dict[Value, HostInput] = {}
        self.host_effects: list[Callable[[], object]] = []
        self.host_calls: list[Value] = []
        """A result of each call, which must be made even if nothing reads it."""
        self.takes_host_calls = not defers_autograd
        self.assignments: list[tuple[object, str, object]] = []
        self.repeated: list[range] = []
        """The `order` of the operations that were recorded afresh."""
        self.tensors: list[weakref.ref[Tensor]] = []
        self.nodes: weakref.WeakSet[TapeNode] = weakref.WeakSet()

    @property
    def device(self) -> Device:
        return as_device(self._device or self._last_device)

    @property
    def has_acted(self) -> bool:
        """Whether it has changed anything outside itself that tracing again would repeat."""
        return self._is_materialised or bool(self.host_effects)

    # Recording

    def watch(self, tensor: Tensor) -> None:
        self.tensors.append(weakref.ref(tensor))

    def watch_node(self, node: TapeNode) -> None:
        self.nodes.add(node)

    def made(self, node: TapeNode) -> bool:
        return node in self.nodes

    def constant(self, array: NDArray[Any]) -> Value:
        return self.builder.constant(array)

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[Value],
        settings: Settings,
        result: Any,
        device: Device,
    ) -> Any:
        self._last_device = device
        if primitive.results > 1:
            return self.builder.emit(primitive, inputs, settings, result, device)
        return self.builder.emit(primitive, inputs, settings, [result], device)[0]

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """A block whose operations are not merged with equal ones outside it."""
        outer, self.builder = self.builder, Builder()
        self.builder.owner, first = outer.owner, now()
        try:
            yield
        finally:
            self.builder = outer
            self.repeated.append(range(first, now()))

    def claim(self, device: Device) -> bool:
        """Bind the graph to the device of an input. False if that broke the graph."""
        self._device = self._device or device
        if device is not self._device:
            self.abandon(f"tensors on two backends, {self._device} and {device}")
        return current.trace is self

    def host_input(
        self, read: Callable[[], Sequence[float]], dtype: DType, device: Device
    ) -> Tensor:
        source = HostInput(read, dtype, device)
        value = self.builder.input((source.size,), dtype)
        self.host_inputs[value] = source
        return wrap(value, value.shape, dtype, device)

    def call_host(self, action: Action, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Record a call that is never merged or folded. None if that broke the graph."""
        inputs = list(map(buffer_of, tensors))
        if current.trace is not self or not all(self.claim(x.device) for x in tensors):
            return None
        primitive, specs = host_call(len(inputs)), [(x.shape, x.dtype) for x in inputs]
        op = Op(primitive, inputs, {"action": action}, specs, current.label, self.builder.owner)
        self.host_calls.append(op.outputs[0])
        return [wrap(value, value.shape, value.dtype, self.device) for value in op.outputs]

    # Tensors from outside

    def _shadow(self, origin: Tensor, shape: Shape, **role: Any) -> Tensor:
        value = self.builder.input(shape, origin.dtype)
        stand_in = wrap(value, shape, origin.dtype, origin.device)
        shadow = Shadow(origin, value, stand_in._cell, root_cell(origin), **role)
        self.shadows[shadow.cell] = shadow
        self._shadows_of_root.setdefault(shadow.root, []).append(shadow)
        return stand_in

    def _admits(self, tensor: Tensor) -> bool:
        if any(other.written for other in self._shadows_of_root.get(root_cell(tensor), ())):
            self.abandon("reading storage that was written through an argument or a gradient")
        return current.trace is self and self.claim(tensor.device)

    def _inherit_history(self, stand_in: Tensor, original: Tensor) -> None:
        if not self.defers_autograd:
            stand_in._node, stand_in._leaf = original._node, original._leaf

    def argument(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The tensor that the function gets in place of an argument."""
        if current.trace is not self or not self.claim(tensor.device):
            return tensor
        proxy = self._shadow(tensor, shape, argument=len(self.arguments))
        self._inherit_history(proxy, tensor)
        self.arguments.append(tensor)
        self.proxies.append(proxy)
        return proxy

    def local(self, tensor: Tensor) -> Tensor:
        """A tensor of this trace: the one given, or its stand-in."""
        buffer = tensor._cell.buffer
        if buffer is None or (type(buffer) is Value and buffer.owner is self.builder.owner):
            return tensor
        if id(tensor) not in self.stand_ins and current.trace is self:
            with using(trace=None):
                checked_buffer(tensor)
            for original in aliasing.lineage(tensor):
                if id(original) not in self.stand_ins and current.trace is self:
                    self._stand_in_for(original)
        return self.stand_ins[id(tensor)][1] if current.trace is self else tensor

    def _stand_in_for(self, original: Tensor) -> None:
        link = original._view
        position = next((i for i, x in enumerate(self.arguments) if x is original), None)
        if position is not None:
            self.pinned[position] = original
            self.stand_ins[id(original)] = original, self.proxies[position]
            return
        if link is not None:
            parent = self.stand_ins[id(link.parent)][1]
            stand_in = wrap(buffer_of(parent), original.shape, original.dtype, original.device)
            stand_in._view = View(parent, link.primitive, link.settings, link.tracked)
            stand_in._view.version = -1
        else:
            sharing = self._shadows_of_root.get(original._cell, ())
            shadow = next((s for s in sharing if s.argument is None and s.grad_of is None), None)
            if shadow is not None:
                stand_in = wrap(shadow.value, original.shape, original.dtype, original.device)
                stand_in._cell = shadow.cell
            elif self._admits(original):
                stand_in = self._shadow(original, original.shape)
            else:
                return
        if self.defers_autograd or (link is not None and link.tracked):
            self.guards.add(original, "_cell")
        else:
            self._inherit_history(stand_in, original)
            self.guards.add_tensor(original)
        self.stand_ins[id(original)] = original, stand_in

    def before_write(self, target: Tensor) -> None:
        shadow = self.shadows.get(root_cell(target))
        if shadow is not None and len(self._shadows_of_root[shadow.root]) > 1:
            self.abandon("writing in place to an argument or gradient that has another alias")

    def read_grad(self, leaf: Leaf) -> Tensor | None:
        if self.made(leaf):
            return leaf.grad
        if leaf not in self.grads:
            grad = leaf.grad
            if grad is not None and grad._node is not None:
                self.abandon("using a gradient that an earlier create_graph=True made")
            if current.trace is not self or (grad is not None and not self._admits(grad)):
                return leaf.grad
            self.grads_found[leaf] = grad is not None
            self.grads[leaf] = (
                None if grad is None else self._shadow(grad, grad.shape, grad_of=leaf)
            )
        return self.grads[leaf]

    def write_grad(self, leaf: Leaf, grad: Tensor | None) -> None:
        grad = None if grad is None else self.local(grad)
        if self.made(leaf) or current.trace is not self:
            leaf.grad = grad
        else:
            self.grads[leaf] = grad

    def before_backward(self, steps: Collection[TapeNode], targets: Collection[TapeNode]) -> None:
        if not all(map(self.made, steps)):
            self.abandon("backward through operations that ran before the compiled function")
            return
        passed = {
            id(tensor._node) for i, tensor in enumerate(self.arguments) if i not in self.pinned
        }
        for node in targets:
            if id(node) in passed and node.hooks:
                self.abandon("backward to an argument that has a hook")
                return
            if id(node) not in passed and not self.made(node):
                self.guards.add(node, "hooks")

    def guard(self, owner: object, attribute: str) -> None:
        self.guards.add(owner, attribute)

    def set_attribute(self, owner: object, attribute: str, value: object) -> None:
        outside = True
        if isinstance(owner, Tensor):
            stand_in = self.local(owner)
            outside = stand_in is not owner
            position = next((i for i, x in enumerate(self.proxies) if x is stand_in), None)
            if position is not None and getattr(stand_in, attribute) is not value:
                self.abandon("changing requires_grad or .grad of an argument")
                setattr(self.arguments[position], attribute, value)
            setattr(stand_in, attribute, value)
        if outside:
            object.__setattr__(owner, attribute, value)
            self.guards.exempt(owner, attribute)
            self.assignments.append((owner, attribute, value))
            if isinstance(value, TapeNode):
                self.nodes.discard(value)

    # Leaving the trace

    def read(self, tensor: Tensor, purpose: str) -> NDArray[Any] | None:
        """The values of a tensor that depends on no input. Any other breaks the graph."""
        value = settled(tensor)._cell.buffer
        if current.trace is not self:
            return None
        if value.array is not None:
            array: NDArray[Any] = value.array
            return array
        ops = schedule([value])
        inputs = [v for v in used_values(ops, [value]) if v.op is None and v.array is None]
        if inputs or any(type(op.primitive) is HostCall for op in ops):
            self.abandon(purpose + self._origin(inputs))
            return None
        for op in ops:
            for setting in filter(is_dynamic, op.settings.values()):
                hash(setting)  # Pins the sizes that the values depend on.
        (buffer,) = compute([value], {}, self.scope.hints, tensor.device)
        return tensor.device._backend.to_numpy(buffer)

    def _origin(self, inputs: Collection[Value]) -> str:
        """Which arguments a value comes from, and what wanted it, to follow a reason."""
        sources = [
            f"{s.argument + 1} ({s.value.dtype}{list(map(hint, s.value.shape))})"
            for s in self.shadows.values()
            if s.argument is not None and s.value in inputs
        ]
        origin = f", of a value from tensor argument {' and '.join(sources[:3])}" if sources else ""
        return f"{origin}, for {current.label}" if current.label else origin

    def abandon(self, reason: str, where: str | None = None) -> None:
        """Break the graph: raise if strict, and otherwise go on eagerly."""
        self.problem = f"{where or _user_line()}: {reason}"
        if self.strict:
            raise CaptureError(f"cannot capture {self.problem}")
        self.materialise()

    def live_tensors(self) -> list[Tensor]:
        return [tensor for ref in self.tensors if (tensor := ref()) is not None]

    def materialise(self) -> None:
        """Run what is recorded, commit it, and turn every tensor of the trace into a real one."""
        current.trace, self._is_materialised = None, True
        materialise(self)
