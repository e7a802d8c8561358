"""What `finetune` and `evaluate` need of a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

import tynx
from tynx import Tensor
from tynx_onnx._commands.data.labels import Labels
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.text import shape_text

Results: TypeAlias = Iterable[tuple[Array, Array]]
"""What `predict` gave for each batch, and its targets."""
Measure: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_PLAIN = {"RMSE": ".6g", "MAE": ".6g", "R2": ".3f", "MRR": ".3f", "Spearman": ".3f"}


class Score(NamedTuple):
    figures: dict[str, float]
    """The task's own metric comes first."""
    draw: Callable[[Any], None]
    """Takes a matplotlib figure."""

    def __str__(self) -> str:
        return ", ".join(f"{k} {v:{_PLAIN.get(k, '.1%')}}" for k, v in self.figures.items())


class Task(ABC):
    """Making one reads the labels. Then `match` readies it to evaluate, or `adapt` to train."""

    name: ClassVar[str]
    has_head: ClassVar[bool] = True
    least_steps = 300
    """What a small model gets, if no number of epochs is asked for."""

    def __init__(self, network: Network, data: Data) -> None:
        self.network, self.data = network, data
        self.targets: Array = np.zeros(data.count)
        self.strata: Array | None = None
        """Each sample's class, where the same share of each is to be held out."""

    @abstractmethod
    def match(self) -> None:
        """Read the labels as the model means its outputs, or refuse the model."""

    @abstractmethod
    def adapt(self, new_head: bool) -> None:
        """Give the model a new head if it needs one, or if `new_head` asks."""

    def start(self, train: Sequence[int], batch_size: int) -> None:  # noqa: B027
        """Called between the first score and the first step."""

    def finish(self) -> dict[str, str | None]:
        """Called before the model is saved. Gives its metadata."""
        return {}

    def batch(self, indices: Sequence[int]) -> list[Array]:
        """The model's inputs, and last the targets."""
        return [*self.data.rows(indices), self.targets[list(indices)]]

    @abstractmethod
    def predict(self, *inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor: ...

    @abstractmethod
    def curve(self) -> dict[str, Measure]:
        """A figure that is a mean over batches, to show beside the loss as training goes."""

    @abstractmethod
    def score(self, results: Results) -> Score: ...

    @abstractmethod
    def summary(self) -> str: ...

    def results(self, indices: Sequence[int], batch_size: int) -> Iterator[tuple[Array, Array]]:
        self.network.eval()
        for start in range(0, len(indices), batch_size):
            *inputs, target = self.batch(indices[start : start + batch_size])
            with tynx.no_grad():
                output = self.predict(*self.network.tensors(inputs)).numpy()
            if np.isnan(output).any():
                raise FloatingPointError(
                    f"the model gives NaN for the samples from {indices[start]}"
                )
            yield output, target

    def labels(self) -> Labels:
        if self.data.labels is None:
            got = "masks" if self.data.masks else "none; see --label"
            raise ValueError(f"expected a label for each sample for {self.name}, got {got}")
        return self.data.labels

    def expect_row(self, *, bare: bool) -> None:
        """Refuse a model that gives more than a row of numbers for a sample."""
        network = self.network
        if network.is_bare and not bare:
            raise ValueError(
                f"the model is an encoder with no head for {self.name}; `tynx finetune` adds one"
            )
        if not network.is_bare and network.width != max(network.shape, default=1):
            advice = "--logits picks another output"
            advice += ", and segmentation needs masks" * (len(network.shape) == 3)
            raise ValueError(
                f"expected a row of scores for each sample, but {network.output.name!r} has the "
                f"shape {shape_text(['batch', *network.shape])}; {advice}"
            )


def gathered(results: Results) -> tuple[Array, Array]:
    outputs, targets = zip(*results, strict=True)
    return np.concatenate(outputs), np.concatenate(targets)
