"""Averages of a model's weights over training: stochastic weight averaging, and EMA."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tynx._engine.state import committing, no_grad
from tynx._engine.tensor import Tensor
from tynx._ops.arithmetic import where
from tynx._ops.creation import zeros
from tynx.nn._layers.normalization import _BatchNorm
from tynx.nn.module import Module
from tynx.optim.lr_scheduler import LRScheduler
from tynx.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

_Average = Callable[[Tensor, Tensor, Any], Tensor]
_InPlaceAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def get_swa_avg_fn() -> _Average:
    """An `avg_fn` that weighs every update alike."""
    return lambda average, new, count: average + (new - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> _Average:
    """An `avg_fn` for the exponential moving average."""
    if not 0 <= decay <= 1:
        raise ValueError(f"expected a decay in [0, 1], got {decay}")
    return lambda average, new, count: decay * average + (1 - decay) * new


def _in_place(function: _Average) -> _InPlaceAverage:
    @no_grad()
    def update(averages: Sequence[Tensor], news: Sequence[Tensor], count: Any) -> None:
        for average, new in zip(averages, news, strict=True):
            average.copy_(function(average, new, count))

    return update


def get_swa_multi_avg_fn() -> _InPlaceAverage:
    """`get_swa_avg_fn`, as a `multi_avg_fn`."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> _InPlaceAverage:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model, in `module`, whose parameters average the model's.

    Its buffers are copied from the model's, or with `use_buffers` averaged too.
    """

    def __init__(
        self,
        model: Module,
        device: str | None = None,
        avg_fn: _Average | None = None,
        multi_avg_fn: _InPlaceAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ValueError("AveragedModel: expected avg_fn or multi_avg_fn, got both")
        self.module = copy.deepcopy(model).to(device)
        place = next((x.device for x in self.module.parameters()), device)
        self.register_buffer("n_averaged", zeros((), dtype="int64", device=place))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take the model's present weights into the average. This can be captured."""
        own, given = ([*x.parameters(), *x.buffers()] for x in (self.module, model))
        if [x.shape for x in own] != [x.shape for x in given]:
            raise ValueError("update_parameters: expected a model like the one that is averaged")
        given = [new.detach().to(old.device) for old, new in zip(own, given, strict=True)]
        count = len(own) if self.use_buffers else len(list(self.module.parameters()))
        averages = [x.clone() for x in own[:count]]
        update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
        update(averages, given[:count], self.n_averaged)
        is_first = self.n_averaged == 0
        values = [where(is_first, new, mean) for new, mean in zip(given, averages, strict=False)]
        with committing():
            for old, value in zip(own, values + given[count:], strict=True):
                old.copy_(value)
            self.n_averaged.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: str | None = None) -> None:
    """Set batch norm's running statistics to their means over a loader's batches."""
    momenta = [(each, each.momentum) for each in model.modules() if isinstance(each, _BatchNorm)]
    if not momenta:
        return
    was_training = model.training
    try:
        for norm, _ in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for norm, momentum in momenta:
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves each rate to `swa_lr` over `anneal_epochs`, by a cosine or a line, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._expect(anneal_strategy in ("cos", "linear"), '"cos" or "linear"', anneal_strategy)
        self._expect(anneal_epochs >= 0, "anneal_epochs of 0 or more", anneal_epochs)
        rates = self._per_group("swa_lr", swa_lr)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _gap_left(self, steps: int) -> float:
        progress = min(max(steps / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        is_linear = self._anneal_strategy == "linear"
        return 1 - progress if is_linear else (1 + math.cos(math.pi * progress)) / 2

    def get_lr(self) -> list[float]:
        before, now = (self._gap_left(self._step_count - back) for back in (2, 1))
        kept = now / before if before else 0
        groups = self.optimizer.param_groups
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * kept for group in groups]
