"""An imported model as the tasks see it: one output, the head before it, and what trains."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from onnx import NodeProto

import tynx
from tynx import Tensor, lora, nn
from tynx_onnx._commands.data.samples import Data, fixed_batch
from tynx_onnx._commands.data.texts import input_role
from tynx_onnx._commands.feeds import Array, as_declared
from tynx_onnx._commands.runs import Note
from tynx_onnx._editing import endings
from tynx_onnx._editing.dequantise import dequantise_products
from tynx_onnx._editing.detector import last_layers
from tynx_onnx._ir.dtypes import FLOATS, numpy_dtype
from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.interface import ValueInfo, unknown_name
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._training.model import Model, _constant

Quantized: TypeAlias = Literal["freeze", "train"]

_KEEPING_VALUES = (
    *("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Resize", "Squeeze", "Transpose"),
    *("Unsqueeze", "QuantizeLinear", "DequantizeLinear"),
)
_FOR_THE_WHOLE_TEXT = re.compile(r"logits|sentence_embedding|text_embeds")
_TINY = 1e-30


class Network(nn.Module):
    """Gives one of a model's outputs as float32, for a batch of any size."""

    def __init__(
        self, arguments: argparse.Namespace, note: Note, quantized: Quantized = "freeze"
    ) -> None:
        super().__init__()
        self.note, self.path = note, arguments.model
        load = partial(Model, self.path, backend=arguments.backend, quantized=quantized)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            self.model, load = _loaded(load, note)
            self._output = arguments.logits or _usual_output(self.model.get_outputs())
            if self._output not in self.model.outputs:
                raise ValueError(unknown_name("output", self._output, self.model.outputs))
            self._output = self._scores()
            if self._output not in self.model.outputs:
                self.model = load(expose=self._output)
        causes = (re.split(r"; see| \(quantized=", str(each.message))[0] for each in caught)
        self.obstacles = sorted(set(causes))
        """Why some weights cannot be trained."""
        self.batch = fixed_batch(self.model.get_inputs()[0])
        """The only batch size that the model takes, if it has one."""
        self.ending = self._ending()
        """The last operator that changes the output's values."""
        self.shape: tuple[int, ...] = ()
        """Of the output for one sample, once `meet` has run it."""
        self.is_bare = False
        """Whether the output is an encoder's features, with no head after them."""
        self.new_parameters: list[nn.Parameter] = []
        self._keeps_statistics = False

    @property
    def output(self) -> ValueInfo:
        return next(info for info in self.model.get_outputs() if info.name == self._output)

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model._imported.proto.metadata_props}

    def recorded(self, key: str) -> list[str]:
        """The names in the metadata under this key, if that is a JSON list."""
        try:
            names = json.loads(self.metadata.get(key, ""))
        except ValueError:
            return []
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def width(self) -> int:
        """How many numbers the model gives for a sample."""
        return int(np.prod(self.shape))

    @property
    def normalises_batches(self) -> bool:
        nodes = self.model._imported.graph.walk()
        return not self._keeps_statistics and any(n.op_type == "BatchNormalization" for n in nodes)

    def _last_node(self, name: str) -> NodeProto:
        """The last that changes this tensor's values, or an empty one if none does."""
        producers = Editor(self.model._imported.proto).producers
        last = producers.get(name)
        while last is not None and last.op_type in _KEEPING_VALUES:
            last = producers.get(last.input[0])
        return last or NodeProto()

    def _ending(self) -> str:
        return self._last_node(self._output).op_type

    def _scores(self) -> str:
        """A model that gives only its decision is judged by the scores that it decides from."""
        nodes = map(self._last_node, [self._output, *self.model.outputs])
        decision = next((node for node in nodes if node.op_type in ("ArgMax", "ZipMap")), None)
        has_scores = self.output.dtype in FLOATS
        return self._output if has_scores or decision is None else decision.input[0]

    @property
    def own_classes(self) -> list[str]:
        """Those that a model from scikit-learn names in its graph."""
        nodes = self.model._imported.proto.graph.node
        listed = (x for node in nodes for x in node.attribute if x.name.startswith("classlabels_"))
        lists = ([*map(str, x.ints), *(name.decode() for name in x.strings)] for x in listed)
        return next(lists, [])

    # Running

    def train(self, mode: bool = True) -> Self:
        # Frozen layers must not change through their batch-norm statistics either.
        return super().train(mode and not self._keeps_statistics)

    def tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [tynx.from_numpy(array, device=self.model.backend) for array in arrays]

    def forward(self, *inputs: Tensor) -> Tensor:
        count = inputs[0].shape[0]
        if self.batch is not None and count > self.batch:
            parts = zip(*(each.split(self.batch) for each in inputs), strict=True)
            return tynx.cat([self(*part) for part in parts])
        if self.batch is not None and count < self.batch:
            rows = tynx.arange(self.batch, device=inputs[0].device) % count
            inputs = tuple(each[rows] for each in inputs)
        result = self.model(*inputs)
        output = result[self._output] if isinstance(result, dict) else result
        if not isinstance(output, Tensor):
            raise ValueError(
                f"expected numbers, but {self._output!r} is a {self.output.type}; choose another "
                "output with --logits"
            )
        # A squeeze of every axis takes a batch of one with it.
        if output.ndim == 0 or output.shape[0] != inputs[0].shape[0] == 1:
            output = output.unsqueeze(0)
        return output[:count].float()

    def logits(self, scores: Tensor) -> Tensor:
        """The output without the Sigmoid or the Softmax that the model ends in."""
        if self.ending == "Sigmoid":
            return (scores + _TINY).log() - (1 - scores + _TINY).log()
        return (scores + _TINY).log() if self.ending == "Softmax" else scores

    def meet(self, data: Data) -> None:
        """Run a sample, to learn what the model gives."""
        sample = data.rows([0]) if data.texts is None else data.texts.first()
        with tynx.no_grad():
            self.shape = tuple(self.eval()(*self.tensors(sample)).shape[1:])
        name, is_text = self._output.lower(), data.texts is not None
        if len(self.shape) == 2:
            self.is_bare = "hidden" in name or (is_text and "logit" not in name)
        else:
            self.is_bare = is_text and len(self.shape) == 1 and bool(re.search("embed|pool", name))

    # The end of the graph

    def give_head(self, data: Data, outputs: int, what: str, axis: int = -1) -> None:
        """New weights for this many outputs: after a bare encoder, or else in the last layer."""
        if self.is_bare:
            self.note(f"{'mean pooling and ' * (len(self.shape) == 2)}a new head for {what}")
            self._append_head(data, outputs)
        else:
            old = self.shape[axis] if axis >= 0 else self.width
            with _without_python_advice(f"cannot give the model a head for {what}"):
                self.model.replace_head(outputs, self._output)
            self.note(f"new head for {what}, in place of one for {old}")
        self.new_parameters += self._head()
        self.ending = self._ending()
        self.meet(data)

    def _append_head(self, data: Data, outputs: int) -> None:
        layer = nn.Linear(self.shape[-1], outputs, device=self.model.backend)
        roles = {input_role(info): info for info in self.model.get_inputs()}
        padding = None
        if data.texts is not None:
            padding = roles["ids"].name, as_declared(np.array(data.texts.pad_id), roles["ids"])

        def change(draft: Imported) -> dict[str, Any]:
            names = endings.append_head(
                draft.proto,
                self._output,
                (outputs, self.shape[-1]),
                pools=len(self.shape) == 2,
                mask=roles["mask"].name if "mask" in roles else None,
                padding=padding,
            )
            return dict(zip(names, layer.parameters(), strict=True))

        self.model._edit(change)
        (self._output,) = self.model.outputs

    def add_units(self, scale: Array, shift: Array) -> None:
        dtype = numpy_dtype(str(self.output.dtype))
        stored = [x.reshape(self.shape).astype(dtype) for x in (scale, shift)]
        self.model._edit(lambda draft: endings.append_units(draft.proto, self._output, *stored))

    @property
    def takes_plain_features(self) -> bool:
        """Whether one row of floats goes straight into layers that are all free to change."""
        (info, *others), nodes = self.model.get_inputs(), self.model._imported.proto.graph.node
        readers = {node.op_type for node in nodes if info.name in node.input}
        is_row = not others and len(info.shape) == 2 and info.dtype in FLOATS
        return is_row and readers <= {"Gemm", "MatMul"} and not self._keeps_statistics

    def standardise_features(self, mean: Array, spread: Array) -> None:
        (info,) = self.model.get_inputs()
        stored = [as_declared(each, info) for each in (mean, spread)]
        self.model._edit(lambda draft: endings.prepend_units(draft.proto, info.name, *stored))
        self.note("the features differ in scale, so the model now standardises them first")

    def remove_units(self) -> list[Array]:
        """The scale and the shift that `add_units` left in the file, which is without them now."""
        found: list[Array] = []

        def change(draft: Imported) -> None:
            constant = partial(_constant, draft, self.model._bound().weights)
            found.extend(endings.remove_units(draft.proto, self._output, constant))

        if endings.has_units(self.model._imported.proto, self._output):
            self.model._edit(change)
            self.ending = self._ending()
        return [each.reshape(-1).astype(np.float64) for each in found]

    def _head_tensors(self) -> list[str]:
        """The file's names for what the last layer stores."""
        imported = self.model._imported
        layers = last_layers(imported.graph, [self._output])
        if len(layers) != 1:
            raise ValueError(
                f"cannot find the model's head: expected {self._output!r} to come from one layer "
                f"with weights, but it comes from {len(layers)}"
            )
        # Its weights, and a bias that is added after it.
        (layer,), after = layers, set(layers[0].outputs)
        roots = list(layer.inputs[1:])
        for node in imported.graph.pruned([self._output]).nodes:
            if not after.isdisjoint(node.inputs):
                after.update(node.outputs)
                roots += set(node.inputs) - after if node.op_type.endswith("Add") else ()
        return imported.graph.pruned(filter(None, roots)).captures

    def _head(self) -> list[nn.Parameter]:
        keys, in_file = self._head_tensors(), self.model.onnx_names
        return [p for name, p in self.model.named_parameters() if in_file.get(name) in keys]

    # Training

    def let_gradients_pass(self) -> None:
        if any("DynamicQuantize" in node.op_type for node in self.model._imported.proto.graph.node):
            self.model._edit(_dequantised)
            self.note("activations are no longer quantised, so that gradients pass")

    def choose_parameters(self, arguments: argparse.Namespace, has_head: bool) -> None:
        model = self.model
        self._keeps_statistics = arguments.freeze is not None or arguments.lora is not None
        needs_head = arguments.lora is not None or arguments.freeze == []
        # The head is found before an adapter can stand between it and the output.
        keys, head = (self._head_tensors(), self._head()) if has_head and needs_head else ([], [])
        if arguments.lora is not None:
            targets = model._lora_host().targets()
            names = arguments.lora or [n for n, each in targets.items() if each.alias not in keys]
            if names:
                adapted = lora.add(model, names, rank=arguments.rank)
                self.new_parameters += [p for p in model.parameters() if p.requires_grad]
                self.note(f"LoRA of rank {arguments.rank} on {len(adapted)} weights")
            else:
                model.freeze()
                self.note("no linear layer but the head takes LoRA, so the head alone trains")
        elif arguments.freeze == []:
            if not has_head:
                raise ValueError("--freeze: this task has no head to train; name what to keep")
            model.freeze()
        if arguments.freeze:
            model.freeze(arguments.freeze)
        for parameter in head + self.new_parameters:
            parameter.requires_grad_(True)
        model.require_trainable(self._output)

    def merge_adapters(self) -> None:
        if lora.adapted(self.model):
            lora.merge(self.model)

    def save(self, path: str, facts: Mapping[str, str | None]) -> None:
        """A fact that is empty stays as the file had it, and one that is None is removed."""
        entries = self.model._imported.proto.metadata_props
        retain(entries, lambda entry: facts.get(entry.key, "") == "")
        for key, value in facts.items():
            if value:
                entries.add(key=key, value=value)
        self.model.save(path)


