"""Stores weights as float16. The arithmetic stays float32, so no activation can overflow."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper

from tynx_onnx._ir.editor import retain
from tynx_onnx._quantize.draft import Array, Draft, set_nodes

_MIN_ELEMENTS = 128
"""A smaller constant saves little more than its Cast costs, and is often a setting."""
_MAX_ERROR = 1e-3


def halve(draft: Draft, keep: set[str]) -> tuple[int, list[str]]:
    """Return how many constants were halved, and the names of those that float16 cannot hold."""
    casts, unfit, read = [], [], draft.readers()
    for name, array in list(draft.arrays.items()):
        if array.dtype != np.float32 or array.size < _MIN_ELEMENTS or name not in read:
            continue
        half = None if name in keep else _halved(array)
        if half is None:
            unfit.append(name)
            continue
        del draft.arrays[name]
        stored = draft.store(f"{name}_half", half)
        casts.append(helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT))
    halved = {node.output[0] for node in casts}
    retain(draft.graph.input, lambda value: value.name not in halved)
    set_nodes(draft.graph, [*casts, *draft.graph.node])
    return len(casts), unfit


def _halved(array: Array) -> Array | None:
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    finite = np.isfinite(array)
    exact, near = array[finite], half[finite].astype(np.float32)
    if np.array_equal(exact, near):
        return half
    # Whole numbers may be indices, which must not move.
    if not np.isfinite(near).all() or np.array_equal(exact, np.rint(exact)):
        return None
    peak = np.abs(exact).max()
    is_near = np.linalg.norm((near - exact) / peak) <= _MAX_ERROR * np.linalg.norm(exact / peak)
    return half if is_near else None
