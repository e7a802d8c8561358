"""The backward pass: an iterative walk of the tape, newest node first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from tynx._engine.aliasing import assign, copy_of
from tynx._engine.state import current, no_grad, set_grad_enabled, using
from tynx._engine.tape import Leaf, TapeNode
from tynx._engine.tensor import Tensor

_ORDER = attrgetter("order")


def reachable(
    roots: Iterable[TapeNode], stop: Callable[[TapeNode], bool] | None = None
) -> list[TapeNode]:
    """The nodes that gradients reach from `roots`, oldest first, not passing those that `stop`."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for parent in node.parents:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
    return sorted(seen, key=_ORDER)


def propagate(
    seeds: Sequence[tuple[TapeNode, Tensor]],
    targets: Collection[TapeNode] | None,
    *,
    retain_graph: bool,
    create_graph: bool,
    boundary: bool = False,
) -> dict[TapeNode, Tensor]:
    """The gradients that arrive at `targets`, or at every leaf if that is None.

    With `boundary`, the walk neither passes the targets nor runs their hooks.
    """
    stop = targets.__contains__ if boundary and targets is not None else None
    nodes = reachable((node for node, _ in seeds), stop)
    wanted = {node for node in nodes if type(node) is Leaf} if targets is None else set(targets)
    useful = set(wanted)
    steps = set()
    for node in nodes:
        if not (boundary and node in wanted) and not useful.isdisjoint(node.parents):
            useful.add(node)
            steps.add(node)
    if current.trace is not None and not boundary:
        current.trace.before_backward(steps, wanted)

    pending: dict[TapeNode, Any] = {}
    arrived = {}
    with using(grad_enabled=bool(create_graph), autocast=None):
        for node, seed in seeds:
            _accumulate(pending, node, seed)
        while nodes:
            node = nodes.pop()
            gradient = pending.pop(node, None)
            if gradient is None:
                continue
            if not (boundary and node in wanted):
                for hook in node.hooks:
                    replacement = hook(gradient)
                    gradient = gradient if replacement is None else replacement
            if node in wanted:
                arrived[node] = gradient
            if node in steps:
                needs = [parent in useful for parent in node.parents]
                shares = node.backward(gradient, needs)
                for parent, share, need in zip(node.parents, shares, needs, strict=False):
                    if need and parent is not None and share is not None:
                        _accumulate(pending, parent, share)
                if not retain_graph:
                    node.release()
    return arrived


def _accumulate(pending: dict[TapeNode, Any], node: TapeNode, share: Any) -> None:
    known = pending.get(node)
    if known is None:
        pending[node] = share
    else:
        pending[node] = known | share if type(share) is dict else known + share


def add_to_grad(leaf: Leaf, gradient: Tensor, create_graph: bool = False) -> None:
    """Add to a leaf's `.grad`: in place, unless the sum itself must be differentiable."""
    known = leaf.read()
    if known is None or create_graph:
        with set_grad_enabled(create_graph):
            leaf.write(copy_of(gradient if known is None else known + gradient))
    else:
        with no_grad():
            assign(known, known + gradient)
