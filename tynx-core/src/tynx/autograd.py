"""Gradients on request, and operations with a hand-written backward."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tynx._engine.aliasing import copy_of
from tynx._engine.backward import add_to_grad, propagate
from tynx._engine.dispatch import settled
from tynx._engine.state import current, enable_grad, no_grad, set_grad_enabled
from tynx._engine.tape import JointNode, Leaf, TapeNode
from tynx._engine.tensor import Tensor, wrap
from tynx._errors import ShapeError
from tynx._primitives.sources import filled

__all__ = ["Function", "backward", "enable_grad", "grad", "no_grad", "set_grad_enabled"]

_Tensors = Tensor | Sequence[Tensor]
_Gradients = Tensor | Sequence[Tensor | None] | None


class _Pass(threading.local):
    endings: dict[Callable[[], None], None] | None = None


_pass = _Pass()


def after_backward(action: Callable[[], None]) -> None:
    """From a hook: call `action` once, when this `backward` has filled every `.grad`."""
    if _pass.endings is not None:
        _pass.endings[action] = None


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _node_of(tensor: Tensor, operation: str, role: str) -> TapeNode:
    node = settled(tensor)._node
    if node is None:
        raise RuntimeError(
            f"{operation}: expected {role} that requires grad, got a {tensor.dtype} tensor of "
            f"shape {tensor.shape} that does not: it was detached, made under no_grad, or "
            "depends on nothing that requires grad"
        )
    return node


def _seeds(
    outputs: _Tensors, gradients: _Gradients, operation: str
) -> list[tuple[TapeNode, Tensor]]:
    tensors = _listed(outputs)
    given = [None] * len(tensors) if gradients is None else _listed(gradients)
    if len(given) != len(tensors):
        raise ValueError(f"{operation}: expected {len(tensors)} gradients, got {len(given)}")
    seeds = []
    for output, gradient in zip(tensors, given, strict=True):
        node = _node_of(output, operation, "an output")
        if gradient is None and output.numel() == 1:
            gradient = filled(output.shape, 1, output.dtype, output.device)
        if gradient is None or gradient.shape != output.shape:
            got = "none" if gradient is None else gradient.shape
            raise ShapeError(
                f"{operation}: expected a scalar output, or a gradient of the output's shape "
                f"{output.shape}; got {got}"
            )
        seeds.append((node, gradient.to(output.dtype)))
    return seeds


def backward(
    tensors: _Tensors,
    grad_tensors: _Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: _Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or of `inputs`."""
    targets = None
    if inputs is not None:
        targets = [_node_of(x, "backward", "an input") for x in _listed(inputs)]
        for x in _listed(inputs):
            x.retain_grad()
    outer, endings = _pass.endings, dict[Callable[[], None], None]()
    _pass.endings = endings
    try:
        arrived = propagate(
            _seeds(tensors, grad_tensors, "backward"),
            targets,
            retain_graph=create_graph if retain_graph is None else retain_graph,
            create_graph=create_graph,
        )
    finally:
        _pass.endings = outer
    for node, gradient in arrived.items():
        if isinstance(node, Leaf):
            add_to_grad(node, gradient, create_graph)
    for action in endings:
        action()


