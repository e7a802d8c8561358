"""A model's inputs and outputs as ONNX Runtime reports them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.package import ModelProto, checker, shape_inference
from tynx_onnx._ir.protos import copy_of
from tynx_onnx.ort._options import SessionOptions


class NodeArg:
    """An output's shape is inferred when it is first read, since most programs want only names."""

    def __init__(self, info: ValueInfo, inferred: Callable[[], ValueInfo] | None = None) -> None:
        self.name = info.name
        self._declared, self._inferred = info, inferred or (lambda: info)

    @property
    def type(self) -> str:
        declared = self._declared.type
        return self._inferred().type if "undefined" in declared else declared

    @property
    def shape(self) -> list[int | str | None]:
        declared = self._declared.shape
        if declared and all(type(size) is int for size in declared):
            return list(declared)
        return [
            None if str(size).startswith("unk__") and size not in declared else size
            for size in self._inferred().shape
        ]

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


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

    @functools.cache
    def with_inference() -> ModelProto:
        draft = copy_of(model)
        for value in draft.graph.input:
            for axis, size in sizes.get(value.name, {}).items():
                value.type.tensor_type.shape.dim[axis].dim_value = size
        try:
            return shape_inference.infer_shapes(draft, data_prop=True)
        except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
            return model

    def inferred(index: int) -> ValueInfo:
        value = with_inference().graph.output[index]
        return ValueInfo(value.name, value.type)

    return [
        NodeArg(ValueInfo(value.name, value.type), functools.partial(inferred, index))
        for index, value in enumerate(model.graph.output)
    ]
