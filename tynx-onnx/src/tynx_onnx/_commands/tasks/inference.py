"""The task that a model and some data leave no doubt about."""

from __future__ import annotations

import numpy as np

from tynx_onnx._commands.data.labels import Labels
from tynx_onnx._commands.data.samples import Data
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.network import Network

_FEW_CLASSES = 20


class _Doubt(ValueError):
    def __init__(self, cause: str, *tasks: str) -> None:
        super().__init__(f"{cause}; pass {' or '.join(f'--task {task}' for task in tasks)}")
        self.tasks = tasks


def infer(network: Network, data: Data) -> str:
    """A doubt is settled by the task that the model was last tuned for, and else raised."""
    recorded = network.metadata.get("task")
    try:
        task = _plain_task(network, data)
    except _Doubt as doubt:
        if recorded in doubt.tasks and (network.width > 1 or _has_two_labels(data)):
            return str(recorded)
        raise ValueError(str(doubt)) from None
    if (task, recorded) == ("classification", "regression"):
        raise ValueError("the model was tuned as a regressor; pass --task to say what it is to be")
    return "multi-label" if (task, recorded) == ("classification", "multi-label") else task


def _has_two_labels(data: Data) -> bool:
    labels = data.labels
    return labels is not None and len(np.unique(labels.words or labels.values())) <= 2


def _plain_task(network: Network, data: Data) -> str:
    labels, is_pair = data.labels, data.texts is not None and len(data.texts.columns) > 1
    if data.masks is not None:
        return "segmentation"
    if labels is None:
        if not is_pair:
            raise ValueError(
                "expected labels, or pairs of texts, but the data has neither; see --label"
            )
        return "embeddings"
    if labels.numbers is not None and is_pair and network.is_bare:
        cause = f"{labels.source} may say how alike a pair is, or be what a new head is to predict"
        raise _Doubt(cause, "embeddings", "classification", "regression")
    if labels.numbers is not None and labels.numbers.shape[1] > 1:
        return _for_rows(network, labels, labels.numbers.shape[1])
    if network.width == 1:
        return _for_one_output(network, data, labels)
    if labels.numbers is None:
        return "multi-label" if labels.are_lists else "classification"
    return _for_numbers(network, labels.numbers[:, 0], labels.source)


def _for_rows(network: Network, labels: Labels, count: int) -> str:
    if network.is_bare or network.width == count or (labels.are_flags and network.width > 1):
        flags = "classification" if labels.are_one_hot else "multi-label"
        return flags if labels.are_flags else "regression"
    cause = f"{labels.source} has {count} numbers for a sample, but the model gives {network.width}"
    raise _Doubt(cause, *["classification", "multi-label"] * labels.are_flags, "regression")


def _for_one_output(network: Network, data: Data, labels: Labels) -> str:
    numbers = labels.numbers
    if numbers is not None and (not _has_two_labels(data) or (numbers % 1).any()):
        return "regression"
    if network.ending == "Sigmoid" and _has_two_labels(data):
        return "classification"
    if numbers is None:
        if not labels.are_lists:
            labels.check_spelling()
        cause = f"the model has one output, as a regressor does, but {labels.source} names classes"
        raise _Doubt(cause, "multi-label" if labels.are_lists else "classification")
    cause = f"the model has one output, and {labels.source} may be two classes or a quantity"
    raise _Doubt(cause, "classification", "regression")


def _for_numbers(network: Network, values: Array, source: str) -> str:
    fractions = values[values % 1 != 0]
    if fractions.size and network.is_bare:
        return "regression"
    if fractions.size:
        raise _Doubt(
            f"the model has {network.width} outputs, so expected classes as labels, but {source} "
            f"has the number {fractions[0]:g} (see --label)",
            "regression",
        )
    distinct, counts = np.unique(values, return_counts=True)
    has_gaps = np.ptp(distinct) >= len(distinct)
    fits_head = not network.is_bare and len(distinct) <= network.width > distinct[-1]
    is_rare = network.is_bare or np.mean(counts == 1) > 0.2
    if len(distinct) > _FEW_CLASSES and has_gaps and is_rare and not fits_head:
        cause = f"{source} has {len(distinct)} whole numbers, which may be classes or a quantity"
        raise _Doubt(cause, "classification", "regression")
    return "classification"
