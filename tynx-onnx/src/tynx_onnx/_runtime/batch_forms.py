"""Other ways to write a node that has a batch of 1 built into it. `batch.py` tries each.

Where a graph drops the batch axis for a while, it is kept in front instead: such a value is
*stacked*, and the nodes that read it count their axes from one further on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._ir.graph import OnnxNode

BATCH = "batch"
"""As an operand of a step: the batch size, as a list of one."""
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13}


class Step(NamedTuple):
    """An operand is a position among the node's inputs, an earlier step, an array, or `BATCH`."""

    op_type: str
    operands: Sequence[Any]
    attributes: dict[str, Any]


def forms(
    node: OnnxNode,
    shapes: Sequence[tuple[int, ...]],
    constant: Callable[[int], NDArray[Any] | None],
    is_batched: Sequence[bool],
    is_stacked: bool,
) -> Iterator[Step]:
    """`shapes` are those of the inputs for one sample, and `constant` reads a stored input."""
    given = [at if name else None for at, name in enumerate(node.inputs)]
    attributes = node.attributes

    def listed(position: int, name: str) -> list[int] | None:
        array = attributes.get(name, constant(position))
        return None if array is None else np.reshape(array, -1).tolist()

    def along(axes: list[int]) -> Step:
        if not axes:
            return Step("Identity", [0], {})
        if node.opset < _AXES_AS_INPUT[node.op_type]:
            return Step(node.op_type, [0], {"axes": axes})
        return Step(node.op_type, [0, np.array(axes, np.int64)], {})

    if node.op_type == "Squeeze":
        axes = listed(1, "axes") or [axis for axis, size in enumerate(shapes[0]) if size == 1]
        axes = [axis % len(shapes[0]) + is_stacked for axis in axes]
        yield along([axis for axis in axes if axis])
    elif node.op_type == "Unsqueeze" and is_stacked and (added := listed(1, "axes")):
        axes = [axis % (len(shapes[0]) + len(added)) for axis in added]
        yield along([axis for axis in axes if axis] if 0 in axes else [axis + 1 for axis in axes])
    elif node.op_type == "Gather" and not is_stacked and not attributes.get("axis"):
        if listed(1, "") in ([0], [-1]):
            yield Step("Identity", [0], {})
        if shapes[1][:1] == (1,) and not is_batched[1]:  # `x[sample, positions]`, on a flat `x`.
            sizes = Step("Concat", [BATCH, np.array([-1, *shapes[0][1:]], np.int64)], {"axis": 0})
            positions = Step("Gather", [1, np.array(0, np.int64)], {})
            yield Step("Gather", [Step("Reshape", [0, sizes], {}), positions], {"axis": 1})
    elif node.op_type == "GatherND" and (indices := constant(1)) is not None:
        if indices.ndim > 1 and indices.shape[0] == 1 < indices.shape[-1]:
            moved = Step("Transpose", [0], {"perm": [*range(1, len(shapes[0])), 0]})
            picked = Step("GatherND", [moved, indices[0, ..., 1:]], {})
            last = indices.ndim - 2 + len(shapes[0]) - indices.shape[-1]
            yield Step("Transpose", [picked], {"perm": [last, *range(last)]})
    elif node.op_type == "Slice" and (ends := listed(2, "ends")):
        axes = listed(3, "axes") or list(range(len(ends)))
        if is_stacked and node.opset >= 10:
            shifted = np.array([axis + (axis >= 0) for axis in axes], np.int64)
            yield Step("Slice", [0, 1, 2, shifted, *given[4:]], {})
        for index in (index for index, end in enumerate(ends) if end == 1):
            opened = [*ends[:index], 2**31 - 1, *ends[index + 1 :]]
            if (stored := constant(2)) is None:
                yield Step("Slice", given, {**attributes, "ends": opened})
            else:
                yield Step("Slice", [0, 1, np.array(opened, stored.dtype), *given[3:]], {})
    elif node.op_type == "ScatterND" and (indices := constant(1)) is not None:
        if indices.ndim > 1 and indices.shape[0] == 1 < indices.shape[-1]:
            yield _scattered(shapes, indices, is_batched, attributes)
    elif is_stacked:
        yield from _shifted(node, given, len(shapes[0]), constant(1))


def _scattered(
    shapes: Sequence[tuple[int, ...]],
    indices: NDArray[Any],
    is_batched: Sequence[bool],
    attributes: dict[str, Any],
) -> Step:
    """With the batch on the last axis, the indices of one sample serve them all."""

    def batch_last(position: int) -> Step:
        rank = len(shapes[position])
        moved = Step("Transpose", [position], {"perm": [*range(1, rank), 0]})
        return moved if is_batched[position] else Step("Expand", [moved, BATCH], {})

    result = Step("ScatterND", [batch_last(0), indices[0, ..., 1:], batch_last(2)], attributes)
    last = len(shapes[0]) - 1
    return Step("Transpose", [result], {"perm": [last, *range(last)]})


def _shifted(
    node: OnnxNode, given: list[int | None], rank: int, second: NDArray[Any] | None
) -> Iterator[Step]:
    attributes = dict(node.attributes)
    if node.op_type == "Transpose":
        order = attributes.get("perm", range(rank)[::-1])
        yield Step("Transpose", given, {"perm": [0, *(axis + 1 for axis in order)]})
    elif node.op_type == "Reshape" and second is not None:
        yield Step("Reshape", [0, np.array([0, *second], np.int64)], {})
    elif node.op_type.startswith("Reduce"):
        axes = attributes.get("axes", range(rank) if second is None else second)
        axes = [int(axis + (axis >= 0)) for axis in axes]
        if node.opset < (13 if node.op_type == "ReduceSum" else 18):
            yield Step(node.op_type, [0], {**attributes, "axes": axes})
        else:
            yield Step(node.op_type, [0, np.array(axes, np.int64)], attributes)
    elif (axis := attributes.get("axis", 0)) >= 0 and len(node.outputs) == 1:
        yield Step(node.op_type, given, {**attributes, "axis": axis + 1})
