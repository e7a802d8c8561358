"""How `finetune` trains: the split, the epochs, the learning rates and the loop."""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tynx
from tynx import Trainer, optim
from tynx.utils.data import DataLoader
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.runs import warm_cosine
from tynx_onnx._commands.tasks.task import Task

_LARGE_MODEL = 1_000_000
_HEAD_ALONE_RATE, _SMALL_MODEL_RATE, _NEW_RATE = 1e-2, 3e-3, 2e-3
_SHARE, _SHARE_WITH_BATCH_NORM = 0.004, 0.02
_USUAL_EPOCHS, _MOST_EPOCHS = 5, 100


def split(task: Task, share: float, seed: int) -> tuple[list[int], list[int]]:
    """The same share of each class is held out, but never a class's last sample."""
    strata = np.zeros(task.data.count) if task.strata is None else task.strata
    order = np.random.default_rng(seed).permutation(len(strata))
    held = np.zeros(len(strata), bool)
    for label in np.unique(strata) if share else ():
        members = order[strata[order] == label]
        held[members[: min(max(round(len(members) * share), 1), len(members) - 1)]] = True
    if share and not held.any():
        subject = "the data" if task.strata is None else "each class"
        raise ValueError(
            f"{subject} has one sample, so none can be held out; are the labels right?"
        )
    return np.flatnonzero(~held).tolist(), np.flatnonzero(held).tolist()


def fit(
    arguments: argparse.Namespace, task: Task, train: list[int], held: list[int], folder: Path
) -> list[dict[str, float]]:
    network = task.network

    def collate(indices: Sequence[int]) -> list[tynx.Tensor]:
        return network.tensors(task.batch(indices))

    size = network.batch if network.batch and task.has_head else arguments.batch_size
    # Batch norm has no statistics over one sample.
    lone_last = size > 1 and len(train) > size and len(train) % size == 1
    batches: Any = DataLoader(train, size, shuffle=True, collate_fn=collate, drop_last=lone_last)
    validation: Any = DataLoader(held, size, collate_fn=collate) if held else None
    enough = math.ceil(task.least_steps / len(batches)) if _is_small(network) else 0
    epochs = arguments.epochs or min(max(enough, _USUAL_EPOCHS), _MOST_EPOCHS)

    optimizer = optim.AdamW(_groups(network, arguments.lr), weight_decay=arguments.weight_decay)
    trainer = Trainer(
        network,
        optimizer,
        task.loss,
        metrics=task.curve(),
        forward=lambda _, batch: (task.predict(*batch[:-1]), batch[-1]),
        scheduler=warm_cosine(optimizer, len(batches) * epochs),
        scheduler_interval="step",
        directory=folder,
        progress=not arguments.quiet,
    )
    return trainer.fit(batches, validation, epochs=epochs, resume=True)


def _is_small(network: Network) -> bool:
    return sum(p.numel() for p in network.parameters()) < _LARGE_MODEL


def _groups(network: Network, rate: float | None) -> list[dict[str, Any]]:
    trained = [p for p in network.parameters() if p.requires_grad]
    old_rate, new_rate = (rate, rate) if rate else _default_rates(network, trained)
    new = set(map(id, network.new_parameters))
    groups: dict[float, list[tynx.Tensor]] = {}
    for parameter in trained:
        groups.setdefault(new_rate if id(parameter) in new else old_rate, []).append(parameter)
    return [{"params": parameters, "lr": lr} for lr, parameters in groups.items()]


def _default_rates(network: Network, trained: Sequence[tynx.Tensor]) -> tuple[float, float]:
    """For pretrained parameters, and for those that start from nothing."""
    matrices = [p.detach() for p in trained if p.ndim > 1]
    if len(matrices) <= 1:
        return _HEAD_ALONE_RATE, _HEAD_ALONE_RATE
    if _is_small(network):
        return _SMALL_MODEL_RATE, _SMALL_MODEL_RATE
    # Adam's steps have the size of the rate, whatever the weights' own, which varies tenfold
    # between models. Batch norm that is learning makes larger steps safe.
    size = statistics.median(math.sqrt(float((x * x).mean())) for x in matrices)
    return size * (_SHARE_WITH_BATCH_NORM if network.normalises_batches else _SHARE), _NEW_RATE
