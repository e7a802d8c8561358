"""Running a decoder over tokens, a few at a time, with its cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx.extend.arrays import slice_axis
from tynx_onnx._ir.values import Value, as_array, as_tensor
from tynx_onnx._language.network import Network
from tynx_onnx._language.roomy import RoomyStepper
from tynx_onnx._language.sampling import Sampler
from tynx_onnx._language.wiring import IDS, MASK

_PROMPT_CHUNK = 512
"""A long prompt is read in parts, so that its activations take bounded memory."""
_LEAST_ROOM = 512


class Cache(NamedTuple):
    """What the decoder has computed from the first `length` tokens, which stays as it is."""

    length: int
    values: Sequence[Any]
    room: int = 0
    """The positions that its tensors have, if those are not just `length`."""

    def with_room(self, room: int) -> Cache:
        """Only attention's keys and values, whose third axis grows, can be given room."""
        if room == self.room:
            return self
        values = [slice_axis(x, 2, 0, self.length) for x in self.values]
        if room:
            values = [tynx.nn.functional.pad(x, (0, 0, 0, room - self.length)) for x in values]
        return Cache(self.length, values, room)


EMPTY = Cache(0, ())


class _Stepper:
    def __init__(self, network: Network, cache_keys: Sequence[str]) -> None:
        self.network, self._runner = network, network.stepper(cache_keys)

    def __call__(self, tokens: Sequence[int], cache: Cache) -> tuple[NDArray[Any], Cache]:
        network, total = self.network, cache.length + len(tokens)
        shapes, dtypes = network.leading_shapes(1, len(tokens), total), network.leading_dtypes()
        arrays = {}
        for name, shape, dtype in zip(network.leading, shapes, dtypes, strict=True):
            arrays[name] = array = np.empty(shape, dtype)
            array[...] = (
                tokens if name == IDS else 1 if name == MASK else range(cache.length, total)
            )
        given: list[Value] = [tynx.from_numpy(x, device=network.device) for x in arrays.values()]
        with tynx.no_grad():
            given += cache.with_room(0).values if cache.length else network.empty_cache(1)
            logits, *values = self._runner(given)
        scores = as_array(logits).reshape(-1).astype(np.float32, copy=False)
        return scores, Cache(total, values)


class Decoder:
    """`later` is the network for the tokens after a prompt, where that is another one."""

    def __init__(self, first: Network, later: Network | None) -> None:
        self._slots = list((later or first).wiring.slots.values())
        keys = list((later or first).wiring.slots)
        if missing := [key for key in keys if key not in first.wiring.presents]:
            raise ValueError(
                f"expected the prompt's model to give the cache, but it lacks {missing[0]!r}"
            )
        self._first = _Stepper(first, keys)
        self._later = self._first if later is None else _Stepper(later, keys)
        # A graph that was exported for later tokens has seen only one at a time.
        self._takes_one_token = later is not None or first.wiring.takes_one_token
        self._switch, self._device = first.switch_length, first.device
        # A CPU binds new sizes for next to nothing. A GPU would have to plan its kernels again.
        is_cpu = tynx.device(first.device).type == "cpu"
        self._roomy = None if is_cpu else RoomyStepper.of(later or first)

    def next_token(
        self, tokens: Sequence[int], cache: Cache, sampler: Sampler
    ) -> tuple[int, Cache]:
        """The token after `tokens`, and their cache, given the cache of the first few."""
        # A sampler's first token makes a new cache, so no two generations write into one.
        is_later = sampler.vocabulary and cache.length != self._switch
        if self._roomy is None or not is_later:
            logits, cache = self._advance(tokens, cache)
            return sampler(logits), cache
        cache = cache.with_room(max(1 << cache.length.bit_length(), _LEAST_ROOM))
        token = self._roomy(tokens[-1], cache.length, cache.values, sampler)
        return token, cache._replace(length=len(tokens))

    def _advance(self, tokens: Sequence[int], cache: Cache) -> tuple[NDArray[Any], Cache]:
        if not self._slots or (cache.length > self._switch) != (len(tokens) > self._switch):
            cache = EMPTY
        while True:
            stepper = self._later if cache.length else self._first
            if stepper.network.wiring.takes_one_token or (cache.length and self._takes_one_token):
                end = cache.length + 1
            elif self._takes_one_token or not self._slots:
                end = len(tokens)
            elif not cache.length and len(tokens) > self._switch:
                end = int(self._switch) + 1
            else:
                end = cache.length + _PROMPT_CHUNK
            logits, cache = stepper(tokens[cache.length : end], cache)
            if cache.length == len(tokens):
                return logits, cache

    def reused(self, cache: Cache, known: Sequence[int], tokens: Sequence[int]) -> Cache:
        """What serves `tokens`, of a cache that was made from `known`."""
        limit = min(cache.length, len(tokens) - 1)
        shared = next((i for i in range(limit) if known[i] != tokens[i]), limit)
        if self._takes_one_token and len(tokens) - shared > len(tokens) // 8 + 1:
            return EMPTY  # Reading the whole prompt at once is quicker.
        if shared == cache.length:
            return cache
        axes = [slot.axis for slot in self._slots if slot.axis is not None]
        # A recurrent state cannot be turned back.
        if not shared or len(axes) < len(self._slots) or shared <= self._switch < cache.length:
            return EMPTY
        tensors = [as_tensor(value, self._device) for value in cache.values]
        return Cache(
            shared, [slice_axis(x, a, 0, shared) for x, a in zip(tensors, axes, strict=True)]
        )
