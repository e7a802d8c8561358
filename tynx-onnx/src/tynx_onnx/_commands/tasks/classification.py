"""One class for each sample."""

from __future__ import annotations

import json
from functools import partial

import numpy as np

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx_onnx._commands import plots
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.tasks import numbering
from tynx_onnx._commands.tasks.task import Measure, Results, Score, Task, gathered


def as_classes(logits: Tensor) -> Tensor:
    """A lone logit on axis 1 scores the second of two classes against the first."""
    return tynx.cat([tynx.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


class Classification(Task):
    name = "classification"

    def __init__(self, network: Network, data: Data) -> None:
        super().__init__(network, data)
        self.classes, self.targets = self.labels().classes()
        self.strata = self.targets
        if data.texts is None:
            self.least_steps = 0

    def _number(self, found: numbering.Numbering) -> None:
        self.classes, self.targets = found.names, found.positions[self.targets]

    def match(self) -> None:
        self.expect_row(bare=False)
        self._number(numbering.to_evaluate(self.network, self.classes, max(self.network.width, 2)))

    def adapt(self, new_head: bool) -> None:
        if len(self.classes) < 2:
            raise ValueError(f"expected 2 classes or more, but every label is {self.classes[0]!r}")
        self.expect_row(bare=True)
        network = self.network
        network.remove_units()
        kept = numbering.to_keep(network, self.classes, max(network.width, 2))
        if kept is None or new_head or network.is_bare:
            network.give_head(self.data, len(self.classes), f"{len(self.classes)} classes")
        else:
            self._number(kept)

    def predict(self, *inputs: Tensor) -> Tensor:
        scores = self.network(*inputs)
        return as_classes(self.network.logits(scores.reshape(scores.shape[0], -1)))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(output, target)

    def curve(self) -> dict[str, Measure]:
        return {"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()}

    def score(self, results: Results) -> Score:
        guesses, targets = gathered((output.argmax(1), target) for output, target in results)
        draw = partial(plots.confusion, targets=targets, guesses=guesses, names=self.classes)
        return Score({"accuracy": float(np.mean(guesses == targets))}, draw)

    def summary(self) -> str:
        return f"{len(self.classes)} classes, in this order: {numbering.listed(self.classes)}"

    def finish(self) -> dict[str, str | None]:
        return {"labels": json.dumps(self.classes)}
