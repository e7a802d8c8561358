"""Each primitive as lazy values and kernels. A lowering takes the planner first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tynx.backend import Settings, Spec

from .._adapter import Adapter
from .._kernels import boxes
from .._kernels.reduce import MAX_ROW
from . import arrays, attention, coded, layers, pointwise, quantized, recurrent, windows

LOWERINGS: dict[str, Callable[..., Any]] = {
    **pointwise.LOWERINGS,
    **arrays.LOWERINGS,
    **layers.LOWERINGS,
    **windows.LOWERINGS,
    **quantized.LOWERINGS,
    **coded.LOWERINGS,
    **attention.LOWERINGS,
    "suppress_boxes": boxes.suppress_boxes,
    **recurrent.LOWERINGS,
}


def accepts(adapter: Adapter, primitive: str, inputs: Sequence[Spec], settings: Settings) -> bool:
    if primitive in layers.ROW_KERNELS:
        shape, dtype = inputs[0]
        return dtype != "float64" and 1 < shape[settings.get("axis", -1)] <= MAX_ROW
    if primitive in attention.LOWERINGS:
        keys = inputs[2].shape[2]
        filled = not any(0 in spec.shape for spec in inputs)
        return filled and inputs[0].dtype != "float64" and keys <= MAX_ROW
    if primitive in coded.LOWERINGS:
        return "matrix units" in adapter.features
    if primitive in recurrent.LOWERINGS:
        return recurrent.accepts(adapter, primitive, inputs)
    if primitive == "suppress_boxes":
        turns = boxes.turns(inputs[1].shape[2], settings["limit"])
        return inputs[0].dtype != "float64" and turns <= adapter.max_turns
    return primitive in LOWERINGS
