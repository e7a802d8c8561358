"""Adam and AdamW."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._primitives.optimizer import adam_update
from tynx.optim._optimizer import Optimizer, Writes


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient."""

    _decouples_decay = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _rates(self, group: Mapping[str, Any]) -> Sequence[float]:
        (first, second), decay = group["betas"], group["weight_decay"]
        decays = (0.0, decay) if self._decouples_decay else (decay, 0.0)
        return group["lr"], 1 - first, 1 - second, group["eps"], *decays

    def _update(
        self, param: Tensor, grad: Tensor, group: Mapping[str, Any], rates: Tensor
    ) -> Writes:
        m, v = self._slot(param, "exp_avg"), self._slot(param, "exp_avg_sq")
        step = self._slot(param, "step", scalar=True)
        results = adam_update.many(param, grad, m, v, step, rates)
        return list(zip((param, m, v, step), results, strict=True))


class AdamW(Adam):
    """Adam with weight decay applied to the parameters (Loshchilov and Hutter, 2019)."""

    _decouples_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
