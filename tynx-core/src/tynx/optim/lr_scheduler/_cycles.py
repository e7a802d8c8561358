"""Cosine and cyclical schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tynx._engine.tracing import host_effect
from tynx.optim.lr_scheduler._base import LRScheduler
from tynx.optim.optimizer import Optimizer

_PerGroup = float | Sequence[float]


def _cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Takes the rate to `eta_min` along half a cosine wave of `T_max` steps."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._expect(T_max > 0, "a positive T_max", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for `last_epoch`, from the present ones, so that other changes persist."""
        rates, floor, period = self._current(), self.eta_min, self.T_max
        if self._is_initial:
            return rates
        now, before = (_cosine(step / period) for step in (self.last_epoch, self.last_epoch - 1))
        if (self.last_epoch - 1) % (2 * period) == period:
            pairs = zip(rates, self.base_lrs, strict=False)
            return [rate + (base - floor) * now for rate, base in pairs]
        return [floor + (rate - floor) * now / before for rate in rates]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that restarts after `T_0` steps, each period `T_mult` times the last."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self._expect(isinstance(T_0, int) and T_0 > 0, "a positive integer T_0", T_0)
        self._expect(isinstance(T_mult, int) and T_mult > 0, "a positive integer T_mult", T_mult)
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for the present place in the period."""
        share = _cosine(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * share for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Move on by one, or to `epoch`, which may be fractional."""
        self._expect(epoch is None or epoch >= 0, "an epoch that is not negative", epoch)
        host_effect(lambda: self._move(epoch))

    def _move(self, epoch: float | None) -> None:
        if epoch is None and self.last_epoch >= 0:
            self.T_cur, self.last_epoch = self.T_cur + 1, self.last_epoch + 1
        else:
            self.T_cur, self.T_i, self.last_epoch = epoch or 0, self.T_0, math.floor(epoch or 0)
        if self.T_mult == 1:
            self.T_cur %= self.T_i
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set(self.get_lr())


class _CyclingMomentum(LRScheduler):
    """Moves momentum, or Adam's first beta, against the rate."""

    def _prepare_momentum(self, low: _PerGroup, high: _PerGroup, fresh: bool) -> None:
        options = self.optimizer.defaults
        self._expect(
            "momentum" in options or "betas" in options,
            "an optimizer with momentum or betas, or cycle_momentum=False",
            type(self.optimizer).__name__,
        )
        if fresh:
            self._store("base_momentum", low)
            self._store("max_momentum", high)

    def _store(self, name: str, value: _PerGroup) -> None:
        values = self._per_group(name, value)
        for group, each in zip(self.optimizer.param_groups, values, strict=True):
            group[name] = each

    def _lower_momentum(self, group: dict[str, Any], share: float) -> None:
        value = group["max_momentum"] - (group["max_momentum"] - group["base_momentum"]) * share
        if "betas" in group:
            group["betas"] = (value, *group["betas"][1:])
        else:
            group["momentum"] = value


class CyclicLR(_CyclingMomentum):
    """Moves the rate between `base_lr` and `max_lr` in triangles (Smith, 2017)."""

    _unsaved = ("_scale_fn_custom",)

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: _PerGroup,
        max_lr: _PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        cycle_momentum: bool = True,
        base_momentum: _PerGroup = 0.8,
        max_momentum: _PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        modes = ("triangular", "triangular2", "exp_range")
        self._expect(scale_fn is not None or mode in modes, f"a mode among {modes}", mode)
        self._expect(step_size_up > 0, "a positive step_size_up", step_size_up)
        self.max_lrs = self._per_group("max_lr", max_lr)
        self.total_size = step_size_up + (
            step_size_up if step_size_down is None else step_size_down
        )
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        if cycle_momentum:
            self._prepare_momentum(base_momentum, max_momentum, last_epoch == -1)
        if last_epoch == -1:
            self._store("lr", base_lr)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = self._per_group("base_lr", base_lr)

    def _amplitude(self, cycle: int) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(cycle if self.scale_mode == "cycle" else self.last_epoch)
        if self.mode == "exp_range":
            return self.gamma**self.last_epoch
        return 0.5 ** (cycle - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        """The rates for `last_epoch`. This also sets the momentum."""
        done, place = divmod(self.last_epoch / self.total_size, 1)
        peak = self.step_ratio
        height = place / peak if place <= peak else (1 - place) / (1 - peak)
        share = height * self._amplitude(int(done) + 1)
        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                self._lower_momentum(group, share)
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * share for low, high in pairs]


class OneCycleLR(_CyclingMomentum):
    """Raises the rate to `max_lr`, then lowers it far below its start (Smith and Topin, 2019)."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: _PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: _PerGroup = 0.85,
        max_momentum: _PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._expect(total > 0, "a positive total_steps, or epochs and steps_per_epoch", total)
        self._expect(0 <= pct_start <= 1, "a pct_start in [0, 1]", pct_start)
        self._expect(anneal_strategy in ("cos", "linear"), '"cos" or "linear"', anneal_strategy)
        self.total_steps, self.cycle_momentum = total, cycle_momentum
        self._anneal_func_type = anneal_strategy
        rise = pct_start * total - 1
        turns = [(rise, "max_lr"), *[(2 * rise, "initial_lr")] * three_phase, (total - 1, "min_lr")]
        self._schedule_phases: list[dict[str, Any]] = [
            {"end_step": step, "end_lr": name} for step, name in turns
        ]
        if cycle_momentum:
            self._prepare_momentum(base_momentum, max_momentum, last_epoch == -1)
        if last_epoch == -1:
            self._store("max_lr", max_lr)
            for group in optimizer.param_groups:
                group["initial_lr"] = group["max_lr"] / div_factor
                group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates for `last_epoch`. This also sets the momentum."""
        step = self.last_epoch
        self._expect(step <= self.total_steps, f"at most {self.total_steps} steps", step)
        begin, origin = 0.0, "initial_lr"
        for phase in self._schedule_phases[:-1]:
            if step <= phase["end_step"]:
                break
            begin, origin = phase["end_step"], phase["end_lr"]
        else:
            phase = self._schedule_phases[-1]
        length, goal = phase["end_step"] - begin, phase["end_lr"]
        progress = (step - begin) / length if length else 1.0
        left = _cosine(progress) if self._anneal_func_type == "cos" else 1 - progress
        groups = self.optimizer.param_groups
        if self.cycle_momentum:
            for group in groups:
                share = left * (origin == "max_lr") + (1 - left) * (goal == "max_lr")
                self._lower_momentum(group, share)
        return [group[goal] + (group[origin] - group[goal]) * left for group in groups]
