"""`tynx finetune`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from tynx.extend import files
from tynx_onnx._commands import curves, language_tuning, training
from tynx_onnx._commands.arguments.data import DATA_OPTIONS
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.running import is_same_file, prepare
from tynx_onnx._commands.runs import Run, file_digest, notes
from tynx_onnx._commands.tasks import describe, open_task
from tynx_onnx._commands.tasks.task import Task
from tynx_onnx._language.folder import is_language_folder
from tynx_onnx._reading.write import _data_files

_BATCH_SIZE, _HELD_OUT = 32, 0.2
# The options that a resumed run must share with the one that it continues.
_DEFINING = (
    *("seed", "freeze", "lora", "rank", "new_head", "logits", "batch_size", "lr", "weight_decay"),
    *("validation", "quantized", *DATA_OPTIONS),
)


def finetune(arguments: argparse.Namespace) -> int:
    if is_language_folder(arguments.model):
        return language_tuning.finetune(arguments)
    arguments.batch_size = arguments.batch_size or _BATCH_SIZE
    arguments.validation = _HELD_OUT if arguments.validation is None else arguments.validation
    output = Path(arguments.output)
    plot = Path(arguments.plot or output.with_name(f"{output.stem}.curves.svg"))
    _check_destinations(arguments, output, plot)
    prepare(arguments)
    run, note = Run(output), notes(arguments)
    interrupted = run.interrupted(arguments)
    predates_tasks = bool(interrupted and "task" not in interrupted)
    task = _adapted(arguments, predates_tasks)
    train, held = training.split(task, arguments.validation, arguments.seed)
    for line in (*describe(task), *_sizes(task.network, len(train), len(held))):
        note(line)

    settings = {name: getattr(arguments, name) for name in _DEFINING}
    settings |= {"model": file_digest(Path(arguments.model)), "data": task.data.fingerprint}
    settings["task"] = None if predates_tasks and task.name == "classification" else task.name
    if run.begin(settings, arguments):
        note(f"resuming the run in {run.folder}")
    side = "validation" if held else "training"
    with run.kept_if_unfinished():
        before = task.score(task.results(held or train, arguments.batch_size))
        note(f"before: {side} {before}")
        task.start(train, arguments.batch_size)
        history = training.fit(arguments, task, train, held, run.folder)
        task.network.merge_adapters()
        after = task.score(task.results(held or train, arguments.batch_size))
        facts = {"task": task.name, "preprocessing": task.data.preprocessing, **task.finish()}
        if task.data.columns and task.data.texts is None:
            facts["features"] = json.dumps(task.data.columns)
        task.network.save(arguments.output, facts)
        if task.data.texts is not None:
            task.data.texts.keep_beside(output)
        curves.save(plot, history)
    loss = history[-1]["val_loss" if held else "loss"]
    print(f"{side} {after}, loss {loss:.4f}; before: {before}; wrote {output} and {plot}")
    return 0


def _adapted(arguments: argparse.Namespace, predates_tasks: bool) -> Task:
    """A run that recorded no task trained classes, and never with a single output."""
    network = Network(arguments, notes(arguments), arguments.quantized or "freeze")
    if arguments.quantized != "train":
        network.let_gradients_pass()
    task = open_task(
        arguments, network, arguments.task or "classification" * predates_tasks or None
    )
    task.adapt(arguments.new_head or (predates_tasks and network.width == 1))
    network.choose_parameters(arguments, task.has_head)
    advice = "; --quantized train trains quantised weights, and --lora adapts them"
    for obstacle in network.obstacles if arguments.lora is None else ():
        network.note(obstacle + advice * (arguments.quantized != "train"))
    return task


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


def _sizes(network: Network, train: int, held: int) -> list[str]:
    sizes = [(p.numel(), p.requires_grad) for p in network.parameters()]
    learning = sum(n for n, trains in sizes if trains)
    return [
        f"{train} samples to train on and {held} held out",
        f"{learning:,} of {sum(n for n, _ in sizes):,} weights train",
    ]
