"""Leaves in float the few weights and activations that cause most of the error."""

from __future__ import annotations

from collections.abc import Mapping

from tynx_onnx._quantize.harm import Cause
from tynx_onnx._quantize.layers import Weight
from tynx_onnx._quantize.plan import Plan

_NEGLIGIBLE = 0.01**2
"""A model that is within 1% of the float one is left wholly in integers."""
_MAX_GROWTH = 0.01
_OUTSTANDING = 3
"""How many times the mean of the others a cause's harm must be."""
_MIN_GAIN = 0.3
"""The share of the squared error that all the spared causes together must remove."""


def could_spare(plan: Plan) -> bool:
    """Whether measuring is worth its time. With 4 bits, only a small weight could be spared."""
    growths = [_growth(plan, weight) for weight in plan.rounded if weight.observable]
    return bool(growths) and (plan.to != "int4" or min(growths) <= _room(plan))


def _growth(plan: Plan, weight: Weight) -> int:
    return weight.array.nbytes - plan.rounded[weight].format.bytes_for(weight)


def _room(plan: Plan) -> float:
    return _MAX_GROWTH * sum(each.format.bytes_for(w) for w, each in plan.rounded.items())


def spare_the_worst(plan: Plan, harms: Mapping[Cause, float]) -> None:
    ranked = sorted(harms, key=harms.__getitem__, reverse=True)
    total = remaining = sum(harms.values())
    room = _room(plan)
    grids, all_work = plan.placement().grids, sum(plan.work.values()) or 1
    spared: list[Cause] = []
    for cause in ranked:
        harm, others = harms[cause], len(ranked) - len(spared) - 1
        if remaining < _NEGLIGIBLE or len(spared) >= max(2, len(ranked) // 8):
            break
        if not others or harm < _OUTSTANDING * (remaining - harm) / others:
            break
        if isinstance(cause, Weight):
            growth, slowed = _growth(plan, cause), [cause]
        else:
            growth, slowed = 0, [w for w in plan.rounded if _reads(w, cause, grids)]
        # Float arithmetic is slower, so it must buy a larger share of the error than of the work.
        work = sum(plan.work.get(weight, 0) for weight in slowed) / all_work
        if growth <= room and harm / remaining >= min(3 * work, 0.75):
            spared.append(cause)
            room, remaining = room - growth, remaining - harm
    if remaining > (1 - _MIN_GAIN) * total:
        return
    for cause in spared:
        if isinstance(cause, Weight):
            del plan.rounded[cause]
        else:
            plan.unrounded.update([cause], (name for name, root in grids.items() if root == cause))


def _reads(weight: Weight, root: str, grids: Mapping[str, str]) -> bool:
    return any(grids.get(layer.input, layer.input) == root for layer in weight.observable)
