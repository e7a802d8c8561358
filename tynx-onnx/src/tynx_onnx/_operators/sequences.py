"""Sequences, which are lists, and optionals, which are a value or None."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import Tensor
from tynx.extend.sizes import replaced
from tynx_onnx._ir import values
from tynx_onnx._ir.values import Known, Value
from tynx_onnx._operators import shapes
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import axis_of, reshaped


def _place(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise IndexError(f"expected a position from {-length} to {last}, got {position}")
    return int(position + length if position < 0 else position)


def _holds_strings(value: Value) -> bool:
    return isinstance(value, Known) and value.dtype == "string"


@lowers("SequenceEmpty", since=11, ignores=("dtype",))
def sequence_empty() -> list[Value]:
    return []


@lowers("SequenceConstruct", since=11)
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@lowers("SequenceLength", since=11)
def sequence_length(items: list[Value]) -> NDArray[Any]:
    return np.array(len(items), np.int64)


@lowers("SequenceAt", since=11)
def sequence_at(items: list[Value], position: int) -> Value:
    return items[_place(position, len(items), len(items) - 1)]


@lowers("SequenceInsert", since=11)
def sequence_insert(items: list[Value], item: Value, position: int | None = None) -> list[Value]:
    place = len(items) if position is None else _place(position, len(items), len(items))
    return [*items[:place], item, *items[place:]]


@lowers("SequenceErase", since=11)
def sequence_erase(items: list[Value], position: int = -1) -> list[Value]:
    place = _place(position, len(items), len(items) - 1)
    return items[:place] + items[place + 1 :]


@lowers("ConcatFromSequence", since=11)
def concat_from_sequence(
    ctx: Context, items: list[Value], *, axis: int, new_axis: int = 0
) -> Tensor | Known:
    if not items:
        raise ValueError("expected a sequence of at least one tensor, got an empty one")
    # What a caller gave is still on the host, and goes to a backend in one piece if at all.
    hosted = [item for item in items if type(item) is Known and not item.is_dynamic]
    if len(hosted) == len(items) and len({item.dtype for item in hosted}) == 1:
        join = np.stack if new_axis else np.concatenate
        return Known(join([item.array for item in hosted], axis), hosted[0].dtype, is_new=True)
    parts = [ctx.tensor(item) for item in items]
    if new_axis:
        parts = [shapes.unsqueeze(part, [axis]) for part in parts]
    return shapes.concat(*parts, axis=axis)


@lowers("SplitToSequence", since=11)
def split_to_sequence(
    ctx: Context, x: Value, split: Known | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Any]:
    whole = values.as_array(x) if _holds_strings(x) else ctx.tensor(x)
    axis = axis_of(axis, whole.ndim)
    sizes = [1] if split is None else values.as_numbers(split)
    if split is None or not split.shape:
        if sizes[0] < 1:
            raise ValueError(f"expected a positive size for the parts, got {sizes[0]}")
        count, rest = divmod(int(whole.shape[axis]), int(sizes[0]))
        sizes = sizes * count + [rest] * (rest > 0)
    squeezed = split is None and not keepdims
    if isinstance(whole, Tensor):
        parts = shapes.pieces(whole, sizes, axis)
        return [reshaped(p, *replaced(p.shape, axis)) for p in parts] if squeezed else parts
    texts = np.split(whole, np.cumsum(sizes)[:-1], axis)
    return [part.squeeze(axis) for part in texts] if squeezed else texts


@lowers("Optional", since=15, ignores=("type",))
def optional(value: Value = None) -> Value:
    return value


@lowers("OptionalHasElement", since=15)
def optional_has_element(value: Value = None) -> NDArray[Any]:
    return np.array(value is not None)


@lowers("OptionalGetElement", since=15)
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise ValueError("expected an optional that holds a value, got an empty one")
    return value
