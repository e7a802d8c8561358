"""A function that is traced once for all sizes, and optimised before it is differentiated.

An imported model is one of these. Its patterns are recognised on the forward graph alone, so that
training gets the fused primitives' own gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from numpy import ndarray

from tynx._capture import trees
from tynx._capture.arrays import ArrayFunction, resizer
from tynx._capture.caches import ForkSafeLock, remember, with_room
from tynx._capture.capture import Capture, trace_call
from tynx._capture.plan import Plan
from tynx._capture.replay import Replay, inline
from tynx._capture.shapes import DynamicAxes, ShapePattern
from tynx._capture.trace import Trace
from tynx._engine.aliasing import assign
from tynx._engine.collector import uncollected
from tynx._engine.dispatch import settled
from tynx._engine.state import current, using
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import CaptureError, ShapeError

_MAX_RECENT = 8
_LONGEST_CHOICE = 100
"""Here a guard that fails only costs another trace, and long expressions slow every new size."""

_shape, _dtype, _kind = attrgetter("shape"), attrgetter("dtype"), attrgetter("dtype", "device")
_node, _view = attrgetter("_node"), attrgetter("_view")
_form = attrgetter("shape", "dtype")
_is_dense = attrgetter("flags.c_contiguous")


class _Case:
    """One capture, with the arguments that it takes and its replays."""

    def __init__(self, capture: Capture, pattern: ShapePattern, tensors: Sequence[Tensor]) -> None:
        self.capture, self.pattern, self.kinds = capture, pattern, list(map(_kind, tensors))
        self.sources = [shadow.origin for shadow in capture.slots]
        self.plan: Plan | None = None
        self.is_frozen = False
        self.dtypes: list[Any] | None = None
        """NumPy's, if the function can go from arrays to arrays."""
        self.resized: Callable[[Any], ArrayFunction | None] | None = None
        self._replays: dict[tuple[int, ...], Replay] = {}
        self._last: tuple[Any, Replay | None] = None, None

    def replay(self, shapes: tuple[Shape, ...]) -> Replay | None:
        last_shapes, replay = self._last
        if shapes == last_shapes:
            return replay
        sizes = self.pattern.match(shapes)
        if sizes is None:
            return None
        key = tuple(sizes.values())
        replay = self._replays.get(key)
        if replay is None and self.capture.scope.admits(sizes):
            assert self.plan is not None
            self._replays = replays = with_room(self._replays)
            replay = replays[key] = Replay(self.plan, sizes)
        self._last = shapes, replay
        return replay

    def needs_tape(self, tensors: Sequence[Tensor]) -> bool:
        return current.grad_enabled and (any(map(_node, tensors)) or any(map(_node, self.sources)))


