"""The base class of optimizers, written so that a step can be captured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tynx import _dtypes
from tynx._engine.aliasing import assign
from tynx._engine.state import committing, enable_grad, no_grad
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break, guard, guard_value, hyperparameters, outside_trace
from tynx._primitives.sources import filled
from tynx.nn.module import clear_gradients

Writes = list[tuple[Tensor, Tensor]]


class ParamGroup(dict[str, Any]):
    """A group's options. A replay could not repeat a change to them, so that breaks the graph."""

    def __setitem__(self, key: str, value: Any) -> None:
        graph_break(f"setting an optimizer's {key!r}")
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        graph_break("setting an optimizer's options")
        super().update(*args, **kwargs)


class Optimizer:
    """Holds parameters in groups, and each parameter's state.

    A built-in optimizer gives `_rates`, the numbers that may change between replays, `_switches`,
    the options that choose the operations, and `_update`. Any other may override `step`.
    """

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("expected an iterable of tensors or of groups, got one Tensor")
        self.defaults = dict(defaults)
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        given = list(params)
        if not given:
            raise ValueError("expected parameters to optimize, got an empty list")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Optimize more parameters, with options of their own."""
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        known = {id(each) for group in self.param_groups for each in group["params"]}
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"expected tensors to optimize, got a {type(param).__name__}")
            if not param.is_leaf:
                raise ValueError(
                    "expected leaf tensors to optimize, got the result of an operation"
                )
            if id(param) in known:
                raise ValueError(f"a parameter of shape {param.shape} was given more than once")
            known.add(id(param))
        self.param_groups.append(ParamGroup({**self.defaults, **param_group, "params": params}))

    def _layout(self) -> list[Any]:
        return [(list(map(id, g["params"])), self._switches(g)) for g in self.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the parameters' gradients."""
        guard_value(lambda: [len(group["params"]) for group in self.param_groups])
        clear_gradients((p for group in self.param_groups for p in group["params"]), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient: all of them, or on an error none."""
        with enable_grad():
            loss = closure() if closure else None
        guard(self, "state")
        guard_value(self._layout)
        writes: Writes = []
        with no_grad():
            for index, group in enumerate(self.param_groups):
                rates: dict[Any, Tensor] = {}
                for param in group["params"]:
                    if (grad := param.grad) is not None:
                        kind = _dtypes.promote_types(param.dtype, _dtypes.float32), param.device
                        if kind not in rates:
                            rates[kind] = hyperparameters(self._rate_reader(index), *kind)
                        writes += self._update(param, grad, group, rates[kind])
            with committing():
                for target, value in writes:
                    assign(target, value)
        return loss

    def _rate_reader(self, index: int) -> Callable[[], Sequence[float]]:
        return lambda: self._rates(self.param_groups[index])

    def _slot(self, param: Tensor, name: str, scalar: bool = False) -> Tensor:
        """One of a parameter's state tensors: zeros at first, and older than any open trace."""
        state = self.state[param]
        if name not in state:
            wide = _dtypes.promote_types(param.dtype, _dtypes.float32)
            with outside_trace():
                shape, dtype = ((), wide) if scalar else (param.shape, param.dtype)
                state[name] = filled(shape, 0, dtype, param.device)
        tensor: Tensor = state[name]
        return tensor

    def _rates(self, group: Mapping[str, Any]) -> Sequence[float]:
        raise NotImplementedError(f"{type(self).__name__} must implement step")

    def _switches(self, group: Mapping[str, Any]) -> Any:
        return ()

    def _update(
        self, param: Tensor, grad: Tensor, group: Mapping[str, Any], rates: Tensor
    ) -> Writes:
        raise NotImplementedError(f"{type(self).__name__} must implement step")
