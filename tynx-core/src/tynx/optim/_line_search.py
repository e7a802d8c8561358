"""A step that meets the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tynx._engine.tensor import Tensor

_DECREASE, _FLATNESS = 1e-4, 0.9


class Trial(NamedTuple):
    """The objective at one step along a line."""

    step: float
    loss: float
    slope: float
    gradient: Tensor


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """Where, within bounds, the cubic through two trials is least. Failing that, the middle."""
    a, b = (a, b) if a.step <= b.step else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.step - b.step)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        best = b.step - (b.step - a.step) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        best = math.nan
    return (low + high) / 2 if math.isnan(best) else min(max(best, low), high)


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, step: float, least_width: float, budget: int
) -> Trial:
    """Search from a first `step`, with at most `budget` further calls of `attempt`."""

    def too_high(trial: Trial) -> bool:
        return not trial.loss <= start.loss + _DECREASE * trial.step * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_FLATNESS * start.slope

    # Stride out until a minimum lies between two trials.
    last, trial, used = start, attempt(step), 0
    while used < budget:
        if too_high(trial) or (used > 1 and trial.loss >= last.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        nearest = trial.step + 0.01 * (trial.step - last.step)
        last, trial = trial, attempt(_cubic_minimum(last, trial, nearest, 10 * trial.step))
        used += 1
    else:
        last = start

    # Close in on it, keeping off the ends where interpolation twice falls near one.
    best, other = (trial, last) if trial.loss < last.loss else (last, trial)
    was_near = False
    for _ in range(budget - used):
        low, high = sorted((best.step, other.step))
        if high - low < least_width:
            break
        step, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_near = min(high - step, step - low) < margin
        if is_near and (was_near or not low < step < high):
            step, is_near = min(max(step, low + margin), high - margin), False
        was_near, trial = is_near, attempt(step)
        if too_high(trial) or trial.loss >= best.loss:
            best, other = (trial, best) if trial.loss < best.loss else (best, trial)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.step - best.step) >= 0 else other
    return best
