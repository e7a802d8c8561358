"""A model's inputs and outputs as ONNX Runtime reports them."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto, ValueInfoProto, checker, shape_inference

from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.protos import copy_of
from tynx_onnx.ort._options import SessionOptions


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def _of(cls, info: ValueInfo) -> NodeArg:
        return cls(info.name, info.type, list(info.shape))


def fixed_sizes(model: ModelProto, options: SessionOptions) -> dict[str, dict[int, int]]:
    """For each input, the free axes that the options give a size."""
    sizes: dict[str, dict[int, int]] = {}
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            by_denotation = options._sizes_by_denotation.get(dim.denotation.lower())
            size = options._sizes_by_name.get(dim.dim_param, by_denotation)
            if size is not None and not dim.HasField("dim_value"):
                sizes.setdefault(value.name, {})[axis] = size
    return sizes


def inferred_outputs(model: ModelProto, sizes: dict[str, dict[int, int]]) -> list[NodeArg]:
    """The declared outputs, with what inference adds to their types and shapes."""
    declared = [NodeArg._of(ValueInfo(value.name, value.type)) for value in model.graph.output]
    if all(arg.shape and all(type(size) is int for size in arg.shape) for arg in declared):
        return declared
    draft = copy_of(model)
    for value in draft.graph.input:
        for axis, size in sizes.get(value.name, {}).items():
            value.type.tensor_type.shape.dim[axis].dim_value = size
    try:
        draft = shape_inference.infer_shapes(draft, data_prop=True)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        return declared
    return [
        _without_made_up_names(*pair) for pair in zip(draft.graph.output, declared, strict=True)
    ]


def _without_made_up_names(value: ValueInfoProto, declared: NodeArg) -> NodeArg:
    arg = NodeArg._of(ValueInfo(value.name, value.type))
    for axis, size in enumerate(arg.shape):
        if isinstance(size, str) and size.startswith("unk__") and size not in declared.shape:
            arg.shape[axis] = None
    return arg
