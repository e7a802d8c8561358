"""The base class of schedulers, and the two that combine others.

Attributes have PyTorch's names, and checkpoints store them, so they may not be renamed.
"""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tynx._engine.tracing import graph_break, host_effect
from tynx.optim._options import read_on_host
from tynx.optim.optimizer import Optimizer


class LRScheduler:
    """Sets each group's learning rate at every `step()`. A subclass gives `get_lr`."""

    last_epoch: int
    _last_lr: list[float]
    _is_initial = False
    _unsaved: tuple[str, ...] = ()
    """Attributes that hold code, which `state_dict` leaves out."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(
                    f"resuming at last_epoch={last_epoch} needs 'initial_lr' in group {index}; "
                    "load the optimizer's state first"
                )
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            got = type(optimizer).__name__
            raise TypeError(f"{type(self).__name__}: expected an Optimizer, got a {got}")
        graph_break("making a scheduler")
        self.optimizer = optimizer

    def _expect(self, holds: bool, expectation: str, got: object) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: expected {expectation}, got {got!r}")

    def _per_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._expect(len(values) == count, f"one {name} for each of {count} groups", value)
        return values

    def _start(self) -> None:
        self._step_count = 0
        self._is_initial = True
        try:
            self.step()
        finally:
            self._is_initial = False

    def _restart(self) -> None:
        """Go back to the first step."""
        self._set(self.base_lrs)
        self.last_epoch = -1
        self._start()

    def _current(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set(self, rates: Iterable[float]) -> None:
        # As in PyTorch, a group added after the scheduler was made may go without a rate.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._current()

    def _advance(self) -> None:
        self._step_count += 1
        self.last_epoch += 1
        self._set(self.get_lr())

    def step(self) -> None:
        """Move on by one step or epoch. Call it after the optimizer's `step`."""
        host_effect(self._advance)

    def get_lr(self) -> list[float]:
        """Compute the rates for `last_epoch`. To read the present ones, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} must implement get_lr")

    def get_last_lr(self) -> list[float]:
        """The rate that each group was last given."""
        return list(read_on_host("a learning rate", lambda: tuple(self._last_lr)))

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer and functions."""
        left_out = ("optimizer", *self._unsaved)
        return {k: copy.deepcopy(v) for k, v in vars(self).items() if k not in left_out}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave. The rates themselves are the optimizer's state."""
        graph_break("loading a scheduler's state")
        self._expect("_last_lr" in state_dict, "a scheduler's state", list(state_dict))
        left_out = ("optimizer", *self._unsaved)
        vars(self).update({k: copy.deepcopy(v) for k, v in state_dict.items() if k not in left_out})


class _Combined(LRScheduler):
    _unsaved = ("_schedulers",)

    def _adopt(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        self._expect(len(schedulers) > 0, "at least one scheduler", schedulers)
        self._attach(optimizer or schedulers[0].optimizer)
        for each in schedulers:
            self._expect(each.optimizer is self.optimizer, "schedulers of one optimizer", each)
            self._expect(hasattr(each, "base_lrs"), "schedulers that take no metric", each)
        self._schedulers = list(schedulers)
        self.base_lrs = schedulers[0].base_lrs

    def state_dict(self) -> dict[str, Any]:
        """This scheduler's state, with that of those inside it."""
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        inner, count = state_dict.get("_schedulers", ()), len(self._schedulers)
        self._expect(len(inner) == count, f"the states of {count} schedulers", len(inner))
        super().load_state_dict(state_dict)
        for scheduler, state in zip(self._schedulers, inner, strict=True):
            scheduler.load_state_dict(state)


class SequentialLR(_Combined):
    """Hands over from one scheduler to the next at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._adopt(optimizer, schedulers)
        count = len(schedulers) - 1
        self._expect(len(milestones) == count, f"{count} milestones", milestones)
        self._milestones = list(milestones)
        self._restart()
        self.last_epoch = last_epoch + 1

    def _restart(self) -> None:
        self.last_epoch = 0
        self._schedulers[0]._restart()
        self._last_lr = self._current()

    def _advance(self) -> None:
        self.last_epoch += 1
        scheduler = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            scheduler._restart()
        else:
            scheduler.step()
        self._last_lr = self._current()


class ChainedScheduler(_Combined):
    """Steps several schedulers at once, so that their factors multiply."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        self._adopt(optimizer, schedulers)
        self._last_lr = self._current()

    def _restart(self) -> None:
        self._set(self.base_lrs)
        for scheduler in self._schedulers:
            scheduler.last_epoch = -1
            scheduler._start()
        self._last_lr = self._current()

    def _advance(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._current()
