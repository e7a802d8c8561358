"""Sliding windows, which convolution and pooling decompose into."""

from __future__ import annotations

import math
from typing import NamedTuple

from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import replaced
from tynx._primitives.indexing import index_add, take
from tynx._primitives.movement import pad, permute, reshape, unpad
from tynx._primitives.sources import fit, positions, zeros_as


class Window(NamedTuple):
    """How a window slides. Each field has one entry per spatial axis."""

    kernel: Shape
    strides: Shape
    pads_before: Shape
    pads_after: Shape
    dilations: Shape

    def counts(self, size: Shape) -> Shape:
        """How many windows fit along each axis of an input of this spatial shape."""
        if not size or any(len(field) != len(size) for field in self):
            raise ShapeError(f"expected a setting for each spatial axis of {size}, got {self}")
        counts = []
        for length, kernel, stride, before, after, dilation in zip(size, *self, strict=True):
            if kernel < 1 or stride < 1 or dilation < 1 or before < 0 or after < 0:
                raise ShapeError(f"expected positive sizes and no negative padding, got {self}")
            room = length + before + after - dilation * (kernel - 1) - 1
            if room < 0:
                raise ShapeError(f"expected an input that holds one {self}, got size {size}")
            counts.append(room // stride + 1)
        return tuple(counts)

    def _sources(self, axis: int, count: int, like: Tensor) -> Tensor:
        """The padded position that each (offset, window) pair reads along one axis."""
        offsets = positions(self.kernel[axis], like.device) * self.dilations[axis]
        starts = positions(count, like.device) * self.strides[axis]
        return reshape(offsets, shape=(self.kernel[axis], 1)) + starts

    def unfold(self, x: Tensor, fill: float = 0) -> Tensor:
        """`[n, c, *size]` as `[n, c, elements of a window, windows]`."""
        counts, rank = self.counts(x.shape[2:]), len(self.kernel)
        before, after = (0, 0, *self.pads_before), (0, 0, *self.pads_after)
        x = pad(x, before=before, after=after, value=fit(fill, x.dtype))
        for axis in reversed(range(rank)):
            x = take(x, self._sources(axis, counts[axis], x), axis=2 + axis)
        x = permute(x, axes=(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2)))
        return reshape(x, shape=(*x.shape[:2], math.prod(self.kernel), math.prod(counts)))

    def fold(self, columns: Tensor, size: Shape) -> Tensor:
        """The transpose of `unfold`: add each window's elements back where they came from."""
        counts, rank, lead = self.counts(size), len(self.kernel), columns.shape[:2]
        x = reshape(columns, shape=(*lead, *self.kernel, *counts))
        x = permute(x, axes=(0, 1, *(2 + a + half for a in range(rank) for half in (0, rank))))
        pairs = [kernel * count for kernel, count in zip(self.kernel, counts, strict=True)]
        x = reshape(x, shape=(*lead, *pairs))
        for axis in range(rank):
            length = size[axis] + self.pads_before[axis] + self.pads_after[axis]
            sources = reshape(self._sources(axis, counts[axis], x), shape=(pairs[axis],))
            x = index_add(
                zeros_as(x, replaced(x.shape, 2 + axis, length)), sources, x, axis=2 + axis
            )
        return unpad(x, (0, 0, *self.pads_before), (*lead, *size))
