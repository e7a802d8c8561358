"""A graph from arrays to arrays, all of which cross the bus together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tynx.backend import Spec

from ._eager import EagerBackend
from ._plan import Buffer


class Bound(NamedTuple):
    backend: EagerBackend
    graph: Callable[[Sequence[Buffer], Sequence[int]], Sequence[Buffer]]
    inputs: Sequence[Spec]
    """Those that come as arrays."""
    last_inputs: Sequence[Buffer]

    def attempt(self, arrays: Sequence[Any]) -> list[NDArray[Any]] | None:
        specs = self.inputs
        if len(arrays) != len(specs) or not all(map(_fits, arrays, specs)):
            return None
        buffers = [*self.backend.upload(arrays), *self.last_inputs]
        return self.backend.download(self.graph(buffers, ()))

    def run(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        results = self.attempt([np.require(np.asarray(x), requirements=("C", "A")) for x in arrays])
        if results is None:
            wanted, got = (
                ", ".join(f"{x.dtype}{list(x.shape)}" for x in side) or "nothing"
                for side in (self.inputs, arrays)
            )
            raise ValueError(f"the graph takes {wanted}, and got {got}")
        return results


def _fits(array: Any, spec: Spec) -> bool:
    return (
        type(array) is np.ndarray
        and array.shape == tuple(spec.shape)
        and array.dtype == spec.dtype
        and array.flags.c_contiguous
    )
