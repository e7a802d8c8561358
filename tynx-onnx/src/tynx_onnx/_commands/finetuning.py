"""`tynx finetune`."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import statistics
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tynx
from tynx import Trainer, optim
from tynx.extend import files
from tynx.utils.data import DataLoader
from tynx_onnx._commands import curves
from tynx_onnx._commands.classifier import Classifier
from tynx_onnx._commands.labelled import Labelled, file_digest, read_labelled
from tynx_onnx._commands.running import is_same_file, prepare
from tynx_onnx._commands.text import shown
from tynx_onnx._reading.write import _data_files

_LARGE_MODEL = 1_000_000
_HEAD_ALONE_RATE, _SMALL_MODEL_RATE, _NEW_RATE = 1e-2, 3e-3, 2e-3
_SHARE, _SHARE_WITH_BATCH_NORM = 0.004, 0.02
_WARM_UP = 0.1
_CLASSES_SHOWN = 12
_RUN_FILES = ("last.safetensors", "best.safetensors", "log.csv", "run.json")
# The options that a resumed run must share with the one that it continues.
_DEFINING = (
    "seed freeze lora rank new_head logits batch_size lr weight_decay validation label image_size "
    "mean std"
)


def finetune(arguments: argparse.Namespace) -> int:
    output = Path(arguments.output)
    plot = Path(arguments.plot or output.with_name(f"{output.stem}.curves.svg"))
    _check_destinations(arguments, output, plot)
    run = _Run(output.with_name(f"{output.name}.run"))

    def note(text: object) -> None:
        if not arguments.quiet:
            print(shown(" ".join(str(text).split())), file=sys.stderr)

    prepare(arguments)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        classifier = Classifier(arguments, note)
    data = read_labelled(arguments, classifier.model.get_inputs())
    if len(data.classes) < 2:
        raise ValueError(f"expected 2 classes or more, but every label is {data.classes[0]!r}")
    train, held = _split(data.labels, arguments.validation, arguments.seed)
    classifier.fit_classes(data, arguments.new_head)
    classifier.choose_parameters(arguments)
    for message in {str(warning.message) for warning in caught if arguments.lora is None}:
        note(f"{message.partition('; see')[0]}; --lora adapts quantised weights")
    for line in _summary(classifier, data, len(train), len(held)):
        note(line)

    settings = {name: getattr(arguments, name) for name in _DEFINING.split()}
    settings |= {"model": file_digest(Path(arguments.model)), "data": data.fingerprint}
    if run.begin(settings, arguments):
        note(f"resuming the run in {run.folder}")
    try:
        history = _train(arguments, classifier, data, train, held, run.folder)
        classifier.save(arguments.output, data)
        curves.save(plot, history)
    except KeyboardInterrupt:
        advice = "the same command resumes" if run.has_checkpoint else "no epoch had finished"
        print(f"\ntynx: interrupted; {advice}", file=sys.stderr)
        return 130
    finally:
        if not run.has_checkpoint:
            run.clear()
    run.clear()
    side = "val_" if held else ""
    print(
        f"{'validation' if held else 'training'} accuracy {history[-1][f'{side}accuracy']:.1%}, "
        f"loss {history[-1][f'{side}loss']:.4f}; wrote {output} and {plot}"
    )
    return 0


def _check_destinations(arguments: argparse.Namespace, output: Path, plot: Path) -> None:
    model = Path(arguments.model)
    weights = [model.parent / name for name in _data_files(model)]
    for path in (output, plot):
        files.destination(path)
        if any(is_same_file(path, source) for source in (arguments.data, *weights)):
            raise ValueError(f"{str(path)!r} is an input of this command; write to another file")
    if is_same_file(output, model) and not arguments.overwrite:
        raise ValueError(f"{str(output)!r} is the model itself; pass --overwrite to replace it")
    if is_same_file(plot, model) or is_same_file(plot, output):
        raise ValueError(f"--plot: {str(plot)!r} is a model; write to another file")
    curves.check_format(plot)


class _Run:
    """The folder that holds a run's checkpoints until it has finished."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / _RUN_FILES[0]).exists()

    def begin(self, settings: dict[str, Any], arguments: argparse.Namespace) -> bool:
        """Whether there is a run to resume."""
        record = self.folder / "run.json"
        if self.has_checkpoint and not arguments.restart:
            try:
                stored = json.loads(record.read_bytes())["settings"]
            except (OSError, ValueError, LookupError, TypeError):
                stored = {}
            if changed := [name for name in settings if stored.get(name) != settings[name]]:
                raise ValueError(
                    f"{self.folder} holds an interrupted run with another {changed[0]}; repeat its "
                    "command to resume it, or pass --restart to discard it"
                )
            return True
        if arguments.resume:
            raise FileNotFoundError(f"--resume: {self.folder} holds no interrupted run")
        self.clear()
        self.folder.mkdir(exist_ok=True)
        with files.replacing(record) as stream:
            stream.write(json.dumps({"format": 1, "settings": settings}, indent=2).encode())
        return False

    def clear(self) -> None:
        for name in _RUN_FILES if self.folder.is_dir() else ():
            (self.folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is absent, or holds something of the user's.
            self.folder.rmdir()


def _split(labels: Any, share: float, seed: int) -> tuple[list[int], list[int]]:
    """The same share of each class is held out, but never a class's last sample."""
    order = np.random.default_rng(seed).permutation(len(labels))
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels) if share else ():
        members = order[labels[order] == label]
        held[members[: min(max(round(len(members) * share), 1), len(members) - 1)]] = True
    if share and not held.any():
        raise ValueError(
            "each class has one sample, so none can be held out; are the labels right?"
        )
    return np.flatnonzero(~held).tolist(), np.flatnonzero(held).tolist()


