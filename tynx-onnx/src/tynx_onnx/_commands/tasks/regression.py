"""Numbers for each sample, which the saved model gives in the data's own units."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tynx import Tensor
from tynx_onnx._commands import plots
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.tasks.task import Measure, Results, Score, Task, gathered

_REACH = {
    "Sigmoid": (0.0, 1.0),
    "Tanh": (-1.0, 1.0),
    "Relu": (0, math.inf),
    "Softplus": (0, math.inf),
}
_MARGIN = 0.1
_SAMPLES_TO_COMPARE = 256
_FAR_FROM_STANDARD, _WELL_CORRELATED = 5, 0.95
_LARGEST_HALF = 65504


class Regression(Task):
    """Adam's steps cannot carry an output from 0 to 300,000, so a scale and a shift after it do."""

    name = "regression"
    least_steps = 1000

    def __init__(self, network: Network, data: Data) -> None:
        super().__init__(network, data)
        labels = self.labels()
        self.targets = labels.values().astype(np.float32)
        count = self.targets.shape[1]
        self.names = labels.names or [
            f"target {n + 1}" if count > 1 else "target" for n in range(count)
        ]
        self._use(np.ones(count), np.zeros(count), np.ones(count))

    def _use(self, scale: Array, shift: Array, spread: Array) -> None:
        self._units = scale, shift
        arrays = [each.astype(np.float32) for each in (scale, shift, spread)]
        self._scale, self._shift, self._spread = self.network.tensors(arrays)

    def _follow_recorded_order(self) -> None:
        names = self.network.recorded("targets")
        if sorted(names) == sorted(set(self.names)) and len(names) == len(self.names):
            self.targets = self.targets[:, [self.names.index(name) for name in names]]
            self.names = names

    def match(self) -> None:
        self.expect_row(bare=False)
        if self.network.width != len(self.names):
            raise ValueError(
                f"the model gives {self.network.width} numbers for a sample, but "
                f"{self.labels().source} has {len(self.names)}"
            )
        self._follow_recorded_order()

    def adapt(self, new_head: bool) -> None:
        self.expect_row(bare=True)
        network, count = self.network, len(self.names)
        if network.ending in ("Softmax", "LogSoftmax"):
            raise ValueError(
                f"{network.output.name!r} ends in a {network.ending}, which gives no quantity; "
                "export the model without it"
            )
        if network.output.dtype == "float16" and (top := abs(self.targets).max()) > _LARGEST_HALF:
            raise ValueError(f"the model gives float16, which cannot hold the target {top:g}")
        units = network.remove_units()
        if new_head or network.is_bare or network.width != count:
            network.give_head(self.data, count, f"{count} number{'s' * (count > 1)}")
        else:
            self._follow_recorded_order()
            if units:
                self._use(units[0], units[1], np.ones(count))

    def start(self, train: Sequence[int], batch_size: int) -> None:
        targets = self.targets[list(train)].astype(np.float64)
        spread = np.where(np.ptp(targets, 0) > 0, targets.std(0), 1)
        some = train[:: -(-len(train) // _SAMPLES_TO_COMPARE)]
        given, wanted = (x.astype(np.float64) for x in gathered(self.results(some, batch_size)))
        old_scale, old_shift = self._units
        # A model that already follows the targets in their units keeps its scale.
        varies_alike = (given.std(0) > spread / 2) & ((given - wanted).std(0) < spread)
        together = ((given - given.mean(0)) * (wanted - wanted.mean(0))).mean(0)
        knows = varies_alike | (together > _WELL_CORRELATED * given.std(0) * wanted.std(0))
        if not knows.any() and self._standardises_features(train):
            given = gathered(self.results(some, batch_size))[0].astype(np.float64)
        bias = (wanted - given).mean(0)
        kept = old_scale, old_shift + np.where(abs(bias) > spread / 2, bias, 0)
        fitted = self._fitted_units((given - old_shift) / old_scale, targets, spread)
        if self.network.ending in _REACH:
            low, high = (end * old_scale + old_shift for end in _REACH[self.network.ending])
            reaches = (targets.min(0) >= low) & (targets.max(0) <= high)
            varies_alike = reaches & (
                varies_alike | (spread > old_scale / 10) & (spread < old_scale)
            )
            kept = self._units
        scale, shift = (np.where(varies_alike, *pair) for pair in zip(kept, fitted, strict=True))
        self._use(scale, shift, spread)

    def _standardises_features(self, train: Sequence[int]) -> bool:
        """A model that must learn anew cannot do it from square metres beside counts of rooms."""
        if not self.network.takes_plain_features:
            return False
        features = self.data.rows(train)[0].astype(np.float64)
        mean, spread = features.mean(0), np.where(np.ptp(features, 0) > 0, features.std(0), 1)
        if max(abs(mean).max(), spread.max(), 1 / spread.max()) < _FAR_FROM_STANDARD:
            return False
        self.network.standardise_features(mean, spread)
        return True

    def _fitted_units(self, raw: Array, targets: Array, spread: Array) -> tuple[Array, Array]:
        """The scale and the shift that take the model's own outputs to the targets."""
        if self.network.ending in _REACH:
            low, high = _REACH[self.network.ending]
            if high == math.inf:
                return spread, targets.min(0) - _MARGIN * spread
            scale = np.maximum(np.ptp(targets, 0), spread) / ((high - low) * (1 - 2 * _MARGIN))
            return scale, targets.min(0) - scale * (low + _MARGIN * (high - low))
        if self.network.normalises_batches:  # Its stored statistics are about to change.
            return spread, targets.mean(0)
        scale = spread / np.maximum(raw.std(0), 1)
        return scale, targets.mean(0) - scale * raw.mean(0)

    def predict(self, *inputs: Tensor) -> Tensor:
        output: Tensor = self.network(*inputs)
        return output.reshape(output.shape[0], -1) * self._scale + self._shift

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return ((output - target) / self._spread).square().mean()

    def curve(self) -> dict[str, Measure]:
        return {"MAE": lambda output, target: (output - target).abs().mean()}

    def score(self, results: Results) -> Score:
        given, wanted = (each.astype(np.float64) for each in gathered(results))
        squares, variance = np.square(given - wanted).mean(0), wanted.var(0)
        figures = {"RMSE": math.sqrt(squares.mean()), "MAE": float(abs(given - wanted).mean())}
        if variance.all():
            figures["R2"] = float(np.mean(1 - squares / variance))
        return Score(figures, partial(plots.scatter, x=wanted, y=given, names=self.names))

    def summary(self) -> str:
        ranges = zip(self.names, self.targets.min(0), self.targets.max(0), strict=True)
        return "predicting " + ", ".join(f"{name} ({a:g} to {b:g})" for name, a, b in ranges)

    def finish(self) -> dict[str, str | None]:
        scale, shift = self._units
        if (scale != 1).any() or shift.any():
            self.network.add_units(scale, shift)
        return {"labels": None, "targets": json.dumps(self.names)}
