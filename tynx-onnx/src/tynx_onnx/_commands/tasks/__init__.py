"""What a model can be tuned for and measured on: a module for each task, behind `Task`."""

from __future__ import annotations

import argparse

from tynx_onnx._commands.data import read_data
from tynx_onnx._commands.data.samples import Wanted
from tynx_onnx._commands.network import Network
from tynx_onnx._commands.tasks.classification import Classification
from tynx_onnx._commands.tasks.embeddings import Embeddings
from tynx_onnx._commands.tasks.inference import infer
from tynx_onnx._commands.tasks.multi_label import MultiLabel
from tynx_onnx._commands.tasks.numbering import listed
from tynx_onnx._commands.tasks.regression import Regression
from tynx_onnx._commands.tasks.segmentation import Segmentation
from tynx_onnx._commands.tasks.task import Task

_TASKS: tuple[type[Task], ...] = Classification, MultiLabel, Regression, Embeddings, Segmentation


def open_task(arguments: argparse.Namespace, network: Network, name: str | None) -> Task:
    """Read the data, for the task of this name or else the one that it is plainly for."""
    wanted = Wanted(network.model.get_inputs(), network.output, name, network.recorded("features"))
    data = read_data(arguments, wanted)
    network.meet(data)
    name = name or infer(network, data)
    return next(task for task in _TASKS if task.name == name)(network, data)


def describe(task: Task) -> list[str]:
    data = task.data
    sources = [
        f"samples from the columns {listed(data.columns)}" if data.columns else "",
        f"labels from {data.labels.source}" if data.labels else "",
    ]
    steps = f"{'texts' if data.texts else 'images'}: {data.preprocessing}"
    return [
        "; ".join(filter(None, [f"task: {task.name}", *sources])),
        task.summary(),
        *[steps] * bool(data.preprocessing),
    ]
