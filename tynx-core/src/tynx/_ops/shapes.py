"""Reshaping, reordering and joining. As in PyTorch, most results are views."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx._dim import hint, same
from tynx._engine import aliasing
from tynx._engine.tensor import Shape, Tensor, local
from tynx._errors import ShapeError
from tynx._ops.arguments import Axes, Sizes, as_axes, as_axis, as_shape, as_size
from tynx._ops.conversion import clone
from tynx._ops.promotion import promoted
from tynx._ops.strides import is_contiguous, reshapes_in_place
from tynx._primitives import movement
from tynx._primitives.checks import replaced


def _resolved(sizes: Sequence[Sizes], old: Shape) -> Shape:
    shape = as_shape(sizes)
    unknown = [axis for axis, size in enumerate(shape) if hint(size) == -1 and size == -1]
    if not unknown:
        return shape
    total, known = math.prod(old), math.prod(replaced(shape, unknown[0]))
    if len(unknown) > 1 or known == 0 or total % known:
        raise ShapeError(f"reshape: expected a shape that {old} fills exactly, got {shape}")
    return replaced(shape, unknown[0], total // known)


def reshape(input: Tensor, *shape: Sizes) -> Tensor:
    """The same elements in another shape, where one size may be -1. A view if PyTorch's is."""
    settings = {"shape": _resolved(shape, input.shape)}
    if input._view is None or reshapes_in_place(local(input), settings["shape"]):
        return aliasing.view(movement.reshape, input, settings)
    return movement.reshape(input, **settings)


def view(self: Tensor, *shape: Sizes) -> Tensor:
    """`reshape` that is always a view. Unlike PyTorch's, it takes any layout."""
    return aliasing.view(movement.reshape, self, {"shape": _resolved(shape, self.shape)})


def contiguous(self: Tensor) -> Tensor:
    """This tensor, or a copy where PyTorch would make one."""
    return self if is_contiguous(self) else clone(self)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of axes into one."""
    shape = input.shape
    first, last = (as_axis(dim, len(shape), "flatten") for dim in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: expected start_dim before end_dim, got {start_dim}, {end_dim}")
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of size 1."""
    axis = as_axis(dim, len(input.shape) + 1, "unsqueeze")
    return view(input, (*input.shape[:axis], 1, *input.shape[axis:]))


def squeeze(input: Tensor, dim: Axes = None) -> Tensor:
    """Drop the axes of size 1, or those of them in `dim`."""
    axes = as_axes(dim, len(input.shape), "squeeze")
    return view(input, [n for axis, n in enumerate(input.shape) if axis not in axes or n != 1])


def permute(input: Tensor, *dims: Sizes) -> Tensor:
    """Reorder the axes."""
    axes = tuple([as_axis(dim, len(input.shape), "permute") for dim in as_shape(dims)])
    return aliasing.view(movement.permute, input, {"axes": axes})


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two axes."""
    first, second = (as_axis(dim, len(input.shape), "transpose") for dim in (dim0, dim1))
    swap = {first: second, second: first}
    axes = tuple([swap.get(axis, axis) for axis in range(len(input.shape))])
    return aliasing.view(movement.permute, input, {"axes": axes})


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if len(input.shape) > 2:
        raise ShapeError(f"t: expected at most 2 dims, got shape {input.shape}")
    return transpose(input, 0, -1)


def expand(self: Tensor, *size: Sizes) -> Tensor:
    """Broadcast to a shape, where -1 keeps a size."""
    sizes = as_shape(size)
    own = (-1,) * (len(sizes) - len(self.shape)) + self.shape
    shape = tuple([old if same(new, -1) else new for new, old in zip(sizes, own, strict=False)])
    return aliasing.view(movement.expand, self, {"shape": shape})


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` elements from `start` along one axis."""
    rank = len(input.shape)
    axis, start = as_axis(dim, rank, "narrow"), as_size(start)
    region = {
        "starts": replaced((0,) * rank, axis, start + input.shape[axis] if start < 0 else start),
        "sizes": replaced(input.shape, axis, as_size(length)),
        "steps": (1,) * rank,
    }
    return aliasing.view(movement.slice_, input, region)


def flip(input: Tensor, *dims: Sizes) -> Tensor:
    """Reverse along some axes."""
    chosen = as_shape(dims)
    return movement.flip(input, axes=as_axes(chosen, len(input.shape), "flip") if chosen else ())


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along an existing axis."""
    if not len(tensors):
        raise ShapeError("cat: expected at least one tensor, got none")
    parts = promoted(*tensors)
    # As in PyTorch, `tensor([])` joins anything.
    parts = [part for part in parts if not same(part.shape, (0,))] or parts
    return movement.concat(*parts, axis=as_axis(dim, len(parts[0].shape), "cat"))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return cat([unsqueeze(part, dim) for part in tensors], dim)
