"""The nodes of the autograd tape. They save buffers, so later writes cannot corrupt them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from tynx._engine.state import current
from tynx._engine.tensor import Tensor, wrap

if TYPE_CHECKING:
    from tynx._devices import Device
    from tynx._engine.plans import Plan
    from tynx.backend import Buffer, Settings

_clock = itertools.count()
_allocate: Any = object.__new__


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
        for buffer in self.saved or ():
            if buffer is not None:
                self.saved = None
                return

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
    """One application of a primitive. It saves each operand and then the result, or None."""

    __slots__ = ("plan", "settings")

    plan: Plan
    settings: Settings

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.plan.name

    @property
    def device(self) -> Device:
        return self.plan.device

    def is_like(self, other: TapeNode) -> bool:
        alike = super().is_like(other) and type(other) is OperationNode
        return alike and cast(OperationNode, other).plan.specs == self.plan.specs

    def backward(self, gradient: Tensor, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        plan, saved = self.plan, self.saved_buffers()
        device, rule = plan.device, plan.primitive.gradient
        operands = [
            wrap(buffer, shape, dtype, device, node)
            for buffer, (shape, dtype), node in zip(saved, plan.specs, self.parents, strict=False)
        ]
        output = wrap(saved[-1], plan.shape, plan.dtype, device, self)
        assert rule is not None
        gradients = rule(gradient, output, needs, *operands, **self.settings)
        is_eager = current.trace is None  # In a trace, to compare sizes would record a guard.
        shares: list[Tensor | None] = []
        for g, operand, need in zip(gradients, operands, needs, strict=False):
            if g is None or not need:
                shares.append(None)
            else:
                fits = is_eager and g.shape == operand.shape
                shares.append(g if fits else g.sum_to_size(operand.shape))
        return shares


def recorded(
    plan: Plan, settings: Settings, parents: Sequence[TapeNode | None], saved: list[Buffer]
) -> OperationNode:
    """A new node, made without `__init__`'s two calls. In a trace, the caller has it watched."""
    node: OperationNode = _allocate(OperationNode)
    node.order = next(_clock)
    node.parents = parents
    node.hooks = ()
    node.saved = saved
    node.plan = plan
    node.settings = settings
    return node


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
