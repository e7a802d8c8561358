"""Tracing a forward so that one list of statements holds at every size that it accepts."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tynx
from tynx._capture import trees
from tynx._capture.builder import Builder, settings_key
from tynx._capture.capture import Capture
from tynx._capture.evaluation import evaluate
from tynx._capture.patterns import fuse_patterns
from tynx._capture.program import Program, Value
from tynx._capture.staged import Staged
from tynx._dim import evaluate as evaluate_size
from tynx._engine.composites import Composite, recorder
from tynx._engine.state import current, state_lock
from tynx._engine.tensor import Tensor, root_cell, wrap
from tynx._readout.statements import statements_of
from tynx._readout.traced import (
    Axis,
    DynamicAxisError,
    Sizes,
    Traced,
    Weight,
    difference,
    other_sizes,
    varied,
)
from tynx.nn import Module

_MAX_PROBE_ELEMENTS = 1 << 22


def trace(
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Sequence[Mapping[int, str]] = (),
    composites: bool = False,
    conditions: list[str] | None = None,
    doubts: list[tuple[Sizes, Exception]] | None = None,
) -> Traced:
    """Trace `module(*args, **kwargs)` in the mode that it is in.

    `dynamic` names the axes that vary, for each tensor among the arguments in turn. The result
    holds at every size that the module accepts, or this raises a DynamicAxisError. Given a list of
    `conditions`, it adds to that instead the guards outside which the statements don't hold.

    `composites` also lists the calls of such functions, and those given to `record_call`.

    A weight is named by its place in the module. A module that holds tensors outside its attributes
    names them with a `__traced_tensors__` method, which returns a dict.

    For a target that clamps a slice's bounds as Python does, `doubts` collects the sizes at which a
    slice leaves its tensor, each with the error to raise if the target then differs.
    """
    given: list[Tensor] = []
    call = trees.flatten((tuple(args), dict(kwargs or {})), given)
    examples = [tensor.detach() for tensor in given]
    symbols = _symbols(examples, dynamic)

    def function(*tensors: Tensor) -> Any:
        # Copies, so that a write to an argument, or returning one, is nothing special.
        positional, named = trees.unflatten(call, (tensor.clone() for tensor in tensors))
        results: list[Tensor] = []
        tree = trees.flatten(module(*positional, **named), results)
        as_tensor: Any = tynx.tensor  # A dynamic size that is returned becomes an output.
        return trees.unflatten(tree, (result.clone() for result in results), as_tensor)

    tracer = _Tracer(function, examples, dynamic, symbols, composites)
    capture = tracer.general_capture()
    names = _tensor_names(module)
    _refuse_writes(capture, names)
    # With no inputs given as fixed, batch norm stays a layer of its own.
    fuse_patterns(Builder(), capture.device, capture.results, ())
    program = Program(capture.program.inputs, capture.results)
    statements = statements_of(program, {shadow.value for shadow in capture.slots})
    read = {*capture.results, *(value for statement in statements for value in statement.inputs)}
    weights: dict[Value, Weight] = {}
    with state_lock:
        for shadow in capture.slots:
            if shadow.value in read:
                name, trains = names.get(shadow.root, (f"tensor_{len(weights)}", False))
                weights[shadow.value] = Weight(name, shadow.origin.detach().clone(), trains)
    inputs = program.inputs[: len(examples)]
    parts = inputs, list(capture.results), capture.tree, weights, statements, symbols, examples
    traced = Traced(*parts, function, capture.device, capture.scope.guards, tracer.composites)
    tracer.check_branches(capture, program, traced, conditions, doubts)
    return traced


def _symbols(examples: Sequence[Tensor], dynamic: Sequence[Mapping[int, str]]) -> dict[str, Axis]:
    """The symbols in the order that `Staged` makes them."""
    first: dict[str, Axis] = {}
    for position, axes in enumerate(dynamic):
        for axis, name in sorted(axes.items()):
            known = first.setdefault(name, Axis(position, axis, name))
            sizes = examples[known.input].shape[known.axis], examples[position].shape[axis]
            if sizes[0] != sizes[1]:
                raise DynamicAxisError(
                    f"expected the axes named {name!r} to have one size, got {sizes[0]} and "
                    f"{sizes[1]}"
                )
    return {f"s{index}": axis for index, axis in enumerate(first.values())}


def _tensor_names(module: object) -> dict[Any, tuple[str, bool]]:
    """Each tensor's name by its storage, and whether it is a parameter."""
    owner = getattr(module, "__self__", module)
    if not isinstance(owner, Module):
        return {}
    named: list[tuple[str, Any]] = [*owner.named_parameters(), *owner.named_buffers()]
    for path, child in owner.named_modules():
        constants: Mapping[str, Any] = getattr(type(child), "__traced_tensors__", lambda _: {})(
            child
        )
        named += [(f"{path}.{key}".lstrip("."), value) for key, value in constants.items()]
        named += [(f"{path}.{key}".lstrip("."), value) for key, value in vars(child).items()]
    return {
        root_cell(tensor): (name, isinstance(tensor, tynx.nn.Parameter))
        for name, tensor in reversed(named)
        if isinstance(tensor, Tensor)
    }


