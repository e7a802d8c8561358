"""Cutting tensors into pieces, and building larger ones by repeating or shifting them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from tynx._dim import same, size_max, size_min
from tynx._engine.composites import composite
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops import shapes
from tynx._ops.arguments import Sizes, as_axis, as_shape, as_size, numpy_names
from tynx._ops.sorting import searchsorted
from tynx._ops.validation import checked
from tynx._primitives import movement
from tynx._primitives.checks import replaced
from tynx._primitives.indexing import take
from tynx._primitives.sources import positions
from tynx._primitives.splitting import pieces


def _axis_of(input: Tensor, dim: int, operation: str) -> int:
    if not input.shape:
        raise ShapeError(f"{operation}: expected a tensor of 1 dim or more, got a 0-d one")
    return as_axis(dim, len(input.shape), operation)


@numpy_names
def split(
    tensor: Tensor, split_size: Sizes = (), dim: int = 0, *, split_size_or_sections: Sizes = ()
) -> tuple[Tensor, ...]:
    """Views of the listed sizes, or of one size with a smaller one at the end."""
    split_size = split_size_or_sections or split_size  # The function's and the method's names.
    axis = _axis_of(tensor, dim, "split")
    total = tensor.shape[axis]
    if isinstance(split_size, Sequence):
        sizes = list(as_shape((split_size,)))
    elif split_size > 0:
        size = as_size(split_size)
        whole = max(int(-(-total // size)), 1) - 1
        sizes = [size] * whole + [total - size * whole]
    else:
        sizes = [split_size]
    if sum(sizes) != total:
        raise ShapeError(f"split: expected sizes that add up to {total}, got {split_size}")
    return tuple(pieces(tensor, axis, sizes, views=True))


@numpy_names
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of one size, with a smaller one at the end."""
    if chunks < 1:
        raise ValueError(f"chunk: expected 1 chunk or more, got {chunks}")
    total = input.shape[_axis_of(input, dim, "chunk")]
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@numpy_names
def tensor_split(input: Tensor, indices_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Views between the listed positions, or this many whose sizes differ by at most 1."""
    axis, cuts = _axis_of(input, dim, "tensor_split"), indices_or_sections
    if isinstance(cuts, Tensor):
        cuts = cuts.tolist()
    if not isinstance(cuts, Sequence):
        if cuts < 1:
            raise ValueError(f"tensor_split: expected 1 section or more, got {cuts}")
        size, extra = input.shape[axis] // cuts, input.shape[axis] % cuts
        cuts = [size * index + size_min(index, extra) for index in range(1, cuts)]
    lead = (slice(None),) * axis
    return tuple([input[(*lead, slice(a, b))] for a, b in pairwise([None, *cuts, None])])


@numpy_names
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position of an axis, which is dropped."""
    axis = _axis_of(input, dim, "unbind")
    parts = pieces(input, axis, [1] * input.shape[axis], views=True)
    return tuple([shapes.view(part, replaced(input.shape, axis)) for part in parts])


@composite
def repeat(self: Tensor, *repeats: Sizes) -> Tensor:
    """Copies of the whole tensor: so many along each axis, with new axes in front if need be."""
    counts = as_shape(repeats)
    if len(counts) < len(self.shape):
        raise ShapeError(f"repeat: expected a count for each axis of {self.shape}, got {counts}")
    sizes = (1,) * (len(counts) - len(self.shape)) + self.shape
    pairs = list(zip(counts, sizes, strict=True))
    wide = [(size,) if same(count, 1) else (count, size) for count, size in pairs]
    narrow = tuple([n for axes in wide for n in (1, axes[-1])[-len(axes) :]])
    copies = movement.expand(movement.reshape(self, shape=narrow), shape=sum(wide, ()))
    return movement.reshape(copies, shape=tuple([count * size for count, size in pairs]))


def tile(input: Tensor, *counts: Sizes, dims: Sizes = ()) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    given = as_shape(counts or (dims,))
    return repeat(input, (1,) * (len(input.shape) - len(given)) + given)


@numpy_names
def repeat_interleave(
    input: Tensor, repeats: int | Tensor, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each element several times in a row. Without `output_size`, a tensor of counts is read."""
    x = shapes.ravel(input) if dim is None else input
    axis = _axis_of(x, dim or 0, "repeat_interleave")
    size = x.shape[axis]
    if not isinstance(repeats, Tensor):
        count = as_size(repeats)
        single = movement.reshape(x, shape=replaced(x.shape, axis, size, 1))
        copies = movement.expand(single, shape=replaced(x.shape, axis, size, count))
        return movement.reshape(copies, shape=replaced(x.shape, axis, size * count))
    counts = shapes.expand(repeats, size)
    total = int(counts.sum()) if output_size is None else output_size
    fits = (counts >= 0).all() & (counts.sum() == total)
    counts = checked(counts, fits, "repeat_interleave: expected counts of 0 or more that fill it")
    sources = searchsorted(counts.cumsum(0), positions(total, x.device), right=True)
    return take(x, sources, axis=axis)


def roll(input: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """Shift along some axes, or the flattened tensor. What falls off comes in at the other end."""
    if dims is None:
        return roll(shapes.ravel(input), shifts, 0).reshape(input.shape)
    amounts, axes = as_shape((shifts,)), as_shape((dims,))
    if len(amounts) != len(axes):
        raise ShapeError(f"roll: expected a shift for each of the dims {dims}, got {shifts}")
    for amount, dim in zip(amounts, axes, strict=True):
        axis = _axis_of(input, dim, "roll")
        size = input.shape[axis]
        wrapped = amount % size_max(size, 1)
        input = movement.concat(*pieces(input, axis, [size - wrapped, wrapped])[::-1], axis=axis)
    return input


def fliplr(input: Tensor) -> Tensor:
    """Reverse the columns."""
    return shapes.flip(input, 1)


def flipud(input: Tensor) -> Tensor:
    """Reverse the rows."""
    return shapes.flip(input, _axis_of(input, 0, "flipud"))


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn `k` quarter turns, from the first of `dims` toward the second."""
    first, second = dims
    flipped = shapes.flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return shapes.transpose(flipped, first, second) if k % 2 else flipped


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` elements, `step` apart, along a new last axis. A copy, not a view."""
    axis = _axis_of(self, dimension, "unfold")
    if size > self.shape[axis] or step < 1:
        raise ShapeError(
            f"unfold: expected a size of at most {self.shape[axis]} and a positive step, got "
            f"{size} and {step}"
        )
    starts = positions((self.shape[axis] - size) // step + 1, self.device) * step
    windows = take(self, starts.unsqueeze(1) + positions(size, self.device), axis=axis)
    return shapes.movedim(windows, axis + 1, -1)


@numpy_names
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The difference between neighbours, taken `n` times."""
    axis = _axis_of(input, dim, "diff")
    x = shapes.cat([part for part in (prepend, input, append) if part is not None], axis)
    for _ in range(n):
        size = size_max(x.shape[axis] - 1, 0)
        later, earlier = (shapes.narrow(x, axis, at, size) for at in (x.shape[axis] - size, 0))
        x = later ^ earlier if x.dtype == "bool" else later - earlier
    return x


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector, repeated along the axes of the others. "xy" swaps the first two axes."""
    if indexing not in ("ij", "xy"):
        raise ValueError(f'meshgrid: expected indexing "ij" or "xy", got {indexing!r}')
    vectors = [x for each in tensors for x in ([each] if isinstance(each, Tensor) else each)]
    if any(len(x.shape) > 1 for x in vectors):
        raise ShapeError(f"meshgrid: expected vectors, got shapes {[x.shape for x in vectors]}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        shapes.view(x, replaced((1,) * len(axes), axis, math.prod(x.shape)))
        for x, axis in zip(vectors, axes, strict=True)
    ]
    return shapes.broadcast_tensors(*lines)
