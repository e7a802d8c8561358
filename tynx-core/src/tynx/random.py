"""The default generator under the names of `torch.random`, and blocks with a stream apart."""

from __future__ import annotations

import contextlib
import operator

import numpy as np

from tynx._devices import Device
from tynx._engine.state import using
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import upload
from tynx._random import Generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "seed", "seeded", "set_rng_state"]


class _Restarted(Generator):
    """Its state is made in the open trace, if there is one, so that each replay starts afresh."""

    def __init__(self, seed: int) -> None:
        self._states = {}
        self._start = np.array([seed % 2**32, seed >> 32, 0], np.uint32)

    def _state(self, device: Device) -> Tensor:
        if device not in self._states:
            self._states[device] = upload(self._start, device)
        return self._states[device]


def seeded(seed: int | None) -> contextlib.AbstractContextManager[object]:
    """A block in which this thread draws what it would after `manual_seed(seed)`.

    The default generator is left as it was. With None, the block draws from it as usual.
    """
    if seed is None:
        return contextlib.nullcontext()
    return using(generator=_Restarted(operator.index(seed) % 2**64))
