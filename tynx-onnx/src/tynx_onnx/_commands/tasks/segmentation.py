"""A class for each pixel."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx_onnx._commands import plots
from tynx_onnx._commands.data.masks import IGNORED
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.tasks import numbering
from tynx_onnx._commands.tasks.classification import as_classes
from tynx_onnx._commands.tasks.task import Measure, Results, Score, Task
from tynx_onnx._commands.text import shape_text

_IMAGES_DRAWN = 6


class Segmentation(Task):
    name = "segmentation"

    def __init__(self, network: Network, data: Data) -> None:
        super().__init__(network, data)
        if data.masks is None:
            raise ValueError(
                "expected masks for segmentation: the folders images and masks, or an .npz whose "
                "labels have the shape [samples, height, width]"
            )
        shape = network.shape
        if len(shape) not in (2, 3) or sorted(shape)[-2] == 1:
            raise ValueError(
                f"the data has masks, but {network.output.name!r} has the shape "
                f"{shape_text(['batch', *shape])} and no score for each pixel; choose another "
                "output with --logits, or pass --task classification if they are two classes"
            )
        self._masks, self.classes = data.masks, data.masks.classes
        self._positions = np.arange(len(self.classes))
        self._axis = _class_axis(shape, data.masks.size)
        self._outputs = 1 if len(shape) == 2 else shape[self._axis]

    def match(self) -> None:
        count = max(self._outputs, 2)
        self.classes, self._positions = numbering.to_evaluate(self.network, self.classes, count)

    def adapt(self, new_head: bool) -> None:
        if len(self.classes) < 2:
            raise ValueError(f"expected 2 classes or more, but the masks have only {self.classes}")
        kept = numbering.to_keep(self.network, self.classes, max(self._outputs, 2))
        if kept is None or new_head:
            count = len(self.classes)
            outputs = 1 if (count, self._outputs) == (2, 1) else count
            self.network.give_head(self.data, outputs, f"{count} classes", self._axis)
        else:
            self.classes, self._positions = kept

    def batch(self, indices: Sequence[int]) -> list[Array]:
        masks = self._masks.take(indices)
        numbered = np.where(masks == IGNORED, IGNORED, self._positions[masks.clip(0)])
        return [*self.data.rows(indices), numbered]

    def predict(self, *inputs: Tensor) -> Tensor:
        scores = self.network(*inputs)
        scores = scores.unsqueeze(1) if scores.ndim == 3 else scores.movedim(self._axis + 1, 1)
        logits = self.network.logits(scores)
        if tuple(logits.shape[2:]) != self._masks.size:
            logits = F.interpolate(logits, self._masks.size, mode="bilinear")
        return as_classes(logits)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Dice, and cross-entropy in which a class weighs only a little more for more pixels.

        By its pixels, a small object is lost in the background. With equal weights, it swells.
        """
        classes = tynx.arange(output.shape[1], device=target.device).reshape(-1, 1, 1)
        true = (target.unsqueeze(1) == classes).float()
        logs = output.log_softmax(1)
        said = logs.exp() * (target != IGNORED).float().unsqueeze(1)
        dice = (2 * (said * true).sum((0, 2, 3)) + 1) / ((said + true).sum((0, 2, 3)) + 1)
        pixels = true.sum((0, 2, 3))
        entropies = -(logs * true).sum((0, 2, 3)) / pixels.clamp(min=1) ** 0.75
        return 1 - dice.mean() + entropies.sum() / (pixels**0.25).sum().clamp(min=1)

    def curve(self) -> dict[str, Measure]:
        def accuracy(output: Tensor, target: Tensor) -> Tensor:
            labelled = (target != IGNORED).float().sum().clamp(min=1)
            return (output.argmax(1) == target).float().sum() / labelled

        return {"pixel_accuracy": accuracy}

    def score(self, results: Results) -> Score:
        count = len(self.classes)
        both, either = np.zeros(count), np.zeros(count)
        for output, target in results:
            guesses, true = output.argmax(1)[target != IGNORED], target[target != IGNORED]
            both += np.bincount(true[guesses == true], minlength=count)
            either += np.bincount(np.r_[true, guesses[guesses != true]], minlength=count)
        if not either.any():
            raise ValueError("expected labelled pixels, but these masks have none")
        pixels = (either.sum() + both.sum()) / 2
        iou = np.mean(both[either > 0] / either[either > 0])
        return Score({"mIoU": float(iou), "pixel accuracy": float(both.sum() / pixels)}, self._draw)

    def _draw(self, figure: Any) -> None:
        indices = np.linspace(
            0, self.data.count - 1, min(self.data.count, _IMAGES_DRAWN), dtype=int
        )
        ((output, target),) = self.results(indices.tolist(), _IMAGES_DRAWN)
        images = self.data.rows(indices.tolist())[0]
        plots.masks(figure, images, target, output.argmax(1), self.classes)

    def summary(self) -> str:
        return f"{len(self.classes)} classes of pixels: {numbering.listed(self.classes)}"

    def finish(self) -> dict[str, str | None]:
        return {"labels": json.dumps(self.classes)}


def _class_axis(shape: Sequence[int], size: tuple[int, int]) -> int:
    """0 or 2: the one that leaves the other two in the masks' proportions."""
    if len(shape) == 2:
        return 0
    first, last = (abs(math.log(h * size[1] / (w * size[0]))) for h, w in (shape[1:], shape[:2]))
    return 2 if last < first else 0
