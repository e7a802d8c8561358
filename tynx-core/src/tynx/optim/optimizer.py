"""The base class of optimizers, written so that a step can be captured."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tynx import _dtypes
from tynx._engine.aliasing import assign
from tynx._engine.state import committing, enable_grad, no_grad, state_lock
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.tracing import graph_break, guard_value, hyperparameters, outside_trace
from tynx._primitives.elementwise import where
from tynx._primitives.sources import filled
from tynx.nn.module import clear_gradients
from tynx.optim._options import ParamGroup, ParamState

__all__ = ["Optimizer"]

Writes = list[tuple[Tensor, Tensor]]
Options = Mapping[str, Any]


def _wide(param: Tensor) -> _dtypes.DType:
    return _dtypes.promote_types(param.dtype, _dtypes.float32)


class Optimizer:
    """Holds parameters in groups, and each parameter's state.

    A built-in optimizer gives `_rates`, the numbers that may change between replays, `_switches`,
    the options that choose the operations, and `_update`. Any other may override `step`.
    """

    _slots: tuple[str, ...] = ()
    """The names of the state tensors that hold weights' statistics, in their parameter's dtype."""

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        self.defaults = dict(defaults)
        self._check(self.defaults)
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(ParamState)
        self.param_groups: list[dict[str, Any]] = []
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                "expected an iterable of tensors or of groups, such as model.parameters(); got a "
                f"{type(params).__name__}"
            )
        given = _ordered(params)
        if not given:
            raise ValueError("expected parameters to optimize, got an empty list")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Optimize more parameters, with options of their own."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'expected a group: a dict with "params"; got {param_group!r}')
        graph_break("adding a group to an optimizer")
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else _ordered(given)
        group = {"params": params, **self.defaults, **param_group}
        if params and all(isinstance(each, tuple) for each in params):
            group["param_names"] = [name for name, _ in params]
            params = [param for _, param in params]
        known = set(map(id, self._parameters()))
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
        self._check(group)
        self.param_groups.append(ParamGroup(group, params=params))

    def _parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    # Stepping

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the parameters' gradients."""
        guard_value(lambda: [len(group.get("params", ())) for group in self.param_groups])
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient: all of them, or on an error none."""
        with enable_grad():
            loss = closure() if closure else None
        self._step_unless(None)
        return loss

    def _step_unless(self, skip: Tensor | None) -> None:
        """With a 0-d bool `skip` that is true, every tensor keeps its value."""
        writes: Writes = []
        with no_grad():
            for index, group in enumerate(self._plain_groups()):
                rates: dict[Any, Any] = {}
                for param in group["params"]:
                    if (grad := param.grad) is not None:
                        kind = _wide(param), param.device
                        if kind not in rates:
                            numbers = hyperparameters(self._rate_reader(index), *kind)
                            rates[kind] = self._unpack(numbers)
                        grad = -grad if group.get("maximize") else grad
                        writes += self._update(param, grad, group, rates[kind])
            if skip is not None:
                writes = [(old, where(skip, old, new)) for old, new in writes]
            guard_value(self._layout)
            with committing():
                for target, value in writes:
                    assign(target, value)

    def _plain_groups(self) -> list[dict[str, Any]]:
        # Copies, because reading an option of the real group ties the graph to its value.
        return list(map(dict.copy, self.param_groups))

    def _layout(self) -> Any:
        """All that a captured step depends on, other than rates and the values of tensors."""
        groups = [
            (list(map(id, group["params"])), group.get("maximize"), self._switches(group))
            for group in self._plain_groups()
        ]
        slots = chain.from_iterable(map(dict.values, self.state.values()))
        return groups, list(map(id, slots))

    def _rate_reader(self, index: int) -> Callable[[], Sequence[float]]:
        return lambda: self._rates(self.param_groups[index].copy())

    def _slot(self, param: Tensor, name: str, start: float = 0) -> Tensor:
        """A state tensor that is older than any open trace, and follows its parameter's moves."""
        state = self.state[param]
        is_count = name not in self._slots
        dtype = _wide(param) if is_count else param.dtype
        slot: Tensor | None = state.get(name)
        if slot is None or slot.device is not param.device or slot.dtype is not dtype:
            with outside_trace():
                if slot is None:
                    shape = () if is_count else self._slot_shape(param, name)
                    slot = filled(shape, start, dtype, param.device)
                slot = state[name] = slot.to(param.device, dtype)
        return slot

    def _slot_shape(self, param: Tensor, name: str) -> Shape:
        return param.shape

    def _check(self, group: Options) -> None:
        """Refuse options that make no sense."""

    def _rates(self, group: Options) -> Sequence[float]:
        raise NotImplementedError(f"{type(self).__name__} must implement step")

    def _unpack(self, rates: Tensor) -> Any:
        return [rates[index] for index in range(rates.shape[0])]

    def _switches(self, group: Options) -> Any:
        return ()

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: Any) -> Writes:
        raise NotImplementedError(f"{type(self).__name__} must implement step")

    # State

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with parameters numbered. The tensors follow later steps."""
        with state_lock:
            numbers = {id(param): number for number, param in enumerate(self._parameters())}
            state = {
                numbers[id(p)]: dict(s) for p in self._parameters() if (s := self.state.get(p))
            }
            groups = [
                group | {"params": [numbers[id(param)] for param in group["params"]]}
                for group in self._plain_groups()
            ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy state in. If anything does not fit, the error lists it all and nothing changes."""
        graph_break("loading an optimizer's state")
        if problems := list(self._misfits(state_dict)):
            raise ValueError(f"cannot load state into {type(self).__name__}: {'; '.join(problems)}")
        groups = [
            {"params": own["params"], **self.defaults, **copy.deepcopy(dict(saved))}
            | {"params": own["params"]}
            for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True)
        ]
        for group in groups:
            self._check(group)
        states = [
            (param, ParamState({k: self._adopted(param, k, v) for k, v in saved.items()}))
            for _, param, saved in self._paired(state_dict)
        ]
        with no_grad(), committing():
            for own, group in zip(self.param_groups, groups, strict=True):
                own.clear()
                own.update(group)
            for param, state in states:
                self.state[param] = _refilled(self.state.get(param, {}), state)

    def _paired(self, state_dict: Mapping[str, Any]) -> Iterator[tuple[Any, Tensor, Options]]:
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        for number, param in zip(numbers, self._parameters(), strict=True):
            yield number, param, state_dict["state"].get(number, {})

    def _misfits(self, state_dict: Mapping[str, Any]) -> Iterator[str]:
        if missing := [key for key in ("state", "param_groups") if key not in state_dict]:
            yield f"missing keys: {', '.join(missing)}"
            return
        groups = state_dict["param_groups"]
        own, saved = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        if own != saved:
            yield f"expected groups of {own} parameters, got {saved}"
            return
        # Flags may be absent: PyTorch has added them over the years.
        needed = [name for name, value in self.defaults.items() if not isinstance(value, bool)]
        for index, group in enumerate(groups):
            if missing := [name for name in needed if name not in group]:
                yield f"group {index} lacks {', '.join(missing)}, so another optimizer saved it"
        for number, param, state in self._paired(state_dict):
            for name, value in state.items():
                if value is not None and name in self._slots:
                    got = value.shape if isinstance(value, Tensor) else type(value).__name__
                    if got != (shape := self._slot_shape(param, name)):
                        yield f"state.{number}.{name}: expected a tensor {shape}, got {got}"

    def _adopted(self, param: Tensor, name: str, value: Any) -> Any:
        """A copy of a saved piece of state, beside its parameter."""
        if self._slots and name == "step":
            return filled((), float(value), _wide(param), param.device)
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        follows = value.dtype.is_floating_point and name != "step"
        return value.detach().to(param.device, param.dtype if follows else value.dtype).clone()

    def __getstate__(self) -> dict[str, Any]:
        # Without a `step` that was swapped for a compiled one, which belongs to this object.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self._plain_groups()):
            lines.append(f"Parameter Group {index}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])


def _ordered(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, set | frozenset):
        raise TypeError("expected parameters in a fixed order, got a set, whose order varies")
    return list(items)


def _refilled(old: Options, new: ParamState) -> ParamState:
    """`new`'s values, in `old`'s tensors where they fit, so that captured steps stay valid."""
    kept = {}
    for name, target in old.items():
        value = new.get(name)
        if isinstance(target, Tensor) and isinstance(value, Tensor):
            here, there = ((x.shape, x.dtype, x.device) for x in (target, value))
            if here == there:
                assign(target, value)
                kept[name] = target
    return ParamState(kept | {name: value for name, value in new.items() if name not in kept})
