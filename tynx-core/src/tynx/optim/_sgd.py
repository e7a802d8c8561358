"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._primitives.elementwise import where, widened
from tynx.optim._options import check_hints, expect_number
from tynx.optim.optimizer import Optimizer, Options, Writes


class SGD(Optimizer):
    """Gradient descent, with optional momentum in PyTorch's formulation."""

    _slots = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening}
        flags = {"nesterov": nesterov, "maximize": maximize}
        super().__init__(params, numbers | {"weight_decay": weight_decay} | flags)

    def _check(self, group: Options) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            expect_number(self, name, group[name])
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(
                "SGD: nesterov needs a momentum and no dampening, got "
                f"momentum={group['momentum']} and dampening={group['dampening']}"
            )

    def _rates(self, group: Options) -> Sequence[float]:
        return group["lr"], group["momentum"], 1 - group["dampening"], group["weight_decay"]

    def _switches(self, group: Options) -> Any:
        return [bool(group[name]) for name in ("momentum", "dampening", "weight_decay", "nesterov")]

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: list[Tensor]) -> Writes:
        lr, momentum, kept, decay = rates
        weights, direction = widened(param), widened(grad)
        writes = []
        if group["weight_decay"]:
            direction = direction + decay * weights
        if group["momentum"]:
            fresh = direction
            if group["dampening"] or "step" in self.state[param]:
                # The first gradient is not dampened. A tensor counts, so that one graph serves.
                started = self.state[param].get("momentum_buffer") is not None
                step = self._slot(param, "step", start=int(started))
                fresh = where(step > 0, kept * direction, direction)
                writes.append((step, step + 1))
            buffer = self._slot(param, "momentum_buffer")
            velocity = momentum * widened(buffer) + fresh
            writes.append((buffer, velocity.to(param.dtype)))
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        return [*writes, (param, (weights - lr * direction).to(param.dtype))]
