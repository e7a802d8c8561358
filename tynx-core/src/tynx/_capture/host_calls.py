"""Python that runs in the middle of a graph, once in every call, as MPI's exchanges do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tynx._engine.primitive import Operand, Primitive
from tynx._engine.tensor import Tensor

Action = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Gives tensors of its operands' shapes and dtypes. Equal actions must compare equal."""


class HostCall(Primitive):
    """Its setting is the `action`. No backend sees it: a graph is cut in two there."""

    def _declare(self) -> None:
        """There is one for each count of operands, under one name."""


@functools.cache
def host_call(count: int) -> HostCall:
    def rule(*operands: Operand, action: Action) -> Any:
        results = [(x.shape, x.dtype) for x in operands]
        return results if count > 1 else results[0]

    def run(*operands: Tensor, action: Action) -> Any:
        results = action(operands)
        return results if count > 1 else results[0]

    return HostCall("host_call", rule, decomposition=run, results=count)
