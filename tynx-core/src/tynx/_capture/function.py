"""A compiled function: the cache from a call's signature to its graph."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tynx._capture import trees
from tynx._capture.caches import (
    MAX_GRAPHS_PER_SIGNATURE,
    MAX_SIGNATURES,
    ForkSafeLock,
    remember,
    with_room,
)
from tynx._capture.capture import Traced, trace_call
from tynx._capture.comparison import first_difference
from tynx._capture.guards import guard_variables
from tynx._capture.plan import Plan
from tynx._capture.program import Value
from tynx._capture.replay import Replay
from tynx._capture.shapes import ShapePattern, varying_axes
from tynx._capture.trace import Trace
from tynx._capture.unrolling import Source, is_due
from tynx._engine.state import current
from tynx._engine.tape import Leaf
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.transfer import checked_buffer
from tynx._errors import CaptureError, CaptureWarning

_Result = TypeVar("_Result")
_Call = tuple[tuple[Any, ...], dict[str, Any]]

_ONLY_TENSORS = {Tensor}

_FIXED_SHAPES = 3
"""A function is traced for this many shapes as they are, and then for any that vary as those do."""
_QUIET_TRACES = 16
"""Past this many, a function that is traced for most of its calls says so."""


@functools.cache
def _positional(count: int) -> trees.Tree:
    """The structure of the commonest call, which has only tensors and only by position."""
    return tuple, None, ((tuple, None, (None,) * count), (dict, (), ()))


def _histories(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Which arguments require grad, which are leaves, and which are the same on the tape."""
    first: dict[int, int] = {}
    return tuple(
        [
            (first.setdefault(id(x._node or x._leaf), i), type(x._node) is Leaf, x._node is None)
            if x._node or x._leaf
            else None
            for i, x in enumerate(tensors)
        ]
    )


def _matcher(specs: Sequence[tuple[Shape, Any, Any]], modes: Any) -> Callable[[Any], bool]:
    """A test for positional tensors of these specs, with no history, in these modes."""
    source = Source()
    name = source.name
    terms = [
        f"len(args) == {len(specs)}",
        f"{name(current)}.grad_enabled is {name(modes[1])}",
        f"{name(current)}.autocast is {name(modes[2])}",
    ]
    terms += [
        f"type(x := args[{position}]) is {name(Tensor)} and x.shape == {name(shape)}"
        f" and x.dtype is {name(dtype)} and x.device is {name(device)}"
        f" and x._view is x._node is x._leaf is None and type(x._cell.buffer) is not {name(Value)}"
        for position, (shape, dtype, device) in enumerate(specs)
    ]
    return source.condition("args", terms)


class _Signature(NamedTuple):
    """What selects a graph. A call makes a plain tuple of these fields, which is quicker."""

    tree: trees.Tree
    specs: tuple[tuple[Shape, Any, Any], ...]
    modes: Any

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple([spec[0] for spec in self.specs])

    @property
    def without_sizes(self) -> Any:
        return self.tree, tuple([(len(shape), *rest) for shape, *rest in self.specs]), self.modes


class _Family:
    """The calls whose signatures differ only in sizes."""

    def __init__(self) -> None:
        self.traced: list[tuple[Shape, ...]] = []
        self.general: list[tuple[ShapePattern, Plan]] = []
        self.may_generalise = True

    def replay(self, shapes: tuple[Shape, ...], tensors: Sequence[Tensor]) -> Replay | None:
        for pattern, plan in self.general:
            sizes, capture = pattern.match(shapes), plan.capture
            if sizes is not None and capture.scope.admits(sizes) and capture.admits(tensors):
                return Replay(plan, sizes)
        return None

    def pattern(self, shapes: tuple[Shape, ...]) -> ShapePattern | None:
        """The shapes to trace for, if there have been too many to take one by one."""
        others = [each for each in self.traced if each != shapes]
        if len(others) < _FIXED_SHAPES or not self.may_generalise:
            return None
        return ShapePattern(shapes, varying_axes([*others, shapes]))


