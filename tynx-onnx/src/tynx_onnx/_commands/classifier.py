"""An imported model made ready to learn some classes."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

import tynx
from tynx import Tensor, lora, nn
from tynx_onnx._commands.labelled import Labelled, fixed_batch
from tynx_onnx._commands.text import shape_text
from tynx_onnx._editing.dequantise import dequantise_products
from tynx_onnx._editing.head import _find_head
from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._training.model import Model, _constant

Note = Callable[[str], None]

_KEEPING_VALUES = ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze")
_TINY = 1e-30


class Classifier(nn.Module):
    """Gives float32 logits of shape `[batch, classes]`, whatever follows the model's last layer."""

    def __init__(self, arguments: argparse.Namespace, note: Note) -> None:
        super().__init__()
        self._note = note
        self.model = _loaded(arguments, note)
        self.batch = fixed_batch(self.model.get_inputs()[0])
        """The only batch size that the model takes, if it has one."""
        scores = (info.name for info in self.model.get_outputs() if info.dtype in FLOATS)
        self._output = arguments.logits or next(scores, self.model.outputs[0])
        if self._output not in self.model.outputs:
            raise ValueError(unknown_name("output", self._output, self.model.outputs))
        producers = Editor(self.model._imported.proto).producers
        last = producers.get(self._output)
        while last is not None and last.op_type in _KEEPING_VALUES:
            last = producers.get(last.input[0])
        self._ending = "" if last is None else last.op_type
        self._keeps_statistics = arguments.freeze is not None or arguments.lora is not None
        self.new_parameters: list[nn.Parameter] = []

    @property
    def normalises_batches(self) -> bool:
        nodes = self.model._imported.graph.walk()
        return not self._keeps_statistics and any(n.op_type == "BatchNormalization" for n in nodes)

    def train(self, mode: bool = True) -> Self:
        # Frozen layers must not change through their batch-norm statistics either.
        return super().train(mode and not self._keeps_statistics)

    def forward(self, *inputs: Tensor) -> Tensor:
        count = inputs[0].shape[0]
        if self.batch is not None and count < self.batch:
            rows = tynx.arange(self.batch, device=inputs[0].device) % count
            inputs = tuple(each[rows] for each in inputs)
        result = self.model(*inputs)
        scores: Tensor = result[self._output] if isinstance(result, dict) else result
        scores = scores[:count].float()
        if scores.ndim < 1 or scores.numel() != count * max(scores.shape[1:], default=1):
            raise ValueError(
                f"expected a classifier, with a score for each class, but {self._output!r} has the "
                f"shape {shape_text(scores.shape)}; choose another output with --logits"
            )
        scores = scores.reshape(count, -1)
        if self._ending == "Sigmoid":
            return (scores + _TINY).log() - (1 - scores + _TINY).log()
        return (scores + _TINY).log() if self._ending == "Softmax" else scores

    def fit_classes(self, data: Labelled, new_head: bool) -> None:
        """Replace the head if it is for other classes, or else number the data's as it does."""
        if any("DynamicQuantize" in node.op_type for node in self.model._imported.proto.graph.node):
            self.model._edit(_dequantised)
            self._note("activations are no longer quantised, so that gradients pass")
        with tynx.no_grad():
            sample = [tynx.from_numpy(x, device=self.model.backend) for x in data.rows([0])]
            count = self.eval()(*sample).shape[1]
        known = self._recorded_classes(count)
        numbers = [str(number) for number in range(count)]
        if known is None and set(data.classes) <= set(numbers) and numbers[-1] in data.classes:
            known = numbers  # Some classes have no sample.
        elif known is None or set(known) != set(data.classes):
            known = data.classes if known is None and len(data.classes) == count else None
        if known is None or new_head:
            self.model.replace_head(len(data.classes), self._output)
            self.new_parameters += self._head()
            self._note(f"new head for {len(data.classes)} classes, in place of one for {count}")
        else:
            data.labels = np.array([known.index(name) for name in data.classes])[data.labels]
            data.classes = known

    def _recorded_classes(self, count: int) -> list[str] | None:
        entries = self.model._imported.proto.metadata_props
        try:
            names = json.loads({entry.key: entry.value for entry in entries}.get("labels", ""))
        except ValueError:
            return None
        return list(map(str, names)) if isinstance(names, list) and len(names) == count else None

    def _head_tensors(self) -> list[str]:
        """The file's names for what the last layer stores."""
        imported = self.model._imported
        constant = partial(_constant, imported, self.model._bound().weights)
        with tynx.no_grad():
            layer, _, bias = _find_head(Editor(imported.proto), self._output, constant)
        roots = [layer.input[1], *([bias[0].input[bias[1]]] if bias else [])]
        return imported.graph.pruned(roots).captures

    def _head(self) -> list[nn.Parameter]:
        keys, in_file = self._head_tensors(), self.model.onnx_names
        return [p for name, p in self.model.named_parameters() if in_file.get(name) in keys]

    def choose_parameters(self, arguments: argparse.Namespace) -> None:
        model = self.model
        if arguments.lora is not None:
            keys, targets = self._head_tensors(), model._lora_host().targets()
            names = arguments.lora or [n for n, each in targets.items() if each.alias not in keys]
            head = self._head()
            if names:
                # The head is found before an adapter can stand between it and the output.
                adapted = lora.add(model, names, rank=arguments.rank)
                self.new_parameters += [p for p in model.parameters() if p.requires_grad]
                self._note(f"LoRA of rank {arguments.rank} on {len(adapted)} weights")
            else:
                model.freeze()
                self._note("no linear layer but the head takes LoRA, so the head alone trains")
        elif arguments.freeze == []:
            head = self._head()
            model.freeze()
        else:
            head = []
        if arguments.freeze:
            model.freeze(arguments.freeze)
        for parameter in head + self.new_parameters:
            parameter.requires_grad_(True)
        model.require_trainable(self._output)

    def save(self, path: str, data: Labelled) -> None:
        if lora.adapted(self.model):
            lora.merge(self.model)
        facts = {"labels": json.dumps(data.classes), "preprocessing": data.preprocessing}
        entries = self.model._imported.proto.metadata_props
        retain(entries, lambda entry: not facts.get(entry.key))
        for key, value in facts.items():
            if value:
                entries.add(key=key, value=value)
        self.model.save(path)


def _loaded(arguments: argparse.Namespace, note: Note) -> Model:
    model = Model(arguments.model, backend=arguments.backend)
    if not model.inputs:
        raise ValueError(f"expected a classifier, but {arguments.model!r} has no input")
    if fixed_batch(model.get_inputs()[0]) != 1:
        return model
    try:
        model = Model(arguments.model, backend=arguments.backend, batch="dynamic")
        note("the file fixes the batch at 1; the tuned model takes any")
    except (ValueError, RuntimeError) as error:
        note(f"training on one sample at a time: {error}")
    return model


def _dequantised(draft: Imported) -> None:
    editor = Editor(draft.proto)
    dequantise_products(editor)
    editor.prune()
