"""Adagrad and Adadelta."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._primitives.elementwise import sqrt, widened
from tynx.optim._options import check_hints, expect_number
from tynx.optim.optimizer import Optimizer, Options, Writes


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011). `eps` is added after the square root."""

    _slots = ("sum",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        numbers = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        start = {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, numbers | start | {"maximize": maximize})

    def _check(self, group: Options) -> None:
        for name in ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value"):
            expect_number(self, name, group[name])

    def _rates(self, group: Options) -> Sequence[float]:
        return group["lr"], group["lr_decay"], group["eps"], group["weight_decay"]

    def _switches(self, group: Options) -> Any:
        return bool(group["weight_decay"])

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: list[Tensor]) -> Writes:
        lr, slowing, eps, decay = rates
        step = self._slot(param, "step")
        squares = self._slot(param, "sum", group["initial_accumulator_value"])
        weights, grad = widened(param), widened(grad)
        if group["weight_decay"]:
            grad = grad + decay * weights
        total = widened(squares) + grad * grad
        weights = weights - lr / (1 + step * slowing) * grad / (sqrt(total) + eps)
        return [(step, step + 1), (squares, total.to(param)), (param, weights.to(param))]


class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012)."""

    _slots = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        numbers = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, numbers | {"maximize": maximize})

    def _check(self, group: Options) -> None:
        for name in ("lr", "rho", "eps", "weight_decay"):
            expect_number(self, name, group[name])
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: expected rho in [0, 1], got {group['rho']}")

    def _rates(self, group: Options) -> Sequence[float]:
        return group["lr"], 1 - group["rho"], group["eps"], group["weight_decay"]

    def _switches(self, group: Options) -> Any:
        return bool(group["weight_decay"])

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: list[Tensor]) -> Writes:
        lr, rate, eps, decay = rates
        step, *slots = (self._slot(param, name) for name in ("step", *self._slots))
        weights, grad, squares, moves = map(widened, (param, grad, *slots))
        if group["weight_decay"]:
            grad = grad + decay * weights
        squares = squares + rate * (grad * grad - squares)
        move = sqrt(moves + eps) / sqrt(squares + eps) * grad
        results = weights - lr * move, squares, moves + rate * (move * move - moves)
        pairs = zip((param, *slots), results, strict=True)
        return [(step, step + 1), *((old, new.to(old)) for old, new in pairs)]
