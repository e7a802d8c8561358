"""RAdam."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._primitives.elementwise import keep_where, sqrt, where, widened
from tynx._primitives.optimizer import _bias_correction
from tynx.optim._adam import Adam
from tynx.optim.optimizer import Options, Writes


class RAdam(Adam):
    """Adam that uses momentum alone until it knows the variance well (Liu and others, 2020)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        flags: dict[str, Any] = {"decoupled_weight_decay": decoupled_weight_decay, **hints}
        super().__init__(params, lr, betas, eps, weight_decay, maximize=maximize, **flags)

    def _update(self, param: Tensor, grad: Tensor, group: Options, rates: Tensor) -> Writes:
        lr, first_rate, second_rate, eps, l2, decay = (rates[index] for index in range(6))
        slots = [self._slot(param, name) for name in ("exp_avg", "exp_avg_sq", "step")]
        weights, grad, m, v, step = map(widened, (param, grad, *slots))
        step = step + 1
        grad = grad + keep_where(l2 != 0, l2 * weights)
        m = m + first_rate * (grad - m)
        v = v + second_rate * (grad * grad - v)
        # How many gradients the variance in effect averages: now, and in the limit.
        seen, most = _bias_correction(second_rate, step), 2 / second_rate - 1
        span = most - 2 * step * (1 - seen) / seen
        trust = sqrt((span - 4) * (span - 2) * most / ((most - 4) * (most - 2) * span))
        move = lr * m / _bias_correction(first_rate, step)
        move = where(span > 5, move * trust * sqrt(seen) / (sqrt(v) + eps), move)
        results = weights * (1 - lr * decay) - move, m, v, step
        return [(old, new.to(old)) for old, new in zip((param, *slots), results, strict=True)]
