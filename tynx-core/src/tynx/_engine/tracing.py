"""What stateful Python code tells an open trace, so that a replay does what the code would.

Outside a trace each of these does the plain thing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tynx._devices import Device
from tynx._dtypes import DType
from tynx._engine.state import current, using
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import upload


def is_tracing() -> bool:
    """Whether this thread is recording a graph."""
    return current.trace is not None


def outside_trace() -> using:
    """A block that runs for real, once. Tensors made in it become slots of the graph."""
    return using(trace=None)


def labelled(label: str) -> using:
    """A block whose operations carry this label, in errors and profiles."""
    return using(label=label)


def afresh() -> AbstractContextManager[None]:
    """A block that computes again, in its place, what a trace may have recorded already."""
    return nullcontext() if current.trace is None else current.trace.afresh()


def graph_break(reason: str) -> None:
    """Give up capturing: run what is recorded and go on eagerly, or raise under `fullgraph`."""
    if current.trace is not None:
        current.trace.abandon(reason)


def guard(owner: object, attribute: str) -> None:
    """Reuse the graph only while this attribute is the very object that it is now."""
    if current.trace is not None:
        current.trace.guard(owner, attribute)


def guard_value(read: Callable[[], Any]) -> None:
    """Reuse the graph only while `read()` equals what it gives now."""
    if current.trace is not None:
        current.trace.guards.values.append((read, read()))


def set_attribute(owner: object, attribute: str, value: object) -> None:
    """Set an attribute now, and again after each replay."""
    if current.trace is None:
        object.__setattr__(owner, attribute, value)
    else:
        current.trace.set_attribute(owner, attribute, value)


def host_effect(action: Callable[[], object]) -> None:
    """Run `action`, which touches no tensor, now and again after each replay.

    The trace can take no `hyperparameters` afterwards: a replay reads those before any effect.
    """
    if current.trace is not None:
        current.trace.host_effects.append(action)
    with outside_trace():
        action()


def on_host(
    action: Callable[[Sequence[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`action(tensors)`, which each replay calls again, with that call's values.

    The results must be like the operands, and have no gradient.
    """
    trace = current.trace
    if trace is not None and trace.takes_host_calls and tensors:
        recorded: Sequence[Tensor] | None = trace.call_host(action, tensors)
        if recorded is not None:
            return recorded
    return action(tensors)


def hyperparameters(read: Callable[[], Sequence[float]], dtype: DType, device: Device) -> Tensor:
    """A 1-d tensor of `read()`, which each replay reads afresh."""
    if current.trace is not None and current.trace.host_effects:
        graph_break("an optimizer step after a scheduler step in one compiled function")
    if current.trace is not None and current.trace.claim(device):
        return current.trace.host_input(read, dtype, device)
    return upload(np.array(read(), str(dtype)), device)
