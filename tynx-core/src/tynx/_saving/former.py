"""Fits an optimizer's saved state to a model that has come to train other tensors.

An imported model decides what is a parameter, and a later release may decide better.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count, islice
from typing import Any

from tynx.nn.module import Module
from tynx.optim import Optimizer


def realigned(
    saved: Mapping[str, Any], model: Module, optimizer: Optimizer, names: Sequence[str | None]
) -> dict[str, Any]:
    """The entries of a checkpoint to replace, so that it suits an optimizer of these parameters.

    A parameter that was split from another inherits its state, and any other new one starts
    afresh. There is nothing to replace if the difference is not of this kind.
    """
    sources: dict[str | None, str | None] = {}
    for path, module in model.named_modules() if isinstance(model, Module) else ():
        prefix = f"{path}." if path else ""
        for name, source in getattr(module, "_changed_roles", dict)().items():
            sources[prefix + name] = source and prefix + source
    stored, groups = saved["optimized"], saved["optimizer"]["param_groups"]
    changed = set(names) ^ set(stored)
    if not changed or not changed <= sources.keys() or len(groups) != len(optimizer.param_groups):
        return {}
    old = {stored[at]: state for at, state in saved["optimizer"]["state"].items()}
    inherited = [name if name in stored else sources[name] or name for name in names]
    numbers = count()
    state = {
        "state": {at: old[name] for at, name in enumerate(inherited) if name in old},
        "param_groups": [
            {**group, "params": list(islice(numbers, len(own["params"])))}
            for group, own in zip(groups, optimizer.param_groups, strict=True)
        ],
    }
    return {"optimizer": state, "optimized": list(names)}