@contextlib.contextmanager
def _without_python_advice(problem: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = str(error).partition("; ")[0]
        raise ValueError(f"{problem}: {cause}; --logits picks another output") from None


def _usual_output(outputs: Sequence[ValueInfo]) -> str:
    """The first of floats, unless that is for each token and a later one is for the whole text."""
    floats = [info for info in outputs if info.dtype in FLOATS] or outputs
    whole = [x for x in floats if len(x.shape) == 2 and _FOR_THE_WHOLE_TEXT.fullmatch(x.name)]
    return whole[0].name if whole and len(floats[0].shape) == 3 else floats[0].name


def _loaded(load: partial[Model], note: Note) -> tuple[Model, partial[Model]]:
    """The model, for batches of any size if it can be, and the function that loads it so."""
    model = load()
    if not model.inputs:
        raise ValueError("expected a model that takes data, but this one has no input")
    if fixed_batch(model.get_inputs()[0]) != 1:
        return model, load
    try:
        model, load = load(batch="dynamic"), partial(load, batch="dynamic")
        note("the file fixes the batch at 1; that is lifted, and a tuned model takes any")
    except (ValueError, RuntimeError) as error:
        note(f"taking one sample at a time: {error}")
    return model, load


def _dequantised(draft: Imported) -> None:
    editor = Editor(draft.proto)
    dequantise_products(editor)
    editor.prune()
