"""Tells an exporter which values a function made of several primitives computed, and from what.

It can then write the one operator that its format has for that function.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from tynx._engine.dispatch import buffer_of
from tynx._engine.state import current
from tynx._engine.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Composite(NamedTuple):
    """One call. Its tensors have been replaced by their values in the trace."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Any, ...]


class _Recorder(threading.local):
    calls: list[Composite] | None = None
    """Set by an exporter while it traces. Outer calls come after those inside them."""


recorder = _Recorder()


def is_recording_calls() -> bool:
    """Whether an exporter wants to be told of composite calls."""
    return recorder.calls is not None


def record_call(call: Composite) -> None:
    """Tell the exporter of a call, if one is listening."""
    if recorder.calls is not None:
        recorder.calls.append(call)


def _values(item: Any) -> Any:
    if isinstance(item, tuple | list):
        return tuple(map(_values, item))
    return buffer_of(item) if isinstance(item, Tensor) else item


def composite(function: _Function) -> _Function:
    """Have an exporter told of this function's calls, under its name."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        calls = recorder.calls
        if calls is None or current.trace is None:
            return function(*args, **kwargs)
        # Read first: the function may write to its argument.
        given = _values(args), {key: _values(item) for key, item in kwargs.items()}
        result = function(*args, **kwargs)
        results = _values(result if isinstance(result, tuple) else (result,))
        calls.append(Composite(function.__name__, *given, results))
        return result

    return cast(_Function, call)
