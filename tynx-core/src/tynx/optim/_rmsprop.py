"""RMSprop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._primitives.elementwise import sqrt, widened
from tynx.optim._options import check_hints, expect_number
from tynx.optim.optimizer import Optimizer, Options, Writes


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012). `eps` is added after the square root."""

    _slots = ("square_avg", "momentum_buffer", "grad_avg")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        numbers = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        flags = {"centered": centered, "maximize": maximize}
        super().__init__(params, numbers | {"momentum": momentum} | flags)

    def _check(self, group: Options) -> None:
        for name in ("lr", "alpha", "eps", "weight_decay", "momentum"):
            expect_number(self, name, group[name])

    def _rates(self, group: Options) -> Sequence[float]:
        rate = 1 - group["alpha"]
        return group["lr"], rate, group["eps"], group["weight_decay"], group["momentum"]

    def _switches(self, group: Options) -> Any:
        return [bool(group[name]) for name in ("weight_decay", "momentum", "centered")]

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: list[Tensor]) -> Writes:
        lr, rate, eps, decay, momentum = rates
        weights, grad = widened(param), widened(grad)
        step = self._slot(param, "step")
        writes = [(step, step + 1)]

        def advance(name: str, value: Tensor) -> Tensor:
            writes.append((self._slot(param, name), value.to(param.dtype)))
            return value

        def averaged(name: str, sample: Tensor) -> Tensor:
            average = widened(self._slot(param, name))
            return advance(name, average + rate * (sample - average))

        if group["weight_decay"]:
            grad = grad + decay * weights
        variance = averaged("square_avg", grad * grad)
        if group["centered"]:
            mean = averaged("grad_avg", grad)
            variance = variance - mean * mean
        direction = grad / (sqrt(variance) + eps)
        if group["momentum"]:
            velocity = momentum * widened(self._slot(param, "momentum_buffer")) + direction
            direction = advance("momentum_buffer", velocity)
        return [*writes, (param, (weights - lr * direction).to(param.dtype))]
