"""Trading time for memory: a block's activations are dropped, and computed again in backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from tynx._devices import Device
from tynx._engine.aliasing import assign, copy_of, lineage, noting_writes
from tynx._engine.dispatch import settled
from tynx._engine.state import current, no_grad, state_lock, using
from tynx._engine.tape import Dropped, TapeNode, tape_time
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import afresh
from tynx._engine.transfer import upload
from tynx._random import _NEXT_DRAW, Generator, default_generator

__all__ = ["checkpoint", "checkpoint_sequential"]

_Result = TypeVar("_Result")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors_in([getattr(value, name) for name in value.__dataclass_fields__])


def _frozen(value: Any, copies: dict[int, Tensor]) -> Any:
    """Arguments that later writes don't reach. A tensor given twice stays one, for attention."""
    if isinstance(value, Tensor):
        return copies.setdefault(id(value), copy_of(value))
    if type(value) in (tuple, list):
        return type(value)(_frozen(item, copies) for item in value)
    return {k: _frozen(x, copies) for k, x in value.items()} if type(value) is dict else value


class _Recording(Generator):
    """Takes each draw from another generator, and keeps its state for `_Replaying`."""

    def __init__(self, source: Generator) -> None:
        self._source = source
        self.draws: list[Tensor] = []

    def _state(self, device: Device) -> Tensor:
        state = self._source._state(device)
        with no_grad(), state_lock:
            self.draws.append(state.clone())
            assign(state, state + upload(_NEXT_DRAW, device))
        return self.draws[-1].clone()


class _Replaying(Generator):
    def __init__(self, draws: Sequence[Tensor]) -> None:
        self._draws = iter(draws)

    def _state(self, device: Device) -> Tensor:
        if (state := next(self._draws, None)) is None:
            raise _differs()
        return state.clone()


def _differs() -> RuntimeError:
    return RuntimeError(
        "checkpoint: expected the function to do the same operations when backward calls it again, "
        "but it did others; it must not cache results, or depend on what has changed since"
    )


class _Block:
    """One call, with all that repeating it needs. It holds its nodes weakly: they hold it."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, Any]) -> None:
        self._function, self._arguments = function, _frozen(arguments, {})
        self._autocast = current.autocast
        self._steps: list[tuple[int | None, int, weakref.ref[TapeNode] | None]] = []
        """Each node, as a parent of an earlier one or else as a result, and if it was emptied."""
        self._draws: list[Tensor] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start, random = tape_time(), _Recording(current.generator or default_generator)
        with using(generator=random), noting_writes() as writes:
            result = self._function(*args, **kwargs)
        outputs = list(map(settled, _tensors_in(result)))
        self._draws = random.draws
        returned = {id(lineage(output)[0]) for output in outputs}
        for reference, before in writes.values():
            tensor = reference()
            if tensor is not None and id(tensor) not in returned and tensor.dtype != "uint32":
                self._overwritten.append((tensor, before))  # Generators' states are uint32.
        self._drop([output._node for output in outputs], start)
        return result

    def _drop(self, results: Sequence[TapeNode | None], start: int) -> None:
        pending: list[tuple[int | None, Sequence[TapeNode | None]]] = [(None, results)]
        seen = set()
        while pending:
            child, parents = pending.pop()
            for position, node in enumerate(parents):
                if node is not None and node.order > start and node not in seen:
                    seen.add(node)
                    pending.append((len(self._steps), node.parents))
                    holds = any(buffer is not None for buffer in node.saved or ())
                    self._steps.append((child, position, weakref.ref(node) if holds else None))
                    if holds:
                        node.saved = Dropped(self._refill)

    def _again(self) -> list[TapeNode | None]:
        """Call the function on the state that it first met, and leave that state as it is now."""
        mode = {"generator": _Replaying(self._draws), "autocast": self._autocast}
        with no_grad():
            present = [(tensor, copy_of(tensor)) for tensor, _ in self._overwritten]
        try:
            _restore(self._overwritten)
            with using(grad_enabled=True, **mode), afresh():
                args, kwargs = _frozen(self._arguments, {})
                result = self._function(*args, **kwargs)
                return [settled(output)._node for output in _tensors_in(result)]
        finally:
            _restore(present)

    def _refill(self) -> None:
        results, twins = self._again(), list[TapeNode]()
        for child, position, reference in self._steps:
            parents = results if child is None else twins[child].parents
            twin = parents[position] if position < len(parents) else None
            node = reference and reference()
            if twin is None or (node and not node.is_like(twin)):
                raise _differs()
            twins.append(twin)
            if node and type(node.saved) is Dropped:
                node.saved = list(twin.saved_buffers())


def _restore(values: Sequence[tuple[Tensor, Tensor]]) -> None:
    with no_grad():
        for tensor, value in values:
            assign(tensor, value)


def checkpoint(
    function: Callable[..., _Result],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> _Result:
    """`function(*args, **kwargs)`, keeping only the arguments for backward, which calls it again.

    The second call draws the same random numbers, and its writes, such as batch norm's, are undone.
    The weights must not change between the two. The two options change nothing.
    """
    trace = current.trace
    if not current.grad_enabled or (trace is not None and trace.defers_autograd):
        return function(*args, **kwargs)
    result: _Result = _Block(function, (args, kwargs)).run(args, kwargs)
    return result


def _in_turn(functions: Sequence[Callable[[Any], Any]], input: Any) -> Any:
    for function in functions:
        input = function(input)
    return input


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **options: Any
) -> Any:
    """Run layers in order, in so many segments, each but the last under `checkpoint`."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(
            f"checkpoint_sequential: expected from 1 to {len(layers)} segments, got {segments}"
        )
    size = len(layers) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(partial(_in_turn, layers[start : start + size]), input, **options)
    return _in_turn(layers[size * (segments - 1) :], input)
