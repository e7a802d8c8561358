"""Adam and AdamW."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._primitives.elementwise import keep_where, sqrt, widened
from tynx._primitives.optimizer import _bias_correction, adam_update
from tynx.optim._options import check_hints, expect_number
from tynx.optim.optimizer import Optimizer, Options, Writes


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient, unless decoupled."""

    _slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize}
        super().__init__(
            params, numbers | flags | {"decoupled_weight_decay": decoupled_weight_decay}
        )

    def _check(self, group: Options) -> None:
        for name in ("lr", "eps", "weight_decay"):
            expect_number(self, name, group[name])
        betas = group["betas"]
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ValueError(f"{type(self).__name__}: expected two betas, got {betas!r}")
        for index, beta in enumerate(betas):
            expect_number(self, f"betas[{index}]", beta, below=1)

    def _rates(self, group: Options) -> Sequence[float]:
        (first, second), decay = group["betas"], group["weight_decay"]
        decays = (0.0, decay) if group["decoupled_weight_decay"] else (decay, 0.0)
        return group["lr"], 1 - first, 1 - second, group["eps"], *decays

    def _unpack(self, rates: Tensor) -> Tensor:
        return rates

    def _switches(self, group: Options) -> Any:
        return group["amsgrad"]

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: Tensor) -> Writes:
        step, m, v = (self._slot(param, name) for name in ("step", "exp_avg", "exp_avg_sq"))
        if group["amsgrad"]:
            peak = self._slot(param, "max_exp_avg_sq")
            targets = [param, m, v, peak, step]
            results = _amsgrad_update(*map(widened, (param, grad, m, v, peak)), step, rates)
            return [(old, new.to(old.dtype)) for old, new in zip(targets, results, strict=True)]
        results = list(adam_update.many(param, grad, m, v, step, rates))
        return list(zip((param, m, v, step), results, strict=True))


def _amsgrad_update(*operands: Tensor) -> list[Tensor]:
    param, grad, m, v, peak, step, rates = operands
    lr, first_rate, second_rate, eps, l2, decay = (rates[index] for index in range(6))
    step = step + 1
    grad = grad + keep_where(l2 != 0, l2 * param)
    m = m + first_rate * (grad - m)
    v = v + second_rate * (grad * grad - v)
    peak = peak.maximum(v)
    spread = sqrt(peak / _bias_correction(second_rate, step)) + eps
    param = param * (1 - lr * decay) - lr / _bias_correction(first_rate, step) * m / spread
    return [param, m, v, peak, step]


class AdamW(Adam):
    """Adam with weight decay applied to the parameters (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        check_hints(self, hints)
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
        )
