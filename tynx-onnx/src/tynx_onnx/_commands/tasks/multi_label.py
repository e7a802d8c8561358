"""Any number of classes for each sample."""

from __future__ import annotations

import json
from functools import partial

import numpy as np

from tynx import Tensor
from tynx.nn import functional as F
from tynx_onnx._commands import plots
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.tasks import numbering
from tynx_onnx._commands.tasks.task import Measure, Results, Score, Task, gathered


class MultiLabel(Task):
    name = "multi-label"

    def __init__(self, network: Network, data: Data) -> None:
        super().__init__(network, data)
        self.classes, self.targets = self.labels().sets()
        if not self.classes:
            raise ValueError(f"expected some classes, but {self.labels().source} names none")
        if network.ending in ("Softmax", "LogSoftmax"):
            raise ValueError(
                f"{network.output.name!r} ends in a {network.ending}, which picks one class and "
                "cannot give several; export the model without it"
            )

    def _number(self, found: numbering.Numbering) -> None:
        targets = np.zeros((self.data.count, len(found.names)), np.float32)
        targets[:, found.positions] = self.targets
        self.classes, self.targets = found.names, targets

    def match(self) -> None:
        self.expect_row(bare=False)
        self._number(numbering.to_evaluate(self.network, self.classes, self.network.width))

    def adapt(self, new_head: bool) -> None:
        self.expect_row(bare=True)
        network = self.network
        network.remove_units()
        kept = numbering.to_keep(network, self.classes, network.width)
        if kept is None or new_head or network.is_bare:
            network.give_head(self.data, len(self.classes), f"{len(self.classes)} labels")
        else:
            self._number(kept)

    def predict(self, *inputs: Tensor) -> Tensor:
        scores = self.network(*inputs)
        return self.network.logits(scores.reshape(scores.shape[0], -1))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(output, target)

    def curve(self) -> dict[str, Measure]:
        return {"label_accuracy": lambda out, target: ((out > 0) == (target > 0)).float().mean()}

    def score(self, results: Results) -> Score:
        said, true = gathered((output > 0, target > 0) for output, target in results)
        cases = said & true, ~said & true, said & ~true, ~said & ~true
        counts = np.stack([case.sum(0) for case in cases], 1)
        agreed, judged = 2 * counts[:, 0], counts[:, :3] @ [2, 1, 1]
        met = judged > 0  # A class that is neither there nor guessed has no F1.
        figures = {
            "F1": agreed.sum() / judged.sum() if met.any() else 1,
            "macro F1": np.mean(agreed[met] / judged[met]) if met.any() else 1,
            "exact match": (said == true).all(1).mean(),
        }
        draw = partial(plots.label_outcomes, counts=counts, names=self.classes)
        return Score({name: float(value) for name, value in figures.items()}, draw)

    def summary(self) -> str:
        return f"{len(self.classes)} labels, in this order: {numbering.listed(self.classes)}"

    def finish(self) -> dict[str, str | None]:
        return {"labels": json.dumps(self.classes)}
