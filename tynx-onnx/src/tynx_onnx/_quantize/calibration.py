"""Runs the float model on the calibration data, and gathers what the other steps need of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tynx import Tensor
from tynx_onnx._ir.errors import located
from tynx_onnx._quantize.draft import Array, Draft
from tynx_onnx._quantize.layers import Weight
from tynx_onnx._quantize.moments import Moments, moment_bytes
from tynx_onnx._quantize.ranges import Grid, Histogram

Feed: TypeAlias = Mapping[str, Any]
Progress: TypeAlias = Callable[[str, int, int], None]
"""Told of a stage, how many of its steps are done, and how many it has."""

_MOMENT_BYTES_AT_ONCE = 1 << 30


def own_feeds(calibration: Iterable[Feed] | Feed) -> list[Feed]:
    """The feeds in memory, since they are read several times and a loader may reuse its arrays."""
    expected = "expected calibration data as dicts of arrays by input name"
    if isinstance(calibration, str | np.ndarray | Tensor) or not isinstance(calibration, Iterable):
        raise TypeError(f"{expected}, got {type(calibration).__name__}")
    feeds: list[Feed] = []
    for feed in [calibration] if isinstance(calibration, Mapping) else calibration:
        if not isinstance(feed, Mapping):
            raise TypeError(f"{expected}, but item {len(feeds)} is a {type(feed).__name__}")
        feeds.append({name: _own(value) for name, value in feed.items()})
        for name, value in feeds[-1].items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
                raise ValueError(f"calibration feed {len(feeds) - 1}: input {name!r} holds NaN")
    if not feeds:
        raise ValueError("expected calibration data, got no feeds; was an iterator used up?")
    return feeds


def is_blank(feeds: list[Feed]) -> bool:
    """Whether these are placeholders, from which no range can be learnt."""
    return not any(np.count_nonzero(value) for feed in feeds for value in feed.values())


def _own(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.detach().numpy()
    return np.asarray(value).copy() if hasattr(value, "__array__") else value


class Calibration:
    def __init__(
        self, draft: Draft, feeds: list[Feed], backend: str | None, progress: Progress
    ) -> None:
        self.draft, self.feeds, self.backend, self.progress = draft, feeds, backend, progress

    def observe(self, names: Iterable[str], stage: str) -> Iterator[dict[str, Array]]:
        """These tensors' values, for each feed in turn."""
        session = self.draft.session(self.backend, list(dict.fromkeys(names)))
        for index, feed in enumerate(self.feeds):
            try:
                results = session.run(None, feed)
            except (ValueError, TypeError, IndexError, RuntimeError) as error:
                raise located(error, f"calibration feed {index}") from error
            yield dict(zip(session.outputs, results, strict=True))
            self.progress(stage, index + 1, len(self.feeds))

    def check(self) -> None:
        """Refuse data that the model cannot run."""
        for _ in self.observe((), "checking the data"):
            pass

    def grids(self, names: Iterable[str]) -> dict[str, Grid | None]:
        histograms = {name: Histogram() for name in names}
        for values in self.observe(histograms, "measuring ranges"):
            for name, histogram in histograms.items():
                histogram.add(values[name])
        return {name: histogram.grid() for name, histogram in histograms.items()}

    def moments(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Moments]]:
        """A large model takes several passes, each for as many weights as memory allows."""
        batches: list[list[Weight]] = []
        room = 0
        for weight in weights:
            if moment_bytes(weight) > room:
                batches.append([])
                room = _MOMENT_BYTES_AT_ONCE
            batches[-1].append(weight)
            room -= moment_bytes(weight)
        for batch in batches:
            yield from self._moments_in_one_pass(batch)

    def _moments_in_one_pass(self, weights: list[Weight]) -> Iterator[tuple[Weight, Moments]]:
        # Products of one input, as a query's, a key's and a value's are, share their moments.
        keys = {
            weight: tuple(x.input for x in weight.observable)
            if weight.kind == "product"
            else weight
            for weight in weights
        }
        owners = {key: weight for weight, key in keys.items()}
        moments = {key: Moments(weight, len(self.feeds)) for key, weight in owners.items()}
        layers = [(key, layer) for key, weight in owners.items() for layer in weight.observable]
        for values in self.observe((layer.input for _, layer in layers), "measuring inputs"):
            for key, layer in layers:
                moments[key].add(layer.node, values[layer.input])
        for weight, key in keys.items():
            moments[key].settle()
            yield weight, moments[key]