def _refuse_writes(capture: Capture, names: Mapping[Any, tuple[str, bool]]) -> None:
    for shadow, _ in capture.writes:
        is_random_state = shadow.value.dtype == "uint32" and shadow.value.shape == (3,)
        if shadow.root in names or not is_random_state:
            what = repr(names[shadow.root][0]) if shadow.root in names else "a tensor from outside"
            raise tynx.CaptureError(
                f"expected a forward that changes no state, but it writes to {what}; pass state in "
                "as an argument and return the new one"
            )
    if capture.host_inputs or capture.grad_writes:
        raise tynx.CaptureError("expected a forward pass, got a function that also trains")


class _LocatedGuards(dict[str, Any]):
    """A trace's guards, each with the line or the label that first assumed it."""

    def __setitem__(self, guard: str, _: Any) -> None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("tynx"):
            frame = frame.f_back
        self.setdefault(guard, current.label or f"{frame.f_code.co_filename}:{frame.f_lineno}")


class _Tracer:
    """Traces one function at any sizes. That needs shapes alone, so it costs no memory."""

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Sequence[Tensor],
        dynamic: Sequence[Mapping[int, str]],
        symbols: Mapping[str, Axis],
        composites: bool,
    ) -> None:
        self.records = composites
        self.composites: list[Composite] = []
        """Those of the latest trace."""
        self.function, self.examples, self.symbols = function, examples, symbols
        self.dynamic = [*dynamic, *[{}] * (len(examples) - len(dynamic))]
        self.given = {s: examples[at.input].shape[at.axis] for s, at in symbols.items()}

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        by_name = {self.symbols[symbol].name: size for symbol, size in sizes.items()}
        return [
            tuple(by_name[axes[a]] if a in axes else size for a, size in enumerate(x.shape))
            for x, axes in zip(self.examples, self.dynamic, strict=True)
        ]

    def capture(self, sizes: Sizes) -> Capture:
        def located(*tensors: Tensor) -> Any:
            assert current.trace is not None
            current.trace.scope.guards = _LocatedGuards()
            self.composites = []
            recorder.calls = self.composites if self.records else None
            try:
                return self.function(*tensors)
            finally:
                recorder.calls = None

        pairs = zip(self.shapes(sizes), self.examples, strict=True)
        blanks = [wrap(None, shape, x.dtype, x.device) for shape, x in pairs]
        return Staged(located, self.dynamic, simplify=False).capture(*blanks)[0]

    def general_capture(self) -> Capture:
        """A trace that pins no symbol. A size of 1, or a coincidence, may pin what others don't."""
        attempts = [{s: max(n, 2) for s, n in self.given.items()}, self.given]
        attempts.append({s: 2 * n + 3 for s, n in self.given.items()})
        problem: Exception | None = None
        for sizes in (s for index, s in enumerate(attempts) if s not in attempts[:index]):
            try:
                capture = self.capture(sizes)
            except Exception:
                if sizes == self.given:
                    raise
                continue
            pinned = self._pinned(capture)
            if pinned is None:
                return capture
            problem = problem if problem and sizes != self.given else pinned
        assert problem is not None
        raise problem

    def _pinned(self, capture: Capture) -> DynamicAxisError | None:
        hints = capture.scope.hints
        for symbol, size in hints.items():
            trials = other_sizes(hints, symbol)
            if not any(not _broken(capture, trial) for trial in trials):
                guard = _broken(capture, trials[1])[0]
                return DynamicAxisError(
                    f"the axis {self.symbols[symbol].name!r} is not dynamic: "
                    f"{capture.scope.guards[guard]} needs it to be {size}"
                )
        return None

    def check_branches(
        self,
        capture: Capture,
        program: Program,
        traced: Traced,
        conditions: list[str] | None,
        doubts: list[tuple[Sizes, Exception]] | None,
    ) -> None:
        """Go to the other side of each guard. There the code must fail, or agree with `program`."""
        crossings = _crossings(capture, self.given)
        fingerprint = _fingerprint(capture)
        for sizes in crossings:
            try:
                other = self.capture(sizes)
            except Exception:
                continue
            fuse_patterns(Builder(), other.device, other.results, ())
            if _fingerprint(other) == fingerprint:
                continue
            problem: str | None = "it takes another path"
            if sizes == self.given or max(map(math.prod, self.shapes(sizes))) < _MAX_PROBE_ELEMENTS:
                problem = _disagreement(capture, program, traced, sizes)
            if problem is not None and conditions is not None:
                broken = _broken(capture, sizes)
                conditions += [] if set(broken) & set(conditions) else broken[:1]
            elif problem is not None:
                error = DynamicAxisError(
                    f"one graph cannot serve every size: {self._culprit(capture, sizes)}, and at "
                    f"{traced.describe(sizes)} {problem}"
                )
                if doubts is None or not problem.startswith("the graph fails (slice:"):
                    raise error
                doubts.append((sizes, error))

    def _culprit(self, capture: Capture, sizes: Sizes) -> str:
        guard = _broken(capture, sizes)[0]
        condition = re.sub(r"\bs\d+\b", lambda match: self.symbols[match[0]].name, guard)
        return f"{capture.scope.guards[guard]} assumes that {condition.replace('+ -', '- ')}"


