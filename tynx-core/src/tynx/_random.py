"""Random numbers. The state is a tensor, so a stream is the same eager or captured, anywhere."""

from __future__ import annotations

import operator
import os
from typing import Any

import numpy as np

from tynx import _dtypes
from tynx._devices import Device, as_device
from tynx._engine.aliasing import assign
from tynx._engine.state import current, no_grad, state_lock
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.tracing import graph_break, outside_trace
from tynx._engine.transfer import download, upload
from tynx._errors import ShapeError
from tynx._primitives.random import random_uniform

_NEXT_DRAW = np.array([0, 0, 1], np.uint32)


class Generator:
    """A stream of random numbers. Each backend draws from its own copy of the stream."""

    def __init__(self, device: str | None = None) -> None:
        self._states: dict[Device, Tensor] = {}
        self._start = np.frombuffer(os.urandom(8) + bytes(4), np.uint32)

    def _restart(self, words: Any) -> None:
        graph_break("seeding a generator, or setting its state")
        self._start = np.array(words, np.uint32)
        with state_lock:
            for device, state in self._states.items():
                assign(state, upload(self._start, device))

    def _state(self, device: Device) -> Tensor:
        if device not in self._states:
            with outside_trace():
                self._states.setdefault(device, upload(self._start, device))
        return self._states[device]

    def manual_seed(self, seed: int) -> Generator:
        """Start the stream of this seed."""
        seed = operator.index(seed) % 2**64
        self._restart([seed % 2**32, seed >> 32, 0])
        return self

    def seed(self) -> int:
        """Start the stream of an unpredictable seed, and return that seed."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed of the present stream."""
        return int(self._start[0]) | int(self._start[1]) << 32

    def get_state(self) -> Tensor:
        """The seed's two words, and the most draws that any backend has made."""
        states = [download(state) for state in self._states.values()]
        return upload(max([self._start, *states], key=lambda words: words[2]), as_device(None))

    def set_state(self, new_state: Tensor) -> Generator:
        """Go on, on every backend, from what `get_state` gave."""
        if new_state.shape != (3,) or new_state.dtype is not _dtypes.uint32:
            got = f"{new_state.dtype} {new_state.shape}"
            raise ShapeError(f"set_state: expected uint32 of shape (3,), got {got}")
        self._restart(download(new_state))
        return self


default_generator = Generator()
manual_seed = default_generator.manual_seed
seed = default_generator.seed
initial_seed = default_generator.initial_seed
get_rng_state = default_generator.get_state
set_rng_state = default_generator.set_state


def uniform(shape: Shape, device: Device, generator: Generator | None = None) -> Tensor:
    """One draw: float32 values in [0, 1), with 24 random bits each."""
    state = (generator or current.generator or default_generator)._state(device)
    with no_grad(), state_lock:
        drawn = state.clone()
        assign(state, state + upload(_NEXT_DRAW, device))
    return random_uniform(drawn, shape=shape)
