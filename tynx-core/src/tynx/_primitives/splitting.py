"""Cutting a tensor into pieces whose gradients are joined in one step.

Each slice's own gradient is as large as the whole tensor, so n slices would cost n times that.
"""

from __future__ import annotations

from collections.abc import Sequence

from tynx._engine import aliasing
from tynx._engine.dispatch import apply, settled
from tynx._engine.tape import JointNode, TapeNode
from tynx._engine.tensor import Shape, Tensor
from tynx._primitives.checks import replaced
from tynx._primitives.movement import concat, slice_
from tynx._primitives.sources import zeros_as


class _SplitNode(JointNode):
    __slots__ = ("axis", "shapes")

    name = "split"

    def __init__(self, parent: TapeNode, axis: int, shapes: list[Shape]) -> None:
        super().__init__((parent,), [])
        self.axis, self.shapes = axis, shapes

    def backward(self, gradient: dict[int, Tensor], needs: Sequence[bool]) -> list[Tensor]:
        like = next(iter(gradient.values()))
        parts = [
            gradient[index] if index in gradient else zeros_as(like, shape)
            for index, shape in enumerate(self.shapes)
        ]
        return [concat(*parts, axis=self.axis)]


def pieces(x: Tensor, axis: int, sizes: Sequence[int], views: bool = False) -> list[Tensor]:
    """Consecutive slices of these sizes, which must add up to the size of the axis."""
    rank, start = len(x.shape), 0
    parts: list[Tensor] = []
    for size in sizes:
        region = {
            "starts": replaced((0,) * rank, axis, start),
            "sizes": replaced(x.shape, axis, size),
            "steps": (1,) * rank,
        }
        parts.append(aliasing.view(slice_, x, region) if views else apply(slice_, (x,), region))
        start += size
    parent = settled(x)._node
    if len(parts) > 1 and parent is not None and parts[0]._node is not None:
        joint = _SplitNode(parent, axis, [part.shape for part in parts])
        for index, part in enumerate(parts):
            part._node = joint.result(index)
    return parts
