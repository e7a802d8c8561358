"""`tynx finetune`, for a language model's folder."""

from __future__ import annotations

import argparse
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tynx
from tynx import Tensor, Trainer, lora, nn, optim
from tynx.extend import files
from tynx.utils.data import DataLoader
from tynx_onnx._commands import curves
from tynx_onnx._commands.running import is_same_file, prepare
from tynx_onnx._commands.runs import Run, file_digest, notes, warm_cosine
from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._language.examples import Example, Reader
from tynx_onnx._language.folder import Folder
from tynx_onnx._language.loss import AnswerLoss
from tynx_onnx._language.model import LanguageModel
from tynx_onnx._language.text import Tokenizer
from tynx_onnx._reading.write import _data_files
from tynx_onnx._training.model import Model

_BATCH_SIZE, _RATE = 4, 1e-3
_FEWEST_STEPS, _FEWEST_EPOCHS = 48, 3
_HELD_OUT, _FEWEST_TO_HOLD_OUT = 0.05, 200
# The options that a resumed run must share with the one that it continues.
_DEFINING = "seed lora rank batch_size lr weight_decay validation max_length encoding"
_FOR_OTHER_MODELS = (
    "freeze new_head logits task quantized label features image_size mean std tokenizer"
)


def finetune(arguments: argparse.Namespace) -> int:
    for name in _FOR_OTHER_MODELS.split():
        if getattr(arguments, name, None) not in (None, False, "freeze"):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to a language model")
    note, folder, data = notes(arguments), Folder(arguments.model), Path(arguments.data)
    output = Path(arguments.output)
    run = Run(output)
    plot = Path(arguments.plot or run.folder.with_suffix(".curves.svg"))
    _check_destinations(arguments, folder, output, plot)
    reader = Reader(Tokenizer(folder), folder.context_length, arguments.max_length)
    train, held = _split(reader.read(data, arguments.encoding), arguments)

    prepare(arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "some weights of .* cannot be trained")
        model = LanguageModel(arguments.model, trainable="auto", backend=arguments.backend)
    assert isinstance(model.model, Model)
    merges = _adapt(model.model, model._network(False).wiring.vocabulary, arguments)
    adapters = nn.ParameterList([each for each in model.parameters() if each.requires_grad])
    note(f"{len(train)} examples to train on and {len(held)} held out")
    learned, tokens = sum(sum(e.learned) for e in train), sum(len(e.tokens) for e in train)
    note(f"the loss is on {learned:,} of their {tokens:,} tokens")
    note(f"{sum(each.numel() for each in adapters):,} weights train, in adapters")

    weights = [folder.model_file.with_name(name) for name in sorted(_data_files(folder.model_file))]
    settings = {name: getattr(arguments, name) for name in _DEFINING.split()}
    settings |= {"model": list(map(file_digest, [folder.model_file, *weights]))}
    if run.begin(settings | {"data": file_digest(data)}, arguments):
        note(f"resuming the run in {run.folder}")
    with run.kept_if_unfinished():
        history = _train(model, adapters, train, held, arguments, run.folder)
        if merges:
            lora.merge(model.model)
        model.save(output)
        curves.save(plot, history)
    side, loss = ("validation", "val_loss") if held else ("training", "loss")
    print(f"{side} loss {history[-1][loss]:.4f}; wrote {output} and {plot}")
    return 0


def _check_destinations(
    arguments: argparse.Namespace, folder: Folder, output: Path, plot: Path
) -> None:
    if output.suffix == ".onnx" or (output.exists() and not output.is_dir()):
        raise NotADirectoryError(f"expected a folder to write to, got the file {str(output)!r}")
    if not output.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(output)!r}: the folder above it does not exist")
    if is_same_file(output, folder.path) and not arguments.overwrite:
        raise ValueError(f"{str(output)!r} is the model itself; pass --overwrite to replace it")
    curves.check_format(plot)
    if not is_same_file(plot.parent, output):
        files.destination(plot)


def _split(
    examples: list[Example], arguments: argparse.Namespace
) -> tuple[list[Example], list[Example]]:
    """A few examples are all wanted: each may be the only one to state its fact."""
    share = arguments.validation
    if share is None:
        share = _HELD_OUT if len(examples) >= _FEWEST_TO_HOLD_OUT else 0
    count = min(math.ceil(len(examples) * share), len(examples) - 1)
    order = np.random.default_rng(arguments.seed).permutation(len(examples))
    return [examples[i] for i in order[count:]], [examples[i] for i in order[:count]]


def _adapt(model: Model, vocabulary: int | None, arguments: argparse.Namespace) -> bool:
    """Leave only adapters to train. Returns whether they can be merged at no cost in size."""
    names = [name for name, _ in model.named_parameters() if name.endswith(("lora_A", "lora_B"))]
    if names:  # An earlier tuning left them.
        model.freeze().unfreeze(names)
        return False
    targets = model._lora_host().targets()
    heads = [name for name, target in targets.items() if target.out_features == vocabulary]
    chosen = arguments.lora or [name for name in targets if name not in heads[-1:]]
    adapted = lora.add(model, chosen, rank=arguments.rank, alpha=2 * arguments.rank)
    return all(model._imported.stored[targets[name].alias].dtype in FLOATS for name in adapted)


@dataclass
class _Batch:
    examples: Sequence[Example]


def _train(
    model: LanguageModel,
    adapters: nn.ParameterList,
    train: list[Example],
    held: list[Example],
    arguments: argparse.Namespace,
    folder: Path,
) -> list[dict[str, float]]:
    def collate(examples: Sequence[Example]) -> tuple[Tensor, _Batch]:
        # The Trainer weighs a batch's loss by the length of its first tensor.
        return tynx.zeros(sum(sum(example.learned) for example in examples)), _Batch(examples)

    loss = AnswerLoss(model)

    def forward(_: nn.Module, batch: Any) -> tuple[Tensor, None]:
        # The gradients are taken part by part, which leaves nothing for the Trainer's backward.
        return tynx.tensor(loss(batch[1].examples), requires_grad=True), None

    size = arguments.batch_size or _BATCH_SIZE
    batches: Any = DataLoader(train, size, shuffle=True, collate_fn=collate)
    validation: Any = DataLoader(held, size, collate_fn=collate) if held else None
    epochs = arguments.epochs or max(math.ceil(_FEWEST_STEPS / len(batches)), _FEWEST_EPOCHS)
    rate = arguments.lr or _RATE
    optimizer = optim.AdamW(adapters.parameters(), rate, weight_decay=arguments.weight_decay)
    trainer = Trainer(
        adapters,
        optimizer,
        lambda mean, _: mean,
        forward=forward,
        scheduler=warm_cosine(optimizer, len(batches) * epochs),
        scheduler_interval="step",
        max_grad_norm=1.0,
        directory=folder,
        progress=not arguments.quiet,
        compile=False,
    )
    return trainer.fit(batches, validation, epochs=epochs, resume=True)
