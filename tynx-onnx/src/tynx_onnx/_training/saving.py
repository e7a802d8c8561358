"""Puts a model's present weights into a copy of its protobuf, and writes that."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, SparseTensorProto, TensorProto

from tynx_onnx._ir.dtypes import FLOATS, dtype_code, numpy_dtype
from tynx_onnx._ir.editor import retain
from tynx_onnx._ir.graph import Stored
from tynx_onnx._ir.protos import all_nodes, copy_of, is_detached, subgraphs
from tynx_onnx._ir.values import Value, as_array
from tynx_onnx._operators._binding import registry
from tynx_onnx._reading.importing import Importer
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._reading.write import write_model
from tynx_onnx._runtime.imported import Imported


def save(
    imported: Imported,
    values: Mapping[str, Value],
    changing: Collection[str],
    path: str | os.PathLike[str],
    external_data: bool | None,
    exposed: Collection[str] = (),
) -> None:
    """`values` has every stored tensor. Those not `changing` keep their bytes where they can."""
    file = ModelFile.around(copy_of(imported.proto), imported.label)
    retain(file.proto.graph.output, lambda value: value.name not in exposed)
    payloads = []
    for name, entry in Importer(file, registry.has_lowering).stored.items():
        is_elsewhere = isinstance(entry.tensor, TensorProto) and is_detached(entry.tensor)
        if name in changing or is_elsewhere:
            payloads.append((_dense_site(file, entry), partial(_as_stored, entry, values[name])))
    write_model(file.proto, payloads, path, external_data)


def _as_stored(entry: Stored, value: Value) -> NDArray[Any]:
    array = as_array(value)
    with np.errstate(over="ignore"):
        narrowed = array.astype(numpy_dtype(entry.dtype), copy=False)
    if narrowed is not array and entry.dtype in FLOATS:
        overflowed = np.isfinite(array) & ~np.isfinite(narrowed)
        if overflowed.any():
            raise OverflowError(
                f"cannot save {entry.name!r}: it holds {array[overflowed][0]}, which the file's "
                f"{entry.dtype} cannot"
            )
    return narrowed


def _dense_site(file: ModelFile, entry: Stored) -> TensorProto:
    """The tensor to write to. A sparse one or a list of numbers first becomes a dense one."""
    attribute, tensor = entry.attribute, entry.tensor
    dense = TensorProto(dims=entry.shape, data_type=dtype_code(entry.dtype))
    if attribute is not None:
        if not attribute.HasField("t"):
            attribute.CopyFrom(AttributeProto(name="value", type=AttributeProto.TENSOR, t=dense))
        return attribute.t
    if isinstance(tensor, SparseTensorProto):
        dense.name = tensor.values.name
        root = file.proto.graph
        for graph in (root, *(g for node in all_nodes(root.node) for g in subgraphs(node))):
            if any(other is tensor for other in graph.sparse_initializer):
                retain(graph.sparse_initializer, lambda other: other is not tensor)
                graph.initializer.append(dense)
                return graph.initializer[-1]
        raise NotImplementedError(f"cannot save {entry.name!r}, a sparse weight inside a function")
    return tensor
