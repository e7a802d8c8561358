"""A compiled function: the cache from a call's signature to its graph."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from tynx._capture import trees
from tynx._capture.capture import Traced, trace_call
from tynx._capture.comparison import first_difference
from tynx._capture.guards import guard_variables
from tynx._capture.program import Value
from tynx._capture.replay import Plan, Replay
from tynx._capture.trace import Trace
from tynx._engine.state import current
from tynx._engine.tape import Leaf
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import checked_buffer
from tynx._errors import CaptureError, CaptureWarning

_Result = TypeVar("_Result")
_Call = tuple[tuple[Any, ...], dict[str, Any]]

_ONLY_TENSORS = {Tensor}

MAX_SIGNATURES = 64
MAX_GRAPHS_PER_SIGNATURE = 8


def remember(cache: dict[Any, list[Any]], key: Any, item: Any) -> None:
    """Add to a bounded cache of lists. The signature added to longest ago goes first."""
    cache[key] = [item, *cache.pop(key, ())][:MAX_GRAPHS_PER_SIGNATURE]
    while len(cache) > MAX_SIGNATURES:
        del cache[next(iter(cache))]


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
        self._lock = threading.Lock()
        self._replays: dict[Any, list[Replay]] = {}
        self._eager: dict[Any, list[str]] = {}
        self._kept_a_tensor: Any = None
        self._warned: set[str] = set()
        self.replay_count = 0
        """How many calls a cached graph has served."""

    @property
    def graph_count(self) -> int:
        """How many graphs are cached."""
        return sum(map(len, list(self._replays.values())))

    def clear_cache(self) -> None:
        """Forget every graph, so that the next call traces again."""
        with self._lock:
            self._replays, self._eager, self._kept_a_tensor = {}, {}, None
            self.replay_count = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy traces for itself: these graphs read the original's tensors.
        options = (self._fullgraph, self._static_names, self._verify, self._precision)
        return type(self), (self._function, *options)

    def __call__(self, *args: Any, **kwargs: Any) -> _Result:
        if current.trace is not None:
            return self._function(*args, **kwargs)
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
            return self._function(*args, **kwargs)
        result: _Result
        for replay in replays:
            if replay.capture.admits(tensors):
                if self._verify:
                    result = self._verified(replay, call, tree, tensors)
                else:
                    result = replay(tensors)
                self.replay_count += 1
                return result
        if signature in self._eager:
            return self._function(*args, **kwargs)
        result = self._first_call(signature, call, tree, tensors)
        return result

    def _trace(self, call: _Call, tree: trees.Tree, tensors: list[Tensor], strict: bool) -> Traced:
        shapes = [tensor.shape for tensor in tensors]
        trace = Trace(strict)
        guard_variables(trace.guards, self._function)
        return trace_call(self._function, call, tree, tensors, shapes, trace, simplify=True)

    def _first_call(
        self, signature: Any, call: _Call, tree: trees.Tree, tensors: list[Tensor]
    ) -> Any:
        capture, result, problem = self._trace(call, tree, tensors, self._fullgraph)
        if capture is not None:
            replay = Replay(Plan(capture), {}, self._precision)
            with self._lock:
                remember(self._replays, signature, replay)
                self._kept_a_tensor = None
            return replay(tensors, first=True)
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

    def _give_up(self, problem: str) -> None:
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        if self._fullgraph:
            raise CaptureError(f"{name}: cannot capture {problem}")
        if problem not in self._warned:
            self._warned.add(problem)
            message = f"{name} runs eagerly, because tynx cannot capture {problem}"
            warnings.warn(message, CaptureWarning, stacklevel=4)

    def _verified(
        self, replay: Replay, call: _Call, tree: trees.Tree, tensors: list[Tensor]
    ) -> Any:
        again = self._trace(call, tree, tensors, True).capture
        difference = first_difference(replay.capture, again) if again else "it keeps a tensor"
        if again is None or difference:
            raise CaptureError(
                f"verify: this call would trace another graph than the cached one: {difference}. "
                "A Python value that the function reads has changed; pass it as an argument, or "
                "hold it in a tensor"
            )
        return Replay(Plan(again), {}, self._precision)(tensors, first=True)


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
