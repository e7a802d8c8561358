"""PyTorch's EmbeddingBag, which it exports as a Loop over the bags, done for all bags at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.primitives import index_add, take
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import as_array, as_numbers, as_tensor
from tynx_onnx._operators.indexing import gather_slices
from tynx_onnx._runtime.interpreter import Environment
from tynx_onnx._runtime.loop_bodies import Makers


class Bags(NamedTuple):
    """A body that reduces `table[ids[starts[i] : ends[i]]]`."""

    table: str
    ids: str
    starts: str
    ends: str
    is_mean: bool
    axes: list[Any]
    """The axes that its nodes work along, as numbers or as names. All must be the first."""

    @classmethod
    def find(cls, body: OnnxGraph) -> Bags | None:
        makers, axes = Makers(body), list[Any]()

        def step(name: str, *op_types: str, axes_at: int = 1) -> OnnxNode:
            if (node := makers.of(name, *op_types)) is None:
                raise LookupError
            given = node.attributes.get("axes") or node.inputs[axes_at:] or [None]
            axes.extend([node.attributes.get("axis", 0)] if node.op_type == "Gather" else given)
            return node

        try:
            (_, _), (_, output) = body.inputs, body.outputs
            total = step(output, "ReduceSum", "ReduceMean")
            table, part = step(total.inputs[0], "Gather").inputs
            ids, *bounds, _ = step(part, "Slice", axes_at=3).inputs
            (starts, first), (ends, second) = (
                step(step(bound, "Unsqueeze").inputs[0], "Gather").inputs for bound in bounds
            )
        except (LookupError, ValueError):
            return None
        names = {table, ids, starts, ends, *(axis for axis in axes if isinstance(axis, str))}
        fits = first == second == body.inputs[0] and total.attributes.get("keepdims") == 0
        if not fits or not names.issubset(body.captures):
            return None
        return cls(table, ids, starts, ends, total.op_type == "ReduceMean", axes)

    def compute(self, count: int, environment: Environment) -> Tensor | None:
        """The first `count` bags, or None for operands that only the loop's own nodes can judge."""
        device = environment.device
        axes = [as_numbers(environment[x]) if isinstance(x, str) else [x] for x in self.axes]
        table, ids = (as_tensor(environment[name], device) for name in (self.table, self.ids))
        starts, ends = (as_array(environment[name]) for name in (self.starts, self.ends))
        fits = table.dtype is tynx.float32 and table.ndim == 2 and ids.ndim == 1
        fits = fits and all(x.ndim == 1 and 0 < count <= len(x) for x in (starts, ends))
        if not fits or any(each != [0] for each in axes):
            return None
        starts, ends = (x[:count].astype(np.int64) for x in (starts, ends))
        lengths = ends.clip(0, int(ids.shape[0])) - starts
        if min(starts.min(), ends.min()) < 0 or lengths.min() < self.is_mean:
            return None
        bags = np.repeat(np.arange(count, dtype=np.int64), lengths)
        places = np.arange(len(bags)) + (starts + lengths - lengths.cumsum())[bags]
        rows = gather_slices(table, take(ids, tynx.from_numpy(places, device=device), axis=0))
        zeros = table.new_zeros((count, table.shape[1]))
        sums = index_add(zeros, tynx.from_numpy(bags, device=device), rows, axis=0)
        return sums / tynx.tensor(lengths[:, None], table.dtype, device) if self.is_mean else sums
