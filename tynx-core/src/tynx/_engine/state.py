"""Per-thread modes, and the lock that makes a change to several tensors one event."""

from __future__ import annotations

# `signal` wraps this module in enum conversions, which cost a small replay a tenth of its time.
import _signal as signal  # type: ignore[import-not-found]
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from tynx._capture.trace import Trace
    from tynx._engine.tensor import Tensor
    from tynx._random import Generator

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _ThreadState(threading.local):
    grad_enabled: bool = True
    trace: Trace | None = None
    generator: Generator | None = None
    """Takes the default generator's place in a loader's threads, whose timing varies."""
    label: str = ""
    """Names the operations that a trace records, for errors and profiles."""
    autocast: Callable[..., Sequence[Tensor]] | None = None
    """Casts a primitive's operands, in an `autocast` block."""
    observer: Callable[..., None] | None = None
    """Shown each executable and its inputs before a replay runs it."""


current = _ThreadState()

state_lock = threading.RLock()
"""Held to commit several writes, and to read several tensors that must agree."""

if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from a thread that it doesn't have, nor half a commit.
    os.register_at_fork(
        before=state_lock.acquire,
        after_in_parent=state_lock.release,
        after_in_child=state_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class committing:
    """Hold the state lock, and put off Ctrl-C until the block ends."""

    __slots__ = ("_handler", "_interrupted")

    def __enter__(self) -> None:
        self._handler: Any = None
        self._interrupted = False
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._note)
        state_lock.acquire()

    def _note(self, number: int, frame: object) -> None:
        self._interrupted = True

    def __exit__(self, *exception: object) -> None:
        state_lock.release()
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._interrupted:
                self._handler(signal.SIGINT, None)


class using:
    """Set fields of this thread's state for a block, as in `using(trace=None)`."""

    __slots__ = ("_before", "_fields")

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._before = {name: getattr(current, name) for name in self._fields}
        current.__dict__.update(self._fields)

    def __exit__(self, *exception: object) -> None:
        current.__dict__.update(self._before)


class _GradMode:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(current.grad_enabled)
        current.grad_enabled = self._enabled

    def __exit__(self, *exception: object) -> None:
        current.grad_enabled = self._before.pop()

    def __call__(self, function: _Function) -> _Function:
        import inspect

        enabled = self._enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            with _GradMode(enabled):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            steps, sent = function(*args, **kwargs), None
            while True:
                try:
                    with _GradMode(enabled):
                        item = steps.send(sent)
                except StopIteration as end:
                    return end.value
                sent = yield item

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(_Function, functools.wraps(function)(wrapper))


class no_grad(_GradMode):
    """Record no gradients, in a block or a decorated function."""

    def __new__(cls, function: Any = None) -> Any:
        return _GradMode(False)(function) if function else super().__new__(cls)

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_GradMode):
    """Record gradients again, in a block or a decorated function."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_GradMode):
    """`no_grad` under PyTorch's other name. Its tensors carry no extra restriction."""

    def __new__(cls, mode: Any = True) -> Any:
        return _GradMode(False)(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class set_grad_enabled(_GradMode):
    """Switch recording at once; as a block or a decorator, switch it back afterwards."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        pass

    def __call__(self, function: _Function) -> _Function:
        self.__exit__()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return current.grad_enabled
