"""The dicts that an optimizer shows to users, which keep a trace honest, and checks on options."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from tynx._engine.state import current
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break, guard_value


def read_on_host(what: str, read: Callable[[], Any]) -> Any:
    """Read a Python value that schedulers change, so that no graph goes on with a stale one."""
    if current.trace is not None and current.trace.host_effects:
        graph_break(f"reading {what} after a scheduler step")
    guard_value(read)
    return read()


class ParamGroup(dict[str, Any]):
    """A group's options. A replay could not repeat a change to them, so that breaks the graph."""

    def __getitem__(self, key: str) -> Any:
        if current.trace is not None and key != "params":
            read_on_host(f"an optimizer's {key!r}", lambda: self.get(key))
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        graph_break(f"setting an optimizer's {key!r}")
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        graph_break("setting an optimizer's options")
        super().update(*args, **kwargs)


class ParamState(dict[str, Any]):
    """One parameter's state. A replay could not count steps in a Python number."""

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            graph_break(f"an optimizer that keeps {key!r} outside a tensor")
        super().__setitem__(key, value)


def expect_number(owner: object, name: str, value: Any, below: float = math.inf) -> None:
    """Refuse anything but a number in [0, below)."""
    if not isinstance(value, Real):
        got = type(value).__name__
        raise TypeError(f"{type(owner).__name__}: expected a number for {name}, got a {got}")
    if not 0 <= float(value) < below:
        raise ValueError(f"{type(owner).__name__}: expected {name} in [0, {below}), got {value}")


def check_hints(owner: object, hints: Mapping[str, Any]) -> None:
    """Accept the arguments by which PyTorch chooses kernels. They change no result."""
    for name, value in hints.items():
        if name == "differentiable" and value:
            raise NotImplementedError(f"{type(owner).__name__}: a step cannot be differentiable")
        if name not in ("foreach", "fused", "capturable", "differentiable"):
            raise TypeError(f"{type(owner).__name__} got an unexpected keyword argument {name!r}")
