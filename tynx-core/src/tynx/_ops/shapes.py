"""Reshaping, reordering and joining. As in PyTorch, most results are views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tynx._dim import hint, same
from tynx._engine import aliasing
from tynx._engine.shortcuts import shortcut, unary_shortcut
from tynx._engine.tensor import Shape, Tensor, local
from tynx._errors import ShapeError
from tynx._ops.arguments import Axes, Sizes, as_axes, as_axis, as_shape, as_size, numpy_names
from tynx._ops.conversion import clone
from tynx._ops.promotion import promoted
from tynx._ops.strides import is_contiguous, reshapes_in_place
from tynx._primitives import checks, movement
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


def reshape(input: Tensor, *sizes: Sizes, shape: Sizes = ()) -> Tensor:
    """The same elements in another shape, where one size may be -1. A view if PyTorch's is."""
    if input._view is None and sizes and not isinstance(sizes[0], str):
        return view(input, *sizes)
    settings = {"shape": _resolved(sizes or (shape,), input.shape)}
    if input._view is None or reshapes_in_place(local(input), settings["shape"]):
        return aliasing.view(movement.reshape, input, settings)
    return movement.reshape(input, **settings)


@shortcut
def view(self: Tensor, *shape: Sizes) -> Tensor:
    """`reshape` that is always a view. Unlike PyTorch's, it takes any layout."""
    if shape and isinstance(shape[0], str):
        raise TypeError(f"view: expected sizes, got {shape[0]!r}; bits cannot be reinterpreted")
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


@shortcut
@numpy_names
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of size 1."""
    axis = as_axis(dim, len(input.shape) + 1, "unsqueeze")
    return view(input, (*input.shape[:axis], 1, *input.shape[axis:]))


@shortcut
@numpy_names
def squeeze(input: Tensor, dim: Axes = None) -> Tensor:
    """Drop the axes of size 1, or those of them in `dim`."""
    axes = as_axes(dim, len(input.shape), "squeeze")
    return view(input, [n for axis, n in enumerate(input.shape) if axis not in axes or n != 1])


@shortcut
def permute(input: Tensor, *order: Sizes, dims: Sizes = ()) -> Tensor:
    """Reorder the axes."""
    rank = len(input.shape)
    axes = tuple([as_axis(dim, rank, "permute") for dim in as_shape(order or (dims,))])
    return aliasing.view(movement.permute, input, {"axes": axes})


@shortcut
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two axes."""
    first, second = (as_axis(dim, len(input.shape), "transpose") for dim in (dim0, dim1))
    swap = {first: second, second: first}
    axes = tuple([swap.get(axis, axis) for axis in range(len(input.shape))])
    return aliasing.view(movement.permute, input, {"axes": axes})


@unary_shortcut
def reversed_axes(input: Tensor) -> Tensor:
    return permute(input, range(len(input.shape))[::-1])


@unary_shortcut
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if len(input.shape) > 2:
        raise ShapeError(f"t: expected at most 2 dims, got shape {input.shape}")
    return transpose(input, 0, -1)


@shortcut
def expand(self: Tensor, *size: Sizes) -> Tensor:
    """Broadcast to a shape, where -1 keeps a size."""
    sizes = as_shape(size)
    if len(sizes) < len(self.shape):
        raise ShapeError(f"expand: expected a size for each axis of {self.shape}, got {sizes}")
    own = (-1,) * (len(sizes) - len(self.shape)) + self.shape
    shape = tuple([old if same(new, -1) else new for new, old in zip(sizes, own, strict=False)])
    return aliasing.view(movement.expand, self, {"shape": shape})


@shortcut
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


def flip(input: Tensor, *axes: Sizes, dims: Sizes = ()) -> Tensor:
    """Reverse along some axes."""
    chosen = as_shape(axes or (dims,))
    return movement.flip(input, axes=as_axes(chosen, len(input.shape), "flip") if chosen else ())


def _expect_tensors(operation: str, tensors: Sequence[Tensor]) -> None:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{operation}: expected a list or tuple of Tensors, got one Tensor")
    if not len(tensors):
        raise ShapeError(f"{operation}: expected at least one tensor, got none")
    for part in tensors:
        if not isinstance(part, Tensor):
            raise TypeError(f"{operation}: expected Tensors, got a {type(part).__name__}")


@numpy_names
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along an existing axis."""
    _expect_tensors("cat", tensors)
    is_alike = len({(part.dtype, part.device) for part in tensors}) == 1
    parts = list(tensors) if is_alike else promoted(*tensors)
    # As in PyTorch, `tensor([])` joins anything.
    parts = [part for part in parts if not same(part.shape, (0,))] or parts
    return movement.concat(*parts, axis=as_axis(dim, len(parts[0].shape), "cat"))


@numpy_names
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    _expect_tensors("stack", tensors)
    for part in tensors:
        if part.shape != tensors[0].shape:
            raise ShapeError(f"stack: expected one shape, got {tensors[0].shape} and {part.shape}")
    return cat([unsqueeze(part, dim) for part in tensors], dim)


def view_as(self: Tensor, other: Tensor) -> Tensor:
    """A view in `other`'s shape."""
    return view(self, other.shape)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """The same elements in `other`'s shape."""
    return reshape(self, other.shape)


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """Broadcast to `other`'s shape."""
    return expand(self, other.shape)


def broadcast_to(input: Tensor, size: Sizes) -> Tensor:
    """Broadcast to a shape."""
    return expand(input, size)


def broadcast_shapes(*shapes: Sizes) -> Shape:
    """The shape that all of these broadcast to."""
    return reduce(checks.broadcast_shapes, (as_shape((shape,)) for shape in shapes), ())


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors in their common shape."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple([expand(x, shape) for x in tensors])


def ravel(input: Tensor) -> Tensor:
    """The elements along one axis."""
    return reshape(input, math.prod(input.shape))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one axis into several, where one size may be -1."""
    axis = as_axis(dim, len(input.shape), "unflatten")
    parts = _resolved((sizes,), input.shape[axis : axis + 1])
    return view(input, replaced(input.shape, axis, *parts))


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    """Move axes to new places. The others keep their order."""
    rank = len(input.shape)
    old, new = (
        [as_axis(d, rank, "movedim") for d in as_shape((x,))] for x in (source, destination)
    )
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ShapeError(f"movedim: expected distinct dims in pairs, got {source}, {destination}")
    moved, others = dict(zip(new, old, strict=True)), (a for a in range(rank) if a not in old)
    return permute(input, [moved[axis] if axis in moved else next(others) for axis in range(rank)])


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One position of an axis, which is dropped."""
    return input[(*[slice(None)] * as_axis(dim, len(input.shape), "select"), index)]


def atleast_1d(input: Tensor) -> Tensor:
    """`input`, with an axis if it has none."""
    return input if input.shape else view(input, 1)


def atleast_2d(input: Tensor) -> Tensor:
    """`input`, as a row if it has fewer than two axes."""
    return input if len(input.shape) > 1 else view(input, 1, math.prod(input.shape))


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along axis 1, or along the only axis."""
    parts = [atleast_1d(part) for part in tensors]
    return cat(parts, int(any(len(part.shape) > 1 for part in parts)))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along axis 0, with vectors as rows."""
    return cat([atleast_2d(part) for part in tensors])


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along axis 1, with vectors as columns."""
    return cat([x if len(x.shape) > 1 else view(x, math.prod(x.shape), 1) for x in tensors], 1)
