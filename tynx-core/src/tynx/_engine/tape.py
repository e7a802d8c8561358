"""The nodes of the autograd tape. They save buffers, so later writes cannot corrupt them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tynx._engine.state import current
from tynx._engine.tensor import Shape, Tensor, wrap

if TYPE_CHECKING:
    from tynx._dtypes import DType
    from tynx._engine.primitive import Primitive
    from tynx.backend import Buffer, Settings

_clock = itertools.count()


def tape_time() -> int:
    """A number below the `order` of every later node."""
    return next(_clock)


class Dropped(list[Any]):
    """In the place of what a node saved, until `refill` computes that again."""

    def __init__(self, refill: Callable[[], None]) -> None:
        self.refill = refill


class TapeNode:
    """A step of the backward pass. `order` is greater than any parent's."""

    __slots__ = ("__weakref__", "hooks", "order", "parents", "saved")

    name = "operation"

    def __init__(self, parents: Sequence[TapeNode | None], saved: list[Buffer]) -> None:
        self.order = next(_clock)
        self.parents = parents
        self.hooks: tuple[Callable[[Tensor], Tensor | None], ...] = ()
        self.saved: list[Buffer] | None = saved
        """None once a backward pass has released it."""
        if current.trace is not None:
            current.trace.watch_node(self)

    def backward(self, gradient: Any, needs: Sequence[bool]) -> Sequence[Any]:
        """One gradient, or None, for each parent."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was saved. A node that saved nothing can run again, as in PyTorch."""
        if self.saved and any(buffer is not None for buffer in self.saved):
            self.saved = None

    def saved_buffers(self) -> list[Buffer]:
        if type(self.saved) is Dropped:
            self.saved.refill()
        if self.saved is None:
            raise RuntimeError(
                f"backward: the values saved for {self.name} were freed by an earlier backward; "
                "pass retain_graph=True to that one, or detach() what is carried between steps"
            )
        return self.saved

    def is_like(self, other: TapeNode) -> bool:
        """Whether another node is this step made again, so that what it saved would serve."""
        return other is not self and other.name == self.name

    def __repr__(self) -> str:
        return f"<{self.name} backward>"


class Leaf(TapeNode):
    """Where a gradient ends: the holder of a tensor's `.grad`."""

    __slots__ = ("grad",)

    def __init__(self) -> None:
        super().__init__((), [])
        self.grad: Tensor | None = None

    def read(self) -> Tensor | None:
        trace = current.trace
        return self.grad if trace is None else trace.read_grad(self)

    def write(self, grad: Tensor | None) -> None:
        if current.trace is None:
            self.grad = grad
        else:
            current.trace.write_grad(self, grad)


class OperationNode(TapeNode):
    """One application of a primitive."""

    __slots__ = ("device", "primitive", "settings", "specs")

    def __init__(
        self,
        primitive: Primitive,
        settings: Settings,
        operands: Sequence[Tensor],
        buffers: list[Buffer],
        output: Buffer,
        shape: Shape,
        dtype: DType,
    ) -> None:
        parents = [operand._node for operand in operands]
        if primitive.keeps_inputs:
            saved = buffers.copy()
        else:
            saved = [
                None if operand.dtype.is_floating_point else buffer
                for operand, buffer in zip(operands, buffers, strict=True)
            ]
            if primitive.keeps_other_factor:
                saved[0] = None if parents[1] is None else buffers[0]
                saved[1] = None if parents[0] is None else buffers[1]
        saved.append(output if primitive.keeps_output else None)
        super().__init__(parents, saved)
        self.primitive, self.settings, self.device = primitive, settings, operands[0].device
        self.specs = [(operand.shape, operand.dtype) for operand in operands] + [(shape, dtype)]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.primitive.name

    def is_like(self, other: TapeNode) -> bool:
        return super().is_like(other) and getattr(other, "specs", None) == self.specs

    def backward(self, gradient: Tensor, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        nodes = (*self.parents, self)
        *operands, output = [
            wrap(buffer, shape, dtype, self.device, node)
            for buffer, (shape, dtype), node in zip(
                self.saved_buffers(), self.specs, nodes, strict=True
            )
        ]
        assert self.primitive.gradient is not None
        gradients = self.primitive.gradient(gradient, output, needs, *operands, **self.settings)
        return [
            g.sum_to_size(operand.shape) if need and g is not None else None
            for g, operand, need in zip(gradients, operands, needs, strict=False)
        ]


class JointNode(TapeNode):
    """A step with several results. Its gradient is a dict by result, without the unused ones."""

    __slots__ = ()

    def result(self, index: int) -> TapeNode:
        """The node of one result."""
        return _ResultNode(self, index)


class _ResultNode(TapeNode):
    __slots__ = ("index",)

    def __init__(self, joint: JointNode, index: int) -> None:
        super().__init__((joint,), [])
        self.index = index

    def backward(self, gradient: Tensor, needs: Sequence[bool]) -> Sequence[Any]:
        return ({self.index: gradient},)
