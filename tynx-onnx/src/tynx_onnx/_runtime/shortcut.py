"""The direct route from a feed of arrays to a compiled graph and back.

A small model runs in microseconds, so once arrays of some shapes and dtypes have passed the checks,
more of the same skip them, and tensors too. No guard is checked: a Session's weights never change.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from tynx.extend.graph import Value as TracedValue
from tynx.extend.graph import is_profiled, is_tracing
from tynx_onnx._ir.values import Value
from tynx_onnx._runtime.interpreter import Environment
from tynx_onnx._runtime.runner import Runner

Shortcut: TypeAlias = Callable[[Any], list[Any] | None]
"""Gives the outputs, or None for a feed unlike the one that it was made for."""


def declines(feed: Any) -> None:
    return None


def signature_of(feed: Mapping[str, Any], names: Sequence[str]) -> Hashable | None:
    """The shapes and dtypes of a feed that has just these names, and plain arrays for them."""
    arrays: list[Any] = [feed.get(name) for name in names]
    if len(feed) != len(names) or is_tracing():
        return None
    if not all(type(a) is ndarray and a.dtype.isnative and a.dtype.kind in "biuf" for a in arrays):
        return None
    return tuple([(array.shape, array.dtype) for array in arrays])


def make_shortcut(runner: Runner, feed: Mapping[str, Any], inputs: Sequence[Value]) -> Shortcut:
    """`inputs` are the feed's arrays, checked and on the backend."""
    graph, segment = runner.graph, runner.only_segment
    if segment is None or not set(graph.outputs) <= set(segment.outputs):
        return declines
    replay = segment.replay(Environment(runner.weights, zip(graph.inputs, inputs, strict=True)))
    if replay is None:
        return declines
    capture = replay.capture
    if capture.has_effects or any(branch is not None for branch in capture.tree[2]):
        return declines
    if not all(isinstance(r, TracedValue) and r.dtype != "bfloat16" for r in capture.results):
        return declines

    ordered = [*segment.needs, *(name for name in graph.inputs if name not in segment.needs)]
    specs = [(name, feed[name].shape, feed[name].dtype, name in segment.needs) for name in ordered]
    positions = [segment.outputs.index(name) for name in graph.outputs]
    backend, count = capture.device._backend, len(specs)
    from_numpy, to_numpy, run = backend.from_numpy, backend.to_numpy, replay.run_buffers

    def shortcut(feed: Any) -> list[Any] | None:
        if type(feed) is not dict or len(feed) != count:
            return None
        table = []
        for name, shape, dtype, is_used in specs:
            array = feed.get(name)
            if type(array) is not ndarray or array.shape != shape or array.dtype != dtype:
                return None
            if is_used:
                table.append(from_numpy(array if array.flags.carray else array.copy()))
        buffers = run(table)
        results = []
        for position in positions:
            result = to_numpy(buffers[position])
            results.append(result if result.flags.writeable else result.copy())
        return results

    native = (
        replay.bound()
        if count == len(segment.needs) and positions == sorted(set(positions))
        else None
    )
    return shortcut if native is None else _preferring(native, ordered, shortcut)


def _preferring(
    native: Callable[[Sequence[Any]], list[Any]], names: Sequence[str], otherwise: Shortcut
) -> Shortcut:
    """Hand the arrays to the backend as they are. It borrows them, and makes the checks itself."""
    count, first = len(names), names[0] if names else ""

    def shortcut(feed: Any) -> list[Any] | None:
        try:
            if len(feed) == count and not is_profiled():
                return native([feed[first]] if count == 1 else [feed[name] for name in names])
        except (BufferError, KeyError, TypeError, ValueError):
            pass
        return otherwise(feed)

    return shortcut
