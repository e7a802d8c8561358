"""The loop over epochs: steps, validation, early stopping and checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import tynx
from tynx import Tensor, _random, nn
from tynx._files import PathLike
from tynx._saving.checkpoints import load_checkpoint, save_checkpoint
from tynx._saving.container import CheckpointError
from tynx._trainer import batches, logs
from tynx.distributed import _collectives, _group
from tynx.optim import Optimizer
from tynx.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from tynx.utils.data import Dataset
from tynx.utils.tensorboard import SummaryWriter

Metric = Callable[[Any, Any], Tensor]
Record = dict[str, float]

_METRICS: dict[str, Metric] = {"accuracy": batches.accuracy}
_ADVICE = "check the data, or lower the learning rate"
_LAST, _BEST = "last.safetensors", "best.safetensors"


class Trainer:
    """Trains a model with captured steps, and reports the means of `loss` and `metrics`.

    - `loss` and each metric take `(output, target)` and give the batch's mean. "accuracy" is
      built in.
    - A batch is `(*inputs, target)` or `({name: input}, target)`. For any other, pass
      `forward(model, batch)`, which gives `(output, target)`.
    - `scheduler` steps after each "epoch" or "step", as `scheduler_interval` says.
    - `monitor` names the figure that picks the best epoch, stops training after `patience` epochs
      without a better one, and feeds ReduceLROnPlateau. It defaults to "val_loss", or "loss"
      without validation. `mode` defaults to "min" for a loss and "max" for accuracy.
    - `directory` gets `last.safetensors`, `best.safetensors`, `log.csv` and, with `tensorboard`, an
      event file.

    After `tynx.distributed.init_process_group`, the ranks divide the data and average gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Metric,
        *,
        metrics: Mapping[str, Metric] | Sequence[str] = (),
        scheduler: LRScheduler | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        max_grad_norm: float | None = None,
        forward: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        directory: PathLike | None = None,
        tensorboard: bool = False,
        progress: bool = True,
        compile: bool = True,
    ) -> None:
        plateau = isinstance(scheduler, ReduceLROnPlateau)
        if scheduler_interval not in (intervals := ("epoch",) if plateau else ("epoch", "step")):
            raise ValueError(
                f"Trainer: expected an interval in {intervals}, got {scheduler_interval!r}"
            )
        if mode is None and not (monitor or "loss").endswith(("loss", "accuracy")):
            raise ValueError(f'Trainer: expected the mode "min" or "max" for {monitor!r}, got None')
        if mode not in (None, "min", "max"):
            raise ValueError(f'Trainer: expected the mode "min" or "max", got {mode!r}')
        if patience is not None and patience < 1:
            raise ValueError(f"Trainer: expected a patience of 1 or more, got {patience}")
        if tensorboard and directory is None:
            raise ValueError("Trainer: tensorboard=True needs a directory")
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.history: list[Record] = []
        """Each epoch's figures: epoch, step, lr, loss, the metrics, and their `val_` twins."""
        self._measures = {"loss": loss, **_named_metrics(metrics)}
        self._forward, self._max_grad_norm = forward or batches.predict, max_grad_norm
        self._per_step = scheduler_interval == "step"
        self._monitor, self._patience = monitor, patience
        self._maximises = mode == "max" if mode else (monitor or "").endswith("accuracy")
        self._directory = None if directory is None else Path(directory)
        self._tensorboard, self._progress = tensorboard, progress
        self._best_state: dict[str, Tensor] | None = None
        wrap: Any = tynx.compile if compile else lambda function: function
        self._compiled = {
            each.__name__: wrap(each)
            for each in (self._measure, self._backward, self._update, self._whole_step)
        }

    # One batch

    def _measure(self, batch: Any) -> list[Tensor]:
        output, target = self._forward(self.model, batch)
        figures = [measure(output, target) for measure in self._measures.values()]
        for name, figure in zip(self._measures, figures, strict=True):
            if not isinstance(figure, Tensor) or figure.numel() != 1:
                got = (
                    f"shape {figure.shape}" if isinstance(figure, Tensor) else type(figure).__name__
                )
                raise TypeError(
                    f"Trainer: expected {name} to give a tensor of one value, got {got}"
                )
        return figures

    def _backward(self, batch: Any) -> list[Tensor]:
        self.optimizer.zero_grad()
        figures = self._measure(batch)
        figures[0].backward()
        return [figure.detach() for figure in figures]

    def _update(self) -> None:
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._trained(), self._max_grad_norm)
        self.optimizer.step()

    def _whole_step(self, batch: Any) -> list[Tensor]:
        figures = self._backward(batch)
        self._update()
        return figures

    def _trained(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def _step(self, batch: Any) -> Any:
        if _group.get_world_size() == 1:
            figures = self._compiled["_whole_step"](batch)
        else:
            figures = self._compiled["_backward"](batch)
            _collectives.average_gradients(self._trained())
            self._compiled["_update"]()
        if self.scheduler is not None and self._per_step:
            self.scheduler.step()
        return figures

    # One pass over the data

    def _means(
        self, data: Iterable[Any], run: Callable[[Any], Any], progress: logs.Progress | None = None
    ) -> tuple[Record, int]:
        """Each figure's mean over all the ranks' samples, and the number of this rank's batches."""
        device = self._trained()[0].device
        sums, samples, count = [0.0] * len(self._measures), 0, 0
        for count, batch in enumerate(data, 1):
            batch = batches.placed(batch, device)
            values, size = [float(figure) for figure in run(batch)], batches.size_of(batch) or 1
            sums = [total + value * size for total, value in zip(sums, values, strict=True)]
            samples += size
            if progress is not None:
                if not math.isfinite(values[0]):
                    raise FloatingPointError(
                        f"Trainer: the loss is {values[0]} at batch {count} of epoch "
                        f"{len(self.history) + 1}; {_ADVICE}"
                    )
                progress.update(count, sums[0] / samples)
        everyone = _group.gather_objects("the end of a pass over the data", [*sums, samples])
        *sums, weight = [float(sum(column)) for column in zip(*everyone, strict=True)]
        if not weight:
            raise ValueError(
                "Trainer: expected batches, got none; is the data smaller than one batch with "
                "drop_last, or an iterator that is used up?"
            )
        return {name: x / weight for name, x in zip(self._measures, sums, strict=True)}, count

    def evaluate(self, data: Iterable[Any]) -> Record:
        """The loss and the metrics over some batches, in evaluation mode."""
        _expect_batches(data)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with tynx.no_grad():
                return self._means(batches.evaluation_share(data), self._compiled["_measure"])[0]
        finally:
            for module, mode in modes:
                module.training = mode

    def _epoch(self, train: Any, validation: Any, epochs: int) -> Record:
        number = len(self.history) + 1
        share = batches.training_share(train, number - 1)
        shown = self._progress and _group.get_rank() == 0
        progress = logs.Progress(shown, f"epoch {number}/{epochs}", _length(share))
        rate = self.optimizer.param_groups[0].get("lr", math.nan)
        self.model.train()
        means, count = self._means(share, self._step, progress)
        # The last step can ruin the weights with a loss that was still finite.
        if any(param.detach().isnan().any() for param in self._trained()):
            raise FloatingPointError(f"Trainer: a parameter is NaN after epoch {number}; {_ADVICE}")
        _collectives.broadcast_buffers(self.model)
        steps = count + (self.history[-1]["step"] if self.history else 0)
        record = {"epoch": number, "step": steps, "lr": float(rate), **means}
        if validation is not None:
            record |= {f"val_{name}": x for name, x in self.evaluate(validation).items()}
        progress.finish(record)
        return record

    # The run

    def _monitored(self, record: Record) -> str:
        return self._monitor or ("val_loss" if "val_loss" in record else "loss")

    @property
    def best(self) -> Record | None:
        """The first of the best epochs in `history`."""
        name = self._monitored(self.history[-1]) if self.history else ""
        scored = [row for row in self.history if not math.isnan(row.get(name, math.nan))]
        return (max if self._maximises else min)(scored, key=lambda row: row[name], default=None)

    def _has_stalled(self) -> bool:
        best = self.best
        waited = len(self.history) - (best["epoch"] if best else 0)
        return self._patience is not None and waited >= self._patience

    def fit(
        self,
        train: Iterable[Any],
        validation: Iterable[Any] | None = None,
        *,
        epochs: int = 1,
        resume: bool = False,
        restore_best: bool = False,
        on_epoch_end: Callable[[Record], object] | None = None,
    ) -> list[Record]:
        """Train until `history` has `epochs` epochs or the patience runs out, and return `history`.

        `resume` goes on from the directory's last checkpoint, if there is one; without it, a
        directory that holds another run is refused. `restore_best` ends with the best weights.
        """
        _expect_batches(train)
        _expect_batches(validation)
        names = [*self._measures, *(f"val_{n}" for n in self._measures if validation is not None)]
        if self._monitor not in (None, *names):
            raise ValueError(f"Trainer: expected to monitor one of {names}, got {self._monitor!r}")
        self._begin(train, resume)
        leads = _group.get_rank() == 0
        board = SummaryWriter(self._directory) if self._tensorboard and leads else None
        while len(self.history) < epochs and not self._has_stalled():
            record = self._epoch(train, validation, epochs)
            self.history.append(record)
            if isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step(record[self._monitored(record)])
            elif self.scheduler is not None and not self._per_step:
                self.scheduler.step()
            if self.best is record:
                state = self.model.state_dict() if restore_best else {}
                self._best_state = {name: x.clone() for name, x in state.items()} or None
            self._save(train, record)
            if board is not None:
                for name in ("lr", *names):
                    board.add_scalar(name, record[name], int(record["step"]))
            if on_epoch_end is not None:
                on_epoch_end(record)
        if restore_best and self.best is not None:
            self._restore_best()
        return self.history

    def _begin(self, train: Any, resume: bool) -> None:
        if self._directory is None and resume:
            raise ValueError("Trainer: resume=True needs a directory")
        if self._directory is not None:
            self._directory.mkdir(parents=True, exist_ok=True)
            found = _group.gather_objects("the start of fit", (self._directory / _LAST).exists())
            if resume and found[0]:
                self._resume(self._directory / _LAST, train)
            elif found[0] and not self.history:
                raise FileExistsError(
                    f"{self._directory} holds another run; pass resume=True, or a new directory"
                )
        if not self.history:
            batches.separate_random_streams()
        _collectives.broadcast_parameters(self.model)

    def _resume(self, path: Path, train: Any) -> None:
        extra = load_checkpoint(path, self.model, self.optimizer, self.scheduler)
        if not isinstance(extra, dict) or "history" not in extra:
            raise CheckpointError(f"cannot resume from {str(path)!r}: a Trainer did not write it")
        self.history, self._best_state = extra["history"], None
        if len(extra["random"]) != _group.get_world_size():
            batches.separate_random_streams()
        else:
            states = extra["random"][_group.get_rank()]
            for generator, state in zip(_generators(train), states, strict=False):
                generator.set_state(tynx.from_numpy(state))

    def _save(self, train: Any, record: Record) -> None:
        if self._directory is None:
            return
        states = [generator.get_state().numpy() for generator in _generators(train)]
        extra = {"history": self.history, "random": _group.gather_objects("a checkpoint", states)}
        if _group.get_rank() == 0:
            logs.write_csv(self._directory / "log.csv", self.history)
            # Until the last one is written, a resumed run repeats this epoch.
            for name in [_BEST, _LAST] if self.best is record else [_LAST]:
                parts = self.model, self.optimizer, self.scheduler
                save_checkpoint(self._directory / name, *parts, extra=extra)
        _collectives.barrier()

    def _restore_best(self) -> None:
        if self._best_state is not None:
            self.model.load_state_dict(self._best_state)
        elif self._directory is not None:
            load_checkpoint(self._directory / _BEST, self.model, random_state=False)
        elif self.best is not self.history[-1]:
            raise RuntimeError(
                "Trainer: the best epoch was not kept; pass restore_best to every fit"
            )


def _named_metrics(metrics: Mapping[str, Metric] | Sequence[str]) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        if taken := sorted({"epoch", "step", "lr", "loss"} & metrics.keys()):
            raise ValueError(f"Trainer: the names {taken} are taken; choose others for metrics")
        return dict(metrics)
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if any(name not in _METRICS for name in names):
        raise ValueError(
            f"Trainer: expected metrics among {list(_METRICS)} or a dict of functions, got {names}"
        )
    return {name: _METRICS[name] for name in names}


def _expect_batches(data: Any) -> None:
    if isinstance(data, Dataset):
        raise TypeError(f"Trainer: expected batches, got a {type(data).__name__}; use a DataLoader")


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None


def _generators(train: Any) -> list[tynx.Generator]:
    """The streams that training draws from: the default one, and any that the loader has."""
    sampler = getattr(getattr(train, "batch_sampler", None), "sampler", None)
    own = [getattr(owner, "generator", None) for owner in (train, sampler)]
    return [_random.default_generator, *(x for x in own if isinstance(x, tynx.Generator))]