class CompiledFunction(Generic[_Result]):
    """A function that is traced once for each signature and replayed afterwards."""

    def __init__(
        self,
        function: Callable[..., _Result],
        fullgraph: bool,
        static_argnames: Sequence[str],
        verify: bool,
        precision: str,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fullgraph, self._verify = function, fullgraph, verify
        self._precision = precision
        self._static_names = static_argnames
        self._static = _StaticArguments(function, static_argnames) if static_argnames else None
        self._lock = ForkSafeLock()
        self._replays: dict[Any, list[Replay]] = {}
        self._eager: dict[Any, list[str]] = {}
        self._families: dict[Any, _Family] = {}
        self._last_traced: _Signature | None = None
        self._lookups = 0
        self._usual: tuple[Callable[[Any], bool], Replay] | None = None
        """A test for the signature of a recent call, which spares later ones a look-up."""
        self._kept_a_tensor: Any = None
        self._warned: set[str] = set()
        self.replay_count = 0
        """How many calls a cached graph has served."""
        self.compile_count = 0
        """How many graphs have been traced."""
        self.fallback_count = 0
        """How many calls have run eagerly, in whole or in part."""

    @property
    def graph_count(self) -> int:
        """How many graphs are cached."""
        plans = {replay.plan for replays in list(self._replays.values()) for replay in replays}
        families = list(self._families.values())
        return len(plans.union(plan for family in families for _, plan in family.general))

    def clear_cache(self) -> None:
        """Forget every graph, so that the next call traces again."""
        with self._lock:
            self._replays, self._eager, self._kept_a_tensor = {}, {}, None
            self._families, self._last_traced, self._usual = {}, None, None
            self.replay_count = self.compile_count = self.fallback_count = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy traces for itself: these graphs read the original's tensors.
        options = (self._fullgraph, self._static_names, self._verify, self._precision)
        return type(self), (self._function, *options)

    def __call__(self, *args: Any, **kwargs: Any) -> _Result:
        if current.trace is not None:
            return self._function(*args, **kwargs)
        result: _Result
        replay: Replay | None
        if (usual := self._usual) is not None and not kwargs:
            matches, replay = usual
            if matches(args) and replay.capture.admits(args):
                result = replay(args)
                self.replay_count += 1
                return result
        call, specs, has_history = (args, kwargs), [], False
        if kwargs or self._static or set(map(type, args)) != _ONLY_TENSORS:
            tensors: list[Tensor] = []
            tree = (self._static.flatten if self._static else trees.flatten)(call, tensors)
        else:
            tensors, tree = list(args), _positional(len(args))
        for x in tensors:
            if x._view is not None or type(x._cell.buffer) is Value:
                checked_buffer(x)
            if x._node or x._leaf:
                has_history = True
            specs.append((x.shape, x.dtype, x.device))
        modes = has_history and _histories(tensors), current.grad_enabled, current.autocast
        signature = tree, tuple(specs), modes
        try:
            replays = self._replays.get(signature, ())
        except TypeError as error:
            self._give_up(f"an argument that is neither a tensor nor hashable ({error})")
            self.fallback_count += 1
            return self._function(*args, **kwargs)
        for replay in replays:
            if replay.capture.admits(tensors):
                break
        else:
            if signature in self._eager:
                self.fallback_count += 1
                return self._function(*args, **kwargs)
            replay = self._resized(_Signature(*signature), tensors)
            if replay is None:
                result = self._first_call(_Signature(*signature), call, tensors)
                return result
        result = self._verified(replay, call, tree, tensors) if self._verify else replay(tensors)
        self.replay_count += 1
        self._lookups += 1
        if is_due(self._lookups, len(tensors)):
            self._lookups = 0
            is_simple = tree is _positional(len(args)) and not (has_history or self._verify)
            self._usual = (_matcher(specs, modes), replay) if is_simple else None
        return result

    def _resized(self, signature: _Signature, tensors: list[Tensor]) -> Replay | None:
        family = self._families.get(signature.without_sizes)
        replay = family.replay(signature.shapes, tensors) if family else None
        if replay is not None:
            with self._lock:
                remember(self._replays, signature, replay)
        return replay

    def _trace(
        self,
        call: _Call,
        tree: trees.Tree,
        tensors: list[Tensor],
        trace: Trace,
        pattern: ShapePattern | None = None,
    ) -> Traced:
        shapes = [tensor.shape for tensor in tensors]
        if pattern is not None:
            shapes = pattern.in_scope(trace.scope, pattern.symbols(shapes))
            trace.scope.pins_text = True
        guard_variables(trace.guards, self._function)
        return trace_call(self._function, call, tree, tensors, shapes, trace, simplify=True)

    def _first_call(self, signature: _Signature, call: _Call, tensors: list[Tensor]) -> Any:
        with self._lock:
            self._families = with_room(self._families)
            family = self._families.setdefault(signature.without_sizes, _Family())
        # Verifying compares graphs constant by constant, so each must be of one shape.
        pattern = None if self._verify else family.pattern(signature.shapes)
        trace = Trace(self._fullgraph)
        try:
            capture, result, problem = self._trace(call, signature.tree, tensors, trace, pattern)
        except Exception:
            if pattern is None or trace.has_acted:
                raise
            # The function may need a true int. If the fault is its own, it comes again.
            family.may_generalise = False
            try:
                return self._first_call(signature, call, tensors)
            except Exception as error:
                family.may_generalise = True
                raise error from error.__cause__
        if capture is not None:
            self._count_trace(signature)
            if pattern is not None and not trees.shows_all_sizes(capture.tree):
                trace.scope.pin()
            plan = Plan(capture, self._precision)
            replay = Replay(plan, trace.scope.hints)
            with self._lock:
                remember(self._replays, signature, replay)
                self._kept_a_tensor = None
                if pattern is not None:
                    family.general = [(pattern, plan), *family.general][:MAX_GRAPHS_PER_SIGNATURE]
                if signature.shapes not in family.traced:
                    family.traced = [*family.traced, signature.shapes][-MAX_SIGNATURES:]
            return replay(tensors, first=True)
        self.fallback_count += 1
        # Keeping a tensor once is lazy initialisation. Twice running, it is what the function does.
        if problem is None and self._kept_a_tensor != signature:
            self._kept_a_tensor = signature
            return result
        problem = problem or (
            "a function that keeps a new tensor outside its results on every call, as "
            "`self.state = …` or `history.append(…)` do; return it, or copy_ it into an older one"
        )
        self._give_up(problem)
        with self._lock:
            remember(self._eager, signature, problem)
        return result

    def _count_trace(self, signature: _Signature) -> None:
        self.compile_count += 1
        last, self._last_traced = self._last_traced, signature
        is_frequent = self.compile_count > max(_QUIET_TRACES, self.replay_count)
        if last is None or not is_frequent or "retracing" in self._warned:
            return
        if stale := self._replays.get(signature):
            cause = stale[0].capture.guards.broken() or "its tensors' gradients or aliases change"
        elif signature.tree != last.tree:
            cause = f"{trees.difference(last.tree, signature.tree)}; pass what varies as a tensor"
        elif signature.shapes != last.shapes:
            cause = (
                f"its arguments' shapes change, now to {list(signature.shapes)}, and it needs a "
                "size as a plain number, as range() and NumPy do; pad to a few shapes"
            )
        else:
            cause = "its arguments' dtypes, backends or requires_grad change"
        self._warned.add("retracing")
        message = f"{self._name} has been traced {self.compile_count} times, because {cause}"
        warnings.warn(message, CaptureWarning, stacklevel=4)

    @property
    def _name(self) -> str:
        return getattr(self._function, "__qualname__", type(self._function).__name__)

    def _give_up(self, problem: str) -> None:
        if self._fullgraph:
            raise CaptureError(f"{self._name}: cannot capture {problem}")
        if problem not in self._warned:
            self._warned.add(problem)
            message = f"{self._name} runs eagerly, because tynx cannot capture {problem}"
            warnings.warn(message, CaptureWarning, stacklevel=4)

    def _verified(
        self, replay: Replay, call: _Call, tree: trees.Tree, tensors: list[Tensor]
    ) -> Any:
        again = self._trace(call, tree, tensors, Trace(strict=True)).capture
        difference = first_difference(replay.capture, again) if again else "it keeps a tensor"
        if again is None or difference:
            raise CaptureError(
                f"verify: this call would trace another graph than the cached one: {difference}. "
                "A Python value that the function reads has changed; pass it as an argument, or "
                "hold it in a tensor"
            )
        return Replay(Plan(again, self._precision), {})(tensors, first=True)


class _StaticArguments:
    """Flattens a call, but keeps the arguments of some names whole."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        import inspect

        self._names = {names} if isinstance(names, str) else set(names)
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not open_ended and (unknown := self._names - parameters.keys()):
            raise ValueError(
                f"static_argnames: expected names among {list(parameters)}, got {sorted(unknown)}"
            )
        self._positions = {
            position: name
            for position, (name, each) in enumerate(parameters.items())
            if name in self._names and each.kind is not each.KEYWORD_ONLY
        }

    def _branch(self, name: str | None, value: Any, tensors: list[Tensor]) -> trees.Tree:
        if name not in self._names:
            return trees.flatten(value, tensors)
        try:
            hash(value)
        except TypeError:
            kind = type(value).__name__
            raise TypeError(f"expected a hashable static argument {name!r}, got a {kind}") from None
        return trees.Static(value)

    def flatten(self, call: _Call, tensors: list[Tensor]) -> trees.Tree:
        args = [self._branch(self._positions.get(i), x, tensors) for i, x in enumerate(call[0])]
        kwargs = [self._branch(name, value, tensors) for name, value in call[1].items()]
        return tuple, None, ((tuple, None, tuple(args)), (dict, tuple(call[1]), tuple(kwargs)))


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function that `tynx.compile` wrapped, or this one if it did not."""
    while isinstance(function, CompiledFunction):
        function = function._function
    return function