def _disagreement(capture: Capture, program: Program, traced: Traced, sizes: Sizes) -> str | None:
    inputs = traced.inputs_at(sizes)
    expected = traced.expected(inputs)
    if expected is None:
        return None
    try:
        with tynx.no_grad():
            slots = [shadow.origin for shadow in capture.slots]
            got = evaluate(program, [*inputs, *slots], sizes, capture.device)
    except Exception as error:
        return f"the graph fails ({error})"
    return difference(got, expected, values=not traced.is_random)


def _broken(capture: Capture, sizes: Sizes) -> list[str]:
    def holds(guard: str) -> bool:
        try:
            return bool(evaluate_size(guard, sizes))
        except ZeroDivisionError:
            return False

    return [guard for guard in capture.scope.guards if not holds(guard)]


def _crossings(capture: Capture, given: Sizes) -> list[Sizes]:
    """For each guard, sizes that break it and as few others as possible."""
    hints = capture.scope.hints
    named = {int(n) for guard in capture.scope.guards for n in re.findall(r"\b\d+\b", guard)}
    near = {n + step for n in {*named, *hints.values()} for step in (-1, 0, 1)}
    values = sorted(n for n in near | {1 << bit for bit in range(17)} if 0 < n <= 1 << 24)
    trials = [t for n in values for symbol in hints for t in varied(hints, symbol, n)]
    best: dict[str, tuple[int, Sizes]] = {}
    for sizes in (trial for trial in trials if all(trial.values())):
        broken = _broken(capture, sizes)
        for guard in broken:
            if guard not in best or len(broken) < best[guard][0]:
                best[guard] = len(broken), sizes
    found = [given] * bool(_broken(capture, given)) + [sizes for _, sizes in best.values()]
    return [sizes for index, sizes in enumerate(found) if sizes not in found[:index]]


def _fingerprint(capture: Capture) -> list[Any]:
    """Equal for two traces only if they are the same function of the same tensors."""
    program = Program(capture.program.inputs, capture.results)
    ids: dict[Value, Any] = {value: ("input", i) for i, value in enumerate(program.inputs)}
    ids |= {shadow.value: ("slot", id(shadow.root)) for shadow in capture.slots}
    ids |= {v: (i, k) for i, op in enumerate(program.ops) for k, v in enumerate(op.outputs)}

    def keys(values: Sequence[Value]) -> list[Any]:
        return [ids[v] if v.array is None else (v.shape, v.array.tobytes()) for v in values]

    ops = [(op.primitive, settings_key(op.settings), keys(op.inputs)) for op in program.ops]
    return [*ops, keys(program.outputs)]
