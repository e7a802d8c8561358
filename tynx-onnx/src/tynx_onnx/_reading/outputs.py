"""Makes inner tensors the outputs."""

from __future__ import annotations

from collections.abc import Iterable

from tynx_onnx._ir.editor import Editor, retain
from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._ir.package import ModelProto, ValueInfoProto, checker, helper, shape_inference
from tynx_onnx._ir.protos import copy_of


def select_outputs(model: ModelProto, outputs: str | Iterable[str]) -> None:
    """Keep only what these tensors need. A node's name stands for its first output."""
    chosen = _described(model, outputs)
    graph, names = model.graph, {value.name for value in chosen}
    del graph.output[:]
    graph.output.extend(chosen)
    retain(graph.value_info, lambda value: value.name not in names)
    Editor(model).prune(inputs=True)


def add_outputs(model: ModelProto, outputs: str | Iterable[str]) -> None:
    present = {value.name for value in model.graph.output}
    model.graph.output.extend(v for v in _described(model, outputs) if v.name not in present)


def _described(model: ModelProto, outputs: str | Iterable[str]) -> list[ValueInfoProto]:
    editor = Editor(model)
    graph = model.graph
    tensors = [*editor.producers, *(value.name for value in graph.input)]
    tensors += [tensor.name for tensor in graph.initializer]
    aliases = {node.name: node.output[0] for node in graph.node if node.name and node.output}
    aliases.update(zip(tensors, tensors, strict=True))
    names = []
    for name in [outputs] if isinstance(outputs, str) else outputs:
        if name not in aliases:
            raise ValueError(unknown_name("tensor", name, tensors))
        names.append(aliases[name])
    if not names or len(set(names)) < len(names):
        raise ValueError(f"expected one or more outputs, each named once, got {names}")

    types = _inferred_types(model)
    return [types.get(name) or _unknown_type(name) for name in names]


def _inferred_types(model: ModelProto) -> dict[str, ValueInfoProto]:
    """What inference can tell. The file's own notes, which may be stale, only fill its gaps."""
    recorded, inferred = copy_of(model), copy_of(model)
    del inferred.graph.value_info[:]
    try:
        inferred = shape_inference.infer_shapes(inferred, data_prop=True)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        inferred = recorded
    graph = recorded.graph
    types: dict[str, ValueInfoProto] = {}
    for value in (*graph.value_info, *inferred.graph.value_info, *graph.input, *graph.output):
        if value.name not in types or value.type.tensor_type.HasField("shape"):
            types[value.name] = value
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_value_info(
            tensor.name, tensor.data_type, tensor.dims
        )
    return types


def _unknown_type(name: str) -> ValueInfoProto:
    # Runtimes work out a type that the file leaves open, and refuse one that is wrong.
    return ValueInfoProto(name=name)
