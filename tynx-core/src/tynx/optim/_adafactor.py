"""Adafactor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tynx._engine.tensor import Shape, Tensor
from tynx._ops.dtype_limits import finfo
from tynx._primitives.elementwise import sqrt, widened
from tynx.optim._options import check_hints, expect_number
from tynx.optim.optimizer import Optimizer, Options, Writes


def _root_mean_square(x: Tensor) -> Tensor:
    return sqrt((x * x).mean())


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018), in PyTorch's form: `lr` caps the relative step.

    For a matrix it keeps one row and one column of squared gradients, and no momentum.
    """

    _slots = ("row_var", "col_var", "variance")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        numbers = {"lr": lr, "beta2_decay": beta2_decay, "d": d, "weight_decay": weight_decay}
        super().__init__(params, numbers | {"eps": eps, "maximize": maximize})

    def _check(self, group: Options) -> None:
        eps = group["eps"]
        if not isinstance(eps, Sequence) or len(eps) != 2:
            raise ValueError(f"Adafactor: expected a pair for eps, got {eps!r}")
        for name, value in (("eps[0]", eps[0] or 0), ("eps[1]", eps[1])):
            expect_number(self, name, value)
        for name in ("lr", "d", "weight_decay"):
            expect_number(self, name, group[name])
        if group["beta2_decay"] > 0 or group["d"] < 1:
            raise ValueError(
                "Adafactor: expected a beta2_decay of 0 or less and a d of 1 or more, got "
                f"{group['beta2_decay']} and {group['d']}"
            )

    def _slot_shape(self, param: Tensor, name: str) -> Shape:
        if name == "row_var":
            return (*param.shape[:-1], 1)
        return (*param.shape[:-2], 1, *param.shape[-1:]) if name == "col_var" else param.shape

    def _rates(self, group: Options) -> Sequence[float]:
        return group["lr"], group["beta2_decay"], group["eps"][1], group["d"], group["weight_decay"]

    def _switches(self, group: Options) -> Any:
        return group["eps"][0], bool(group["weight_decay"])

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: list[Tensor]) -> Writes:
        lr, forgetting, least_scale, clip, decay = rates
        eps = finfo(param.dtype).eps if group["eps"][0] is None else group["eps"][0]
        weights, grad = widened(param), widened(grad)
        counter = self._slot(param, "step")
        step = counter + 1
        writes = [(counter, step)]

        def averaged(name: str, sample: Tensor) -> Tensor:
            slot = self._slot(param, name)
            average = widened(slot) + step**forgetting * (sample - widened(slot))
            writes.append((slot, average.to(slot)))
            return average

        squares = grad * grad
        if param.ndim > 1:
            rows = averaged("row_var", squares.mean(-1, keepdim=True))
            columns = averaged("col_var", squares.mean(-2, keepdim=True))
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=eps)
        else:
            variance = averaged("variance", squares)
        update = grad / sqrt(variance.clamp(min=eps * eps))
        size = _root_mean_square(weights).maximum(least_scale) * lr.minimum(1 / sqrt(step))
        size = size / (_root_mean_square(update) / clip).clamp(min=1)
        if group["weight_decay"]:
            weights = weights * (1 - lr * decay)
        return [*writes, (param, (weights - size * update).to(param))]
