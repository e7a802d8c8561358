"""A frozen plan that only computes, as a function from NumPy arrays to arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tynx._capture.plan import Plan
from tynx._capture.shapes import ShapePattern
from tynx._dim import evaluate
from tynx._engine.tensor import Shape

ArrayFunction = Callable[[Sequence[Any]], list[Any] | None]
"""Takes C-ordered arrays of certain shapes and dtypes, and gives None for any others."""


def _grouping(plan: Plan, function: ArrayFunction) -> ArrayFunction:
    """Put the results that belong in inner lists there."""
    if plan.is_plain:
        return function
    lengths = plan.lengths or ()

    def grouped(arrays: Sequence[Any]) -> list[Any] | None:
        if (results := function(arrays)) is None:
            return None
        rest = iter(results)
        return [next(rest) if n is None else list(islice(rest, n)) for n in lengths]

    return grouped


def array_function(
    plan: Plan, executable: Any, shapes: Sequence[Shape], dtypes: Sequence[Any]
) -> ArrayFunction:
    backend, slots = plan.capture.device._backend, plan.snapshot(())
    bound = executable.bind(slots) if hasattr(executable, "bind") else None
    native: ArrayFunction | None = getattr(bound, "attempt", None)
    if native is not None:
        return _grouping(plan, native)

    def function(arrays: Sequence[Any]) -> list[Any] | None:
        if len(arrays) != len(shapes):
            return None
        for x, shape, dtype in zip(arrays, shapes, dtypes, strict=True):
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
        arrays = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in arrays]
        if bound is not None:
            return list(bound.run(arrays))
        buffers = executable.run([*map(backend.from_numpy, arrays), *slots], ())
        return [x if x.flags.writeable else x.copy() for x in map(backend.to_numpy, buffers)]

    return _grouping(plan, function)


def resizer(plan: Plan, pattern: ShapePattern) -> Callable[[Any], ArrayFunction | None] | None:
    """A short way from arrays of new sizes to their function, if the backend binds sizes.

    It reads only the sizes that vary. The function itself refuses arrays that don't fit.
    """
    found, slots = plan.main.latest_resizable(), plan.snapshot(())
    if found is None or not hasattr(found[1], "bind"):
        return None
    lowered, executable = found
    if lowered.declined or not hasattr(executable.bind(slots), "attempt"):
        return None
    holds = " and ".join(["True", *plan.capture.scope.guards, *lowered.scope.guards])
    sizes_for = evaluate(pattern.reading(f"{lowered.formula} if {holds} else None"), {})

    def resized(arrays: Any) -> ArrayFunction | None:
        sizes = sizes_for(arrays)
        other = None if sizes is None else executable.resized(sizes)
        return None if other is None else _grouping(plan, other.bind(slots).attempt)

    return resized