def _summary(classifier: Classifier, data: Labelled, train: int, held: int) -> list[str]:
    sizes = [(p.numel(), p.requires_grad) for p in classifier.parameters()]
    training = sum(n for n, trains in sizes if trains)
    classes = ", ".join(data.classes[:_CLASSES_SHOWN]) + ", ..." * (
        len(data.classes) > _CLASSES_SHOWN
    )
    return [
        f"{train} samples to train on and {held} held out",
        f"{len(data.classes)} classes, in this order: {classes}",
        *([f"images: {data.preprocessing}"] if data.preprocessing else []),
        f"{training:,} of {sum(n for n, _ in sizes):,} weights train",
    ]


def _train(
    arguments: argparse.Namespace,
    classifier: Classifier,
    data: Labelled,
    train: list[int],
    held: list[int],
    folder: Path,
) -> list[dict[str, float]]:
    def collate(indices: Sequence[int]) -> list[tynx.Tensor]:
        arrays = *data.rows(indices), data.labels[list(indices)]
        return [tynx.from_numpy(array, device=classifier.model.backend) for array in arrays]

    size = classifier.batch or arguments.batch_size
    # Batch norm has no statistics over one sample.
    lone_last = size > 1 and len(train) > size and len(train) % size == 1
    batches: Any = DataLoader(train, size, shuffle=True, collate_fn=collate, drop_last=lone_last)
    validation: Any = DataLoader(held, size, collate_fn=collate) if held else None

    optimizer = optim.AdamW(_groups(classifier, arguments.lr), weight_decay=arguments.weight_decay)
    steps = len(batches) * arguments.epochs

    def rise_and_fall(step: int) -> float:
        rise = min((step + 1) / (_WARM_UP * steps), 1)
        return rise * (1 + math.cos(math.pi * min(step / steps, 1))) / 2

    trainer = Trainer(
        classifier,
        optimizer,
        tynx.nn.functional.cross_entropy,
        metrics=["accuracy"],
        scheduler=optim.lr_scheduler.LambdaLR(optimizer, rise_and_fall),
        scheduler_interval="step",
        directory=folder,
        progress=not arguments.quiet,
    )
    return trainer.fit(batches, validation, epochs=arguments.epochs, resume=True)


def _groups(classifier: Classifier, rate: float | None) -> list[dict[str, Any]]:
    trained = [p for p in classifier.parameters() if p.requires_grad]
    old_rate, new_rate = (rate, rate) if rate else _default_rates(classifier, trained)
    new = set(map(id, classifier.new_parameters))
    groups: dict[float, list[tynx.Tensor]] = {}
    for parameter in trained:
        groups.setdefault(new_rate if id(parameter) in new else old_rate, []).append(parameter)
    return [{"params": parameters, "lr": lr} for lr, parameters in groups.items()]


def _default_rates(classifier: Classifier, trained: Sequence[tynx.Tensor]) -> tuple[float, float]:
    """For pretrained parameters, and for those that start from nothing."""
    matrices = [p.detach() for p in trained if p.ndim > 1]
    if len(matrices) <= 1:
        return _HEAD_ALONE_RATE, _HEAD_ALONE_RATE
    if sum(p.numel() for p in classifier.parameters()) < _LARGE_MODEL:
        return _SMALL_MODEL_RATE, _SMALL_MODEL_RATE
    # Adam's steps have the size of the rate, whatever the weights' own, which varies tenfold
    # between models. Batch norm that is learning makes larger steps safe.
    size = statistics.median(math.sqrt(float((x * x).mean())) for x in matrices)
    return size * (_SHARE_WITH_BATCH_NORM if classifier.normalises_batches else _SHARE), _NEW_RATE
