"""A function that is traced once for all sizes, and optimised before it is differentiated.

An imported model is one of these. Its patterns are recognised on the forward graph alone, so that
training gets the fused primitives' own gradients.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tynx._capture import trees
from tynx._capture.capture import Capture, trace_call
from tynx._capture.function import remember
from tynx._capture.replay import Plan, Replay, inline
from tynx._capture.trace import Trace
from tynx._dim import hint
from tynx._engine.dispatch import settled
from tynx._engine.state import current, using
from tynx._engine.tensor import Tensor
from tynx._errors import CaptureError

DynamicAxes = Sequence[Mapping[int, Hashable]]
"""For each argument, a name for each axis whose size varies. Axes of one name share a symbol."""


class Staged:
    """Wraps `function(*tensors)`, which must be capturable whole.

    `simplify=False` leaves patterns unrecognised.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        dynamic: DynamicAxes = (),
        simplify: bool = True,
        precision: str = "float32",
    ) -> None:
        self._function, self._dynamic, self._simplify = function, dynamic, simplify
        self._precision = precision
        self._lock = threading.RLock()
        self._captures: dict[Any, list[Capture]] = {}
        self._plans: dict[Capture, Plan] = {}
        self._replays: dict[Any, list[Replay]] = {}
        self.trace_count = 0

    def __call__(self, *tensors: Tensor) -> Any:
        """Replay natively, or go through `apply` if a tape or a trace has to see the operations."""
        arguments = list(map(settled, tensors))
        is_watched = current.trace is not None or current.autocast is not None
        if is_watched or current.grad_enabled:
            capture, sizes = self.capture(*arguments)
            sources = (*arguments, *(shadow.origin for shadow in capture.slots))
            if is_watched or any(x._node is not None for x in sources):
                return inline(capture, arguments, sizes)
        return self.replay(*arguments)(arguments)

    def replay(self, *tensors: Tensor) -> Replay:
        """The compiled graph for tensors like these. It is good while its capture admits them."""
        signature = tuple([(x.shape, x.dtype, x.device) for x in tensors])
        for known in self._replays.get(signature, ()):
            if known.capture.admits(tensors):
                return known
        with self._lock:
            capture, sizes = self.capture(*tensors)
            if capture not in self._plans:
                cached = {each for group in self._captures.values() for each in group}
                self._plans = {each: plan for each, plan in self._plans.items() if each in cached}
                self._plans[capture] = Plan(capture)
            replay = Replay(self._plans[capture], sizes, self._precision)
            remember(self._replays, signature, replay)
        return replay

    def capture(self, *tensors: Tensor) -> tuple[Capture, dict[str, int]]:
        """The optimised program for tensors like these, and the values of its symbols."""
        names: list[tuple[Hashable, int]] = []

        def symbol(name: Hashable, size: int) -> str:
            known = (i for i, (other, n) in enumerate(names) if other == name and n == size)
            index = next(known, len(names))
            names[index : index + 1] = [(name, size)]
            return f"s{index}"

        patterns = []
        for position, tensor in enumerate(tensors):
            axes = self._dynamic[position] if position < len(self._dynamic) else {}
            shape = [
                symbol(axes[a], n) if a in axes else int(n) for a, n in enumerate(tensor.shape)
            ]
            patterns.append(tuple(shape))
        sizes = {f"s{index}": size for index, (_, size) in enumerate(names)}
        signature = tuple([(p, x.dtype, x.device) for p, x in zip(patterns, tensors, strict=True)])
        with self._lock:
            for known in self._captures.get(signature, ()):
                if known.admits(tensors) and known.scope.admits(sizes):
                    return known, sizes
            capture = self._trace(tensors, patterns, sizes)
            remember(self._captures, signature, capture)
        # The sizes may be an outer trace's, which must take on this one's guards.
        capture.scope.admits(sizes)
        return capture, sizes

    def _trace(
        self, tensors: Sequence[Tensor], patterns: Sequence[Any], sizes: Mapping[str, int]
    ) -> Capture:
        trace = Trace(strict=True, defers_autograd=True)
        symbols = {name: trace.scope.symbol(hint(size)) for name, size in sizes.items()}
        shapes = [tuple([symbols.get(size, size) for size in pattern]) for pattern in patterns]
        call: Any = tuple(tensors), {}
        tree = trees.flatten(call, [])
        self.trace_count += 1
        with using(autocast=None):
            traced = trace_call(self._function, call, tree, tensors, shapes, trace, self._simplify)
        capture = traced.capture
        if capture is None:
            raise CaptureError("cannot capture a function that keeps a tensor outside its results")
        return capture