class Staged:
    """Wraps `function(*tensors)`, which must be capturable whole.

    `simplify=False` leaves patterns unrecognised. `frozen=True` promises that no tensor which the
    function only reads, besides its arguments, ever changes or needs a gradient.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        dynamic: DynamicAxes = (),
        simplify: bool = True,
        precision: str = "float32",
        *,
        frozen: bool = False,
    ) -> None:
        self._function, self._dynamic, self._simplify = function, dynamic, simplify
        self._precision, self._frozen = precision, frozen
        self._lock = ForkSafeLock()
        self._cases: dict[Any, list[_Case]] = {}
        self._planned: list[_Case] = []
        self._latest: ArrayFunction = lambda arrays: None
        self.trace_count = 0

    def __call__(self, *tensors: Tensor) -> Any:
        """Replay natively, or go through `apply` if a tape or a trace has to see the operations."""
        arguments = list(map(settled, tensors))
        replay = self._replay(arguments)
        if replay is None:
            with uncollected():
                case, sizes = self._case(arguments)
                is_seen = _is_watched() or case.needs_tape(arguments)
                if not is_seen:
                    self._plan(case)
                    replay = case.replay(tuple(map(_shape, arguments)))
            if is_seen:
                return inline(case.capture, arguments, sizes)
        # Planning may have added a guard that these sizes fail.
        return self(*arguments) if replay is None else replay(arguments)

    def replay_tensors(self, tensors: Sequence[Any]) -> list[Tensor] | None:
        """The results, if earlier calls left a graph that takes these and gives a list of tensors.

        Otherwise None, whatever was passed: nothing is traced, and the caller goes on to a call.
        """
        if not all(map(isinstance, tensors, repeat(Tensor))):
            return None
        if any(map(_view, tensors)):
            tensors = list(map(settled, tensors))
        replay = self._replay(tensors)
        return replay.on_tensors(tensors) if replay is not None and replay.plan.is_plain else None

    def update(self, tensors: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """Call with both, and write the last of the list of results to `state`. Give the others.

        The backend may then change the state's memory in place, if nothing else refers to it.
        """
        arguments = [*tensors, *state]
        replay = None if any(map(_view, arguments)) else self._replay(arguments)
        if replay is not None and replay.plan.is_plain and replay.ends_as(state):
            return replay.updating(arguments, len(state))
        results: list[Tensor] = self(*arguments)
        first = len(results) - len(state)
        if list(map(_form, results[max(first, 0) :])) != list(map(_form, state)):
            raise ShapeError(
                f"update: expected the last results to be {list(map(_form, state))}, got "
                f"{list(map(_form, results))}"
            )
        for target, value in zip(state, results[first:], strict=True):
            assign(target, value)
        return results[:first]

    def replay_arrays(self, arrays: list[Any]) -> list[Any] | None:
        """`replay_tensors` for a frozen function, from NumPy arrays to the caller's own.

        Its list of results may also hold lists of them.
        """
        if current.observer or current.trace or current.autocast:
            return None
        results = self._latest(arrays)
        if results is not None or not {ndarray}.issuperset(map(type, arrays)):
            return results
        if not all(map(_is_dense, arrays)):
            return self.replay_arrays([x if _is_dense(x) else x.copy() for x in arrays])
        for case in self._planned:
            latest = case.resized and case.resized(arrays)
            if latest and (results := latest(arrays)) is not None:
                self._latest = latest
                return results
        shapes, dtypes = tuple(map(_shape, arrays)), list(map(_dtype, arrays))
        for case in self._planned:
            if case.dtypes == dtypes and (replay := case.replay(shapes)) is not None:
                self._latest = latest = replay.on_arrays(shapes, dtypes)
                case.resized = case.resized or resizer(replay.plan, case.pattern)
                return latest(arrays)
        return None

    def _replay(self, tensors: Sequence[Tensor]) -> Replay | None:
        if _is_watched():
            return None
        shapes, kinds = tuple(map(_shape, tensors)), list(map(_kind, tensors))
        for case in self._planned:
            if case.kinds != kinds:
                continue
            if case.is_frozen:
                suits = not (current.grad_enabled and any(map(_node, tensors)))
            else:
                suits = not case.needs_tape(tensors) and case.capture.admits(tensors)
            if suits and (replay := case.replay(shapes)) is not None:
                return replay
        return None

    def _plan(self, case: _Case) -> None:
        with self._lock:
            if case.plan is None:
                # Drawing random numbers writes to the generator's state.
                case.is_frozen = self._frozen and not case.capture.has_effects
                case.plan = Plan(case.capture, self._precision, case.is_frozen)
                if case.is_frozen:
                    case.dtypes = case.plan.array_dtypes()
            others = [other for other in self._planned if other is not case]
            self._planned = [case, *others][:_MAX_RECENT]

    def capture(self, *tensors: Tensor) -> tuple[Capture, dict[str, int]]:
        """The optimised program for tensors like these, and the values of its symbols."""
        case, sizes = self._case(tensors)
        return case.capture, sizes

    def _case(self, tensors: Sequence[Tensor]) -> tuple[_Case, dict[str, int]]:
        shapes = list(map(_shape, tensors))
        pattern = ShapePattern(shapes, self._dynamic)
        sizes, signature = pattern.symbols(shapes), (pattern.entries, tuple(map(_kind, tensors)))
        with self._lock:
            for known in self._cases.get(signature, ()):
                if known.capture.admits(tensors) and known.capture.scope.admits(sizes):
                    return known, sizes
            case = _Case(self._trace(tensors, pattern, sizes), pattern, tensors)
            remember(self._cases, signature, case)
        # The sizes may be an outer trace's, which must take on this one's guards.
        case.capture.scope.admits(sizes)
        return case, sizes

    def _trace(
        self, tensors: Sequence[Tensor], pattern: ShapePattern, sizes: Mapping[str, int]
    ) -> Capture:
        trace = Trace(strict=True, defers_autograd=True)
        trace.scope.longest_choice = _LONGEST_CHOICE
        shapes = pattern.in_scope(trace.scope, sizes)
        call: Any = tuple(tensors), {}
        tree = trees.flatten(call, [])
        self.trace_count += 1
        with using(autocast=None):
            traced = trace_call(self._function, call, tree, tensors, shapes, trace, self._simplify)
        if traced.capture is None:
            raise CaptureError("cannot capture a function that keeps a tensor outside its results")
        return traced.capture


def _is_watched() -> bool:
    return current.trace is not None or current.autocast is not None