def grad(
    outputs: _Tensors,
    inputs: _Tensors,
    grad_outputs: _Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` changes."""
    sources = _listed(inputs)
    targets = [_node_of(x, "grad", "an input") for x in sources]
    arrived = propagate(
        _seeds(outputs, grad_outputs, "grad"),
        targets,
        retain_graph=create_graph if retain_graph is None else retain_graph,
        create_graph=create_graph,
    )
    results: list[Tensor | None] = []
    for position, (x, node) in enumerate(zip(sources, targets, strict=True)):
        if node in arrived:
            with set_grad_enabled(create_graph):
                results.append(copy_of(arrived[node]))
        elif materialize_grads:
            results.append(filled(x.shape, 0, x.dtype, x.device))
        elif allow_unused:
            results.append(None)
        else:
            raise RuntimeError(
                f"grad: the outputs do not depend on input {position}; pass allow_unused=True "
                "to get None for it"
            )
    return tuple(results)


class _Kept:
    """A tensor that a context keeps. Its buffer is in the node's `saved`, like any other."""

    def __init__(self, tensor: Tensor, position: int) -> None:
        self.position, self.node = position, tensor._node
        self.spec = tensor.shape, tensor.dtype, tensor.device


class _Context:
    """What `Function.forward` hands to `Function.backward`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant_outputs: tuple[Tensor, ...] = ()
        self._fills_gradients = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, which finds them in `saved_tensors`."""
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Declare outputs that have no gradient."""
        self._constant_outputs = outputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None instead of zeros for an unused output."""
        self._fills_gradients = value


class _FunctionNode(JointNode):
    __slots__ = ("attributes", "function", "inputs", "outputs")

    def __init__(self, function: type[Function], args: Sequence[Any], outputs: list[Any]) -> None:
        super().__init__([settled(x)._node if isinstance(x, Tensor) else None for x in args], [])
        self.function = function
        self.inputs, self.outputs = (
            [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in values]
            for values in (args, outputs)
        )
        self.attributes: dict[str, Any] = {}

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function.__name__

    def keep(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.keep, value))
        if not isinstance(value, Tensor):
            return value
        value, saved = settled(value), self.saved_buffers()
        saved.append(value._cell.buffer)
        return _Kept(value, len(saved) - 1)

    def _restore(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._restore, value))
        if not isinstance(value, _Kept):
            return value
        return wrap(self.saved_buffers()[value.position], *value.spec, value.node)

    def backward(self, gradient: dict[int, Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
        context = _Context(())
        vars(context).update({name: self._restore(x) for name, x in self.attributes.items()})
        incoming = [
            filled(spec[0], 0, *spec[1:])
            if spec and index not in gradient and context._fills_gradients
            else gradient.get(index)
            for index, spec in enumerate(self.outputs)
        ]
        returned = self.function.backward(context, *incoming)
        shares = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(shares) < len(self.inputs):
            raise RuntimeError(
                f"{self.name}.backward: expected {len(self.inputs)} gradients, one for each "
                f"argument of forward; got {len(shares)}"
            )
        return [
            share.sum_to_size(spec[0]).to(spec[1]) if need and spec and share is not None else None
            for share, spec, need in zip(shares, self.inputs, needs, strict=False)
        ]


class Function:
    """Subclass with static `forward(ctx, *args)` and `backward(ctx, *grads)`; call `apply`.

    `forward` may omit `ctx` if the class defines `setup_context(ctx, inputs, output)`.
    """

    forward: ClassVar[Any]
    backward: ClassVar[Any]
    setup_context: ClassVar[Any] = None

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and put `backward` on the tape in place of its operations."""
        needs = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        context = _Context(needs)
        with no_grad():
            if cls.setup_context is None:
                returned = cls.forward(context, *args)
            else:
                returned = cls.forward(*args)
                cls.setup_context(context, args, returned)
            if not any(needs):
                return returned
            originals = list(returned) if isinstance(returned, tuple) else [returned]
            outputs = [copy_of(x) if isinstance(x, Tensor) else x for x in originals]
        if current.grad_enabled:
            node = _FunctionNode(cls, args, outputs)
            constant = set(map(id, vars(context).pop("_constant_outputs")))
            given = set(map(id, args))
            replacements = {}
            for index, (original, x) in enumerate(zip(originals, outputs, strict=True)):
                if isinstance(x, Tensor) and x.dtype.is_floating_point:
                    x._node = None if id(original) in constant else node.result(index)
                    if id(original) not in given:
                        replacements[id(original)] = x
            # A saved output must carry this node, or second derivatives would miss it.
            context.saved_tensors = tuple(replacements.get(id(x), x) for x in context.saved_tensors)
            node.attributes = {name: node.keep(value) for name, value in vars(context).items()}
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]
