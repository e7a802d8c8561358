"""Tracing one call to its end, and describing what a replay must read, compute and commit."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tynx._capture import trees
from tynx._capture.gradients import Backward, outside_sources
from tynx._capture.patterns import fuse_patterns
from tynx._capture.program import Program, Value, schedule, used_values
from tynx._capture.recomputation import recompute_cheap_values
from tynx._capture.trace import Trace
from tynx._engine.dispatch import settled
from tynx._engine.state import current, using
from tynx._engine.tape import Leaf, TapeNode
from tynx._engine.tensor import Shape, Tensor, root_cell, wrap
from tynx._errors import CaptureError

Locator = TapeNode | int
"""A tape node from outside the trace: itself, or the position of the argument that has it."""


def locate(locator: Any, arguments: Sequence[Tensor]) -> Any:
    """The node, or the tensor, that a locator stands for in this call."""
    return arguments[locator]._node if type(locator) is int else locator


class Capture:
    """A traced call. `program` takes the arguments, then `slots`, then `host_inputs`.

    Each of `results` is a value, the position of an argument, or a tensor from outside.
    """

    def __init__(
        self,
        trace: Trace,
        tree: trees.Tree,
        outcome: _Outcome,
        backward: Backward | None,
        simplify: bool,
    ) -> None:
        self.device, self.scope, self.guards = trace.device, trace.scope, trace.guards
        self.tree, self.results, self.repeats = tree, outcome.results, outcome.repeats
        self.backward, self.pinned, self.is_simplified = backward, trace.pinned, simplify
        self.assignments, self.host_effects = trace.assignments, trace.host_effects

        positions = {
            id(node): index
            for index, argument in reversed(list(enumerate(trace.arguments)))
            for node in (argument._node, argument._leaf)
            if node is not None
        }

        def locator(node: TapeNode) -> Locator:
            return positions.get(id(node), node)

        shadows = list(trace.shadows.values())
        self.grads_found = [(locator(leaf), found) for leaf, found in trace.grads_found.items()]
        self.grad_writes = [(locator(leaf), value) for leaf, value in outcome.grads.items()]
        self.recomputes = bool(trace.repeated)
        self.parents = [locator(node) for node in backward.parents] if backward else []
        self.writes = [(shadow, shadow.cell.buffer) for shadow in shadows if shadow.written]
        self.grad_locators = {s: locator(s.grad_of) for s in shadows if s.grad_of is not None}

        outputs = [result for result in self.results if isinstance(result, Value)]
        outputs += [value for _, value in (*self.writes, *self.grad_writes) if value is not None]
        outputs += trace.host_calls
        plain = [s for s in shadows if s.argument is None and s.grad_of is None]
        self.fixed = {shadow.value: shadow.root for shadow in plain if not shadow.written}
        if simplify:
            roots = outputs + (backward.outputs if backward else [])
            fuse_patterns(trace.builder, self.device, roots, self.fixed)
            if backward is None and not trace.defers_autograd:
                recompute_cheap_values(outputs)
        if backward is not None:
            backward.separate()
            outputs += backward.saved
        read = used_values(schedule(outputs), outputs)
        self.slots = [s for s in (*plain, *self.grad_locators) if s.value in read]
        self.host_inputs = {v: source for v, source in trace.host_inputs.items() if v in read}
        inputs = [shadow.value for shadow in shadows if shadow.argument is not None]
        self.program = Program(
            [*inputs, *(shadow.value for shadow in self.slots), *self.host_inputs], outputs
        )

        self._plain_cells = {shadow.root for shadow in plain}
        self._written_cells = {shadow.root for shadow in plain if shadow.written}
        self._changed_arguments = {s.argument for s, _ in self.writes if s.argument is not None}
        self._changed_arguments |= {
            where for where, _ in (*self.grads_found, *self.grad_writes) if type(where) is int
        }
        self.has_effects = bool(self.writes or self.grad_writes or trace.host_calls)
        # A cached graph must not keep the first call's batch, or its gradients, alive.
        for shadow in shadows:
            if shadow.argument is not None or shadow.grad_of is not None:
                del shadow.origin, shadow.root

    def admits(self, arguments: Sequence[Tensor]) -> bool:
        """Whether a call with arguments of the traced signature would be traced alike."""
        if not self.guards.hold():
            return False
        for position, tensor in self.pinned.items():
            if arguments[position] is not tensor:
                return False
        for where, found in self.grads_found:
            grad = locate(where, arguments).grad
            if (grad is not None) != found or (found and grad._node is not None):
                return False
        return not self.has_effects or self._are_separate(arguments)

    def _are_separate(self, arguments: Sequence[Tensor]) -> bool:
        roots = list(map(root_cell, arguments))
        if not self._written_cells.isdisjoint(roots):
            return False
        return not any(
            roots.count(roots[position]) > 1
            or roots[position] in self._plain_cells
            or (position not in self.pinned and getattr(arguments[position]._node, "hooks", ()))
            for position in self._changed_arguments
        )


class _Remnant(NamedTuple):
    """Enough to get a tensor back, without keeping it alive."""

    ref: weakref.ref[Tensor]
    fields: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _Remnant:
        fields = tensor._cell.buffer, tensor.shape, tensor.dtype, tensor.device, tensor._node
        return cls(weakref.ref(tensor), fields)

    def tensor(self) -> Tensor:
        alive = self.ref()
        return wrap(*self.fields) if alive is None else alive


class _Outcome:
    """What a traced body left, described without holding any tensor of the trace."""

    def __init__(self, trace: Trace, tensors: list[Tensor]) -> None:
        outside: dict[int, Any] = {id(twin): tensor for tensor, twin in trace.stand_ins.values()}
        outside |= {id(proxy): position for position, proxy in enumerate(trace.proxies)}
        first: dict[int, int] = {}
        self.repeats = [first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
        self.results: list[Any] = [outside.get(id(x), x._cell.buffer) for x in tensors]
        self.remnants = list(map(_Remnant.of, tensors))
        self.grads: dict[Leaf, Value | None] = {}
        self.grad_remnants: dict[Leaf, _Remnant | None] = {}
        for leaf, grad in trace.grads.items():
            shadow = None if grad is None else trace.shadows.get(grad._cell)
            if shadow is None or shadow.grad_of is not leaf:
                self.grad_remnants[leaf] = None if grad is None else _Remnant.of(settled(grad))
                if grad is not None or trace.grads_found.get(leaf, True):
                    self.grads[leaf] = None if grad is None else grad._cell.buffer


class Traced(NamedTuple):
    """How a trace ended: with a capture, or else with the call already made and its result."""

    capture: Capture | None
    result: Any = None
    problem: str | None = None
    """Why the function cannot be captured. None if it only kept a tensor."""


def _obstacle(trace: Trace, tensors: Sequence[Tensor]) -> str | None:
    if any(tensor.device is not trace.device for tensor in tensors):
        return "results on several backends"
    pairs = [*trace.stand_ins.values(), *zip(trace.arguments, trace.proxies, strict=True)]
    for original, twin in pairs:
        changed = twin._view is None and twin._node is not original._node
        if changed and not trace.defers_autograd and outside_sources(trace, twin._node):
            return "writing a value that requires grad to a tensor from outside"
    if any(
        grad is not None and outside_sources(trace, grad._node) for grad in trace.grads.values()
    ):
        return "leaving a .grad that create_graph=True made"
    return None


def _kept_tensors(trace: Trace) -> bool:
    """Whether something outside the trace still holds one of its tensors."""

    def found() -> bool:
        own = {id(node.grad) for node in trace.nodes if isinstance(node, Leaf)}
        return any(id(tensor) not in own for tensor in trace.live_tensors())

    if found():
        gc.collect()  # Garbage in a cycle is not a keeper.
    return found()


def trace_call(
    function: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    tree: trees.Tree,
    arguments: Sequence[Tensor],
    shapes: Sequence[Shape],
    trace: Trace,
    simplify: bool,
) -> Traced:
    """Run `function` once, on stand-ins for the tensors in `call`, whose structure is `tree`."""
    code = getattr(function, "__code__", None)
    where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
    grad_enabled = current.grad_enabled and not trace.defers_autograd
    with using(trace=trace, grad_enabled=grad_enabled):
        given = trees.unflatten(tree, map(trace.argument, arguments, shapes))
        watch = trees.ContainerWatch(call, given)
        result = function(*given[0], **given[1])
        if watch.changed():
            if current.trace is trace:
                trace.abandon("changing a list or dict that was passed as an argument", where)
            watch.copy_back()
        del given, watch
        if trace.problem is not None and trace.strict:
            raise CaptureError(f"cannot capture {trace.problem}")

        tensors: list[Tensor] = []
        result_tree = trees.flatten(result, tensors)
        tensors = list(map(settled, tensors))
        if current.trace is trace and (obstacle := _obstacle(trace, tensors)):
            trace.abandon(obstacle, where)
        backward = _trace_backward(trace, tensors) if current.trace is trace else None
        if current.trace is not trace:
            return Traced(None, result, trace.problem)

        outcome = _Outcome(trace, tensors)
        del result, tensors
        twins = [(original, weakref.ref(twin)) for original, twin in trace.stand_ins.values()]
        trace.stand_ins, trace.proxies, trace.grads = {}, [], {}
        trace.guards.forget_temporaries(trace.assignments)
        if not _kept_tensors(trace):
            return Traced(Capture(trace, result_tree, outcome, backward, simplify))

        if trace.defers_autograd:
            return Traced(None)

        # A replay would not store the tensor again, so this call cannot stand for later ones.
        trace.stand_ins = {id(x): (x, twin) for x, ref in twins if (twin := ref()) is not None}
        trace.grads = {k: rest and rest.tensor() for k, rest in outcome.grad_remnants.items()}
        results = [
            rest.tensor() if isinstance(r, Value) else arguments[r] if type(r) is int else r
            for r, rest in zip(outcome.results, outcome.remnants, strict=True)
        ]
        trace.arguments = []
        trace.materialise()
        return Traced(None, trees.unflatten(result_tree, iter(results)))


def _trace_backward(trace: Trace, tensors: Sequence[Tensor]) -> Backward | None:
    passed_through = {id(twin) for _, twin in trace.stand_ins.values()} | set(
        map(id, trace.proxies)
    )
    differentiable, trace.takes_host_calls = {}, False
    for index, tensor in enumerate(tensors):
        if id(tensor) not in passed_through and outside_sources(trace, tensor._node):
            differentiable[index] = tensor
            passed_through.add(id(tensor))
    return Backward(trace, differentiable) if differentiable else None
