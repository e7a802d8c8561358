"""`x[...]` and `x[...] = value`, by NumPy's rules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tynx import _dtypes
from tynx._dim import same, size_max, size_min
from tynx._engine import aliasing
from tynx._engine.shortcuts import subscript_shortcut
from tynx._engine.state import current
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.transfer import download, upload
from tynx._errors import ShapeError
from tynx._ops import shapes
from tynx._ops.arguments import as_size
from tynx._ops.creation import tensor
from tynx._ops.inplace import conformed, copy_
from tynx._ops.promotion import as_type
from tynx._primitives import movement
from tynx._primitives.checks import broadcast_shapes, replaced
from tynx._primitives.elementwise import where
from tynx._primitives.indexing import scatter, spread, take
from tynx._primitives.sources import positions, scalar


def from_front(indices: Tensor, size: int) -> Tensor:
    """int64 indices with negative ones counted from the end. Those out of range stay so."""
    indices = as_type(indices, _dtypes.int64)
    return where((indices < 0) & (indices >= -size), indices + size, indices)


def slice_region(key: slice, size: int) -> tuple[int, int, int]:
    """The first position, the count and the step of a slice, with dynamic sizes kept dynamic."""
    step = 1 if key.step is None else as_size(key.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(value: Any, default: int) -> int:
        if value is None:
            return default
        value = as_size(value)
        return size_max(value + size, low) if value < 0 else size_min(value, high)

    start = bound(key.start, low if step > 0 else high)
    stop = bound(key.stop, high if step > 0 else low)
    return start, size_max(-((start - stop) // step), 0), step


def _as_item(key: Any, x: Tensor) -> Any:
    if key is None or key is Ellipsis or isinstance(key, slice):
        return key
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return as_size(key)
    if isinstance(key, Tensor) and key.dtype is _dtypes.uint8:
        # PyTorch would read it as a mask, and NumPy as positions.
        raise IndexError("a uint8 index is ambiguous; use .bool() for a mask, or .long()")
    if not isinstance(key, Tensor):
        if not isinstance(key, list | tuple | range | np.ndarray | bool | np.bool_):
            raise IndexError(
                f"expected integers, slices, None, ..., lists or tensors as indices, got {key!r}"
            )
        array = np.asarray(key)
        key = tensor(array, None if array.size or array.dtype == bool else "int64", x.device)
    if key.dtype.is_floating_point:
        raise IndexError(f"expected an integer or bool tensor as an index, got {key.dtype}")
    return key.to(x.device)


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype is _dtypes.bool_:
        return len(item.shape)
    return int(item is not None and item is not Ellipsis)


@dataclass
class _Selection:
    """What is left of a key once its integers, slices and Nones have been applied."""

    view: Tensor
    tensors: dict[int, Tensor]
    """The index tensors and masks, by the first axis of `view` that each takes."""


def _select(x: Tensor, key: Any) -> _Selection:
    items = [_as_item(item, x) for item in (key if isinstance(key, tuple) else (key,))]
    spare = len(x.shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")
    gaps = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1:
        raise IndexError("an index can have only one ellipsis")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * spare

    region: list[tuple[int, int, int]] = []
    shape: list[int] = []
    tensors, backwards = {}, []
    for item in items:
        axis = len(region)
        if item is None:
            shape.append(1)
        elif isinstance(item, Tensor):
            taken = x.shape[axis : axis + _axes_taken(item)]
            if item.dtype is _dtypes.bool_ and item.shape != taken:
                raise IndexError(f"expected a mask of shape {taken}, got {item.shape}")
            tensors[len(shape)] = item if taken else shapes.reshape(item, 1)
            region += [(0, size, 1) for size in taken]
            shape += taken or (1,)
        elif isinstance(item, slice):
            start, count, step = slice_region(item, x.shape[axis])
            if step < 0:
                backwards.append(len(shape))
                start, step = (start + (count - 1) * step if count else 0), -step
            region.append((start, count, step))
            shape.append(count)
        elif -x.shape[axis] <= item < x.shape[axis]:
            region.append((item + x.shape[axis] if item < 0 else item, 1, 1))
        else:
            raise IndexError(f"index {item} is out of range for axis {axis} of shape {x.shape}")

    view = x
    starts, sizes, steps = zip(*region, strict=True) if region else ((), (), ())
    if not same(sizes, x.shape):
        view = aliasing.view(movement.slice_, x, {"starts": starts, "sizes": sizes, "steps": steps})
    if view is x or not same(shape, sizes):
        view = shapes.view(view, shape)
    if backwards:
        view = aliasing.view(movement.flip, view, {"axes": tuple(backwards)})
    return _Selection(view, tensors)


@dataclass
class _Flattened:
    """A selection with its indexed axes merged into one, which `indices` addresses."""

    view: Tensor
    axis: int
    indices: Tensor

    @property
    def shape(self) -> Shape:
        return replaced(self.view.shape, self.axis, *self.indices.shape)


def _flatten(selection: _Selection) -> _Flattened:
    view, by_axis = selection.view, {}
    for axis, item in selection.tensors.items():
        if item.dtype is _dtypes.bool_:
            hits = np.nonzero(download(item, "indexing by a mask, whose result's size is data"))
            for offset, hit in enumerate(hits):
                by_axis[axis + offset] = upload(hit.astype(np.int64), view.device)
        else:
            by_axis[axis] = from_front(item, view.shape[axis])
    axes = list(by_axis)
    if len(axes) == 1:
        return _Flattened(view, axes[0], by_axis[axes[0]])
    try:
        reduce(broadcast_shapes, (indices.shape for indices in by_axis.values()))
    except ShapeError as error:
        raise IndexError(f"indexing: {error}") from None

    flat = None
    for axis, indices in by_axis.items():
        # Out of range on one axis could be in range once merged, so look each index up first.
        checked = take(positions(view.shape[axis], view.device), indices, axis=0)
        flat = checked if flat is None else flat * view.shape[axis] + checked
    assert flat is not None
    first = axes[0]
    if axes[-1] - first >= len(axes):
        others = [axis for axis in range(len(view.shape)) if axis not in axes]
        view, first = shapes.permute(view, axes + others), 0
    last = first + len(axes)
    merged = (*view.shape[:first], math.prod(view.shape[first:last]), *view.shape[last:])
    return _Flattened(shapes.view(view, merged), first, flat)


def _leading(x: Tensor, key: int | slice) -> Tensor | None:
    """The short way to `x[i]` and `x[a:b]`, for fixed sizes. None leaves it to the long way."""
    size, rest = x.shape[0], x.shape[1:]
    if isinstance(key, int):
        if not -size <= key < size:
            return None
        start, count = key % size, 1
    elif key.step is None:
        start, stop, _ = key.indices(size)
        count = max(stop - start, 0)
    else:
        return None
    region = {
        "starts": (start,) + (0,) * len(rest),
        "sizes": (count, *rest),
        "steps": (1,) * len(x.shape),
    }
    view = aliasing.view(movement.slice_, x, region)
    return aliasing.view(movement.reshape, view, {"shape": rest}) if type(key) is int else view


@subscript_shortcut
def getitem(self: Tensor, key: Any) -> Tensor:
    """Integers and slices give a view; lists, tensors and masks give a copy."""
    if (type(key) is int or type(key) is slice) and self.shape and current.trace is None:
        view = _leading(self, key)
        if view is not None:
            return view
    if type(key) is Tensor and key.dtype is _dtypes.int64 and self.shape:
        return take(self, from_front(key.to(self.device), self.shape[0]), axis=0)
    selection = _select(self, key)
    if not selection.tensors:
        return selection.view
    flat = _flatten(selection)
    return take(flat.view, flat.indices, axis=flat.axis)


def setitem(self: Tensor, key: Any, value: Any) -> None:
    """Write `value`, broadcast, to what `self[key]` selects."""
    is_basic = type(key) is int or type(key) is slice
    selection = _Selection(getitem(self, key), {}) if is_basic else _select(self, key)
    view = selection.view
    if type(value) is float and view.dtype.is_floating_point:
        value = scalar(value, view.dtype, view.device)
    elif not isinstance(value, Tensor):
        value = tensor(value, view.dtype, view.device)
    if not selection.tensors:
        copy_(view, value)
        return
    (axis, mask), *others = selection.tensors.items()
    if not others and mask.dtype is _dtypes.bool_ and same(value.numel(), 1):
        # One value under a mask has no data-dependent size, so it can be captured.
        trailing = (1,) * (len(view.shape) - axis - len(mask.shape))
        chosen = shapes.reshape(mask, mask.shape + trailing)
        aliasing.assign(view, where(chosen, conformed(value, (), view), view))
        return
    flat = _flatten(selection)
    targets = spread(flat.indices, flat.view.shape, flat.axis)
    updates = movement.reshape(conformed(value, flat.shape, view), shape=targets.shape)
    aliasing.assign(flat.view, scatter(flat.view, targets, updates, axis=flat.axis, reduce="set"))
