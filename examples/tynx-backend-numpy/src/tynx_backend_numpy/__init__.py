"""A complete tynx backend in NumPy, written as a third party would write one.

It runs the required primitives only. Core supplies the rest: the optional primitives, autograd,
capture and ONNX.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tynx.backend import Settings, Spec, hookimpl

from .kernels import KERNELS, Array

__all__ = ["NumpyBackend", "tynx_backend"]


class NumpyBackend:
    """Buffers are NumPy arrays that are never written to, so results may be views of operands."""

    contract_version = 1
    dtypes = frozenset(
        {"bool", "float16", "float32", "float64"}
        | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    )

    def from_numpy(self, array: Array) -> Array:
        return array.copy()

    def to_numpy(self, buffer: Array) -> Array:
        view = buffer.view()
        view.flags.writeable = False
        return view

    def accepts(self, primitive: str, inputs: Sequence[Spec], settings: Settings) -> bool:
        return False

    def run(self, primitive: str, inputs: Sequence[Array], settings: Settings) -> Array:
        kernel = KERNELS.get(primitive)
        if kernel is None:
            raise NotImplementedError(f"the numpy backend has no primitive {primitive!r}")
        # Overflow and NaN are results here, not warnings. NumPy turns 0-d results into scalars.
        with np.errstate(all="ignore"):
            return np.asarray(kernel(*inputs, **settings))

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def describe(self) -> Mapping[str, str]:
        return {"numpy": np.__version__}


@hookimpl
def tynx_backend(index: int | None) -> NumpyBackend:
    if index not in (None, 0):
        raise RuntimeError(f"the numpy backend has one device, not {index + 1}: ask for 'numpy'")
    return NumpyBackend()
