"""Vectors that lie close together for the two texts of a pair."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx_onnx._commands import plots
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.data.texts import beside, input_role, settings_in
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.tasks.task import Measure, Results, Score, Task, gathered

_SHARPNESS = 20
_NEVER = -1e4
_QUERIES_AT_ONCE = 512


class Embeddings(Task):
    """Each first text learns to pick its second among the batch's, and over any third.

    Pairs that have a score learn to be ordered by it instead.
    """

    name = "embeddings"
    has_head = False

    def __init__(self, network: Network, data: Data) -> None:
        super().__init__(network, data)
        if data.texts is None or len(data.texts.columns) < 2:
            raise ValueError("expected a pair of texts in each row for embeddings; see --features")
        self._texts, self._is_scored = data.texts, data.labels is not None
        if data.labels is not None:
            self.targets = data.labels.values().astype(np.float32)
            if self.targets.shape[1] != 1 or not np.ptp(self.targets):
                raise ValueError(f"expected one score that varies, in {data.labels.source}")
        else:
            # Each text's number, so that a repeat of the right answer is not taken for a wrong one.
            numbers: dict[str, int] = {}
            rows = zip(*data.texts.columns, strict=True)
            self.targets = np.array(
                [[numbers.setdefault(x, len(numbers)) for x in r] for r in rows]
            )
        self._pooling = _pooling(network.path)

    def match(self) -> None:
        network = self.network
        if len(network.shape) not in (1, 2) or "logit" in network.output.name or network.width < 2:
            raise ValueError(
                f"expected an encoder, but {network.output.name!r} is no embedding of a text or of "
                "its tokens; choose another output with --logits"
            )

    def adapt(self, new_head: bool) -> None:
        if new_head:
            raise ValueError("--new-head: embeddings have no head")
        self.match()

    def batch(self, indices: Sequence[int]) -> list[Array]:
        return [*self._texts.apart(indices), self.targets[list(indices)]]

    def predict(self, *inputs: Tensor) -> Tensor:
        """Unit vectors, as `[sample, column, feature]`."""
        vectors = self.network(*inputs)
        if vectors.ndim == 3 and self._pooling == "cls_token":
            vectors = vectors[:, 0]
        elif vectors.ndim == 3:
            named = dict(zip(map(input_role, self.network.model.get_inputs()), inputs, strict=True))
            mask = named["mask"] if "mask" in named else named["ids"] != self._texts.pad_id
            vectors = (vectors * mask.float().unsqueeze(2)).sum(1)
        vectors = F.normalize(vectors, dim=1)
        return vectors.reshape(len(self._texts.columns), -1, vectors.shape[1]).transpose(0, 1)

    def _choices(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each first text's similarity to all the others, and where its own second stands."""
        others = output[:, 1:].transpose(0, 1).flatten(0, 1)
        numbers = target[:, 1:].transpose(0, 1).flatten()
        right = tynx.arange(target.shape[0], device=target.device)
        is_own = right.unsqueeze(1) == tynx.arange(numbers.shape[0], device=target.device)
        same_first = (target[:, :1] == target[:, 0]).float()
        also_right = same_first @ (target[:, 1:2] == numbers).float() > 0
        return (output[:, 0] @ others.T).masked_fill(also_right & ~is_own, _NEVER), right

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if not self._is_scored:
            similarities, right = self._choices(output, target)
            return F.cross_entropy(_SHARPNESS * similarities, right)
        cosines = (output[:, 0] * output[:, 1]).sum(1, keepdim=True)
        excess = (_SHARPNESS * (cosines - cosines.T)).masked_fill(target >= target.T, _NEVER)
        return F.softplus(excess.flatten().logsumexp(0))

    def curve(self) -> dict[str, Measure]:
        def accuracy(output: Tensor, target: Tensor) -> Tensor:
            similarities, right = self._choices(output, target)
            return (similarities.argmax(1) == right).float().mean()

        return {} if self._is_scored else {"batch_accuracy": accuracy}

    def score(self, results: Results) -> Score:
        vectors, targets = gathered(results)
        own = (vectors[:, 0] * vectors[:, 1]).sum(1)
        if self._is_scored:
            ranks = _ranks(own), _ranks(targets[:, 0])
            correlation = np.corrcoef(*ranks)[0, 1] if all(map(np.ptp, ranks)) else 0
            draw = partial(plots.scatter, x=targets, y=own[:, None], names=["score"], cosines=True)
            return Score({"Spearman": float(correlation)}, draw)
        numbers, firsts = np.unique(targets[:, 1:], return_index=True)
        candidates = vectors[:, 1:].reshape(-1, vectors.shape[2])[firsts]
        places, rivals = [], []
        for start in range(0, len(vectors), _QUERIES_AT_ONCE):
            part = slice(start, start + _QUERIES_AT_ONCE)
            similarities = vectors[part, 0] @ candidates.T
            for row, (first, second) in zip(similarities, targets[part, :2], strict=True):
                right = row[np.searchsorted(numbers, second)]
                wrong = row[~np.isin(numbers, targets[targets[:, 0] == first, 1])]
                # A tie counts against the model, or one that gives all texts one vector would win.
                places.append(1 + np.sum(wrong >= right))
                rivals += [wrong.max()] if wrong.size else []
        figures = {"recall@1": np.mean(np.equal(places, 1)), "MRR": np.mean(np.divide(1, places))}
        draw = partial(plots.similarities, own=own, rivals=np.array(rivals))
        return Score({name: float(value) for name, value in figures.items()}, draw)

    def summary(self) -> str:
        pooling = {"mean_tokens": "the mean over its tokens", "cls_token": "its first token"}
        how = f", as {pooling[self._pooling]}" * (len(self.network.shape) == 2)
        return f"a text's vector is {self.network.output.name!r}{how}"


def _pooling(model: str) -> str:
    """As a model from sentence-transformers states it."""
    path = beside(model, "1_Pooling/config.json")
    stated = (key for key, value in settings_in(path).items() if value is True)
    modes = [key.removeprefix("pooling_mode_") for key in stated if key.startswith("pooling_mode_")]
    if modes not in ([], ["mean_tokens"], ["cls_token"]):
        raise ValueError(f"{path}: expected pooling by the mean or the first token, got {modes}")
    return modes[0] if modes else "mean_tokens"


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Array = (counts.cumsum() - (counts - 1) / 2)[which]
    return ranks
