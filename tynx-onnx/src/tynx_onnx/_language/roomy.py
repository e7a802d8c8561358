"""Tokens on a GPU. No size changes from one to the next, and only the token itself comes back.

The cache has spare room, into which each token's keys and values are written in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend.graph import Staged
from tynx_onnx._ir.values import as_tensor
from tynx_onnx._language.network import Network
from tynx_onnx._language.sampling import Method, Sampler, choose
from tynx_onnx._language.wiring import IDS, MASK
from tynx_onnx._runtime.runner import Runner
from tynx_onnx._runtime.segment import Tracing


class RoomyStepper:
    def __init__(self, network: Network, runner: Runner, tracing: Tracing) -> None:
        self._network, self._runner, self._tracing = network, runner, tracing
        self._steps: dict[Method, Staged] = {}

    @classmethod
    def of(cls, network: Network) -> RoomyStepper | None:
        """None unless the network can write into such a cache, and is captured as one graph."""
        runner = network.roomy_stepper()
        if runner is None or (segment := runner.only_segment) is None or segment.reads:
            return None
        return cls(network, runner, segment.tracing)

    def __call__(self, token: int, position: int, cache: Sequence[Tensor], sampler: Sampler) -> int:
        """The token after this one, whose keys and values go into `cache` at `position`."""
        method, device, tracing = sampler.method, self._network.device, self._tracing
        if method not in self._steps:
            step = partial(_step, self._network, self._runner, method)
            dynamic = [{}, {}, *[{2: "room"}] * len(cache)]
            self._steps[method] = Staged(
                step, dynamic, tracing.simplify, tracing.precision, frozen=tracing.is_frozen
            )
        arrays = np.array([token, position], np.int32), sampler.numbers()
        given = [tynx.from_numpy(x, device=device) for x in arrays]
        with tynx.no_grad():
            chosen, highest = self._steps[method].update(given, [*cache, sampler.seen_on(device)])
        return sampler.accepted(int(chosen), float(highest))


def _step(
    network: Network, runner: Runner, method: Method, both: Tensor, numbers: Tensor, *state: Tensor
) -> list[Tensor]:
    (*cache, seen), token, position = state, both[:1], both[1:]
    forms = zip(network.leading_shapes(1, 1, 1), network.leading_dtypes(), strict=True)
    leading = [
        (token if name == IDS else position).to(dtype).expand(shape)
        for name, (shape, dtype) in zip(network.leading, forms, strict=True)
        if name != MASK
    ]
    logits, *cache = (as_tensor(x, network.device) for x in runner([position, *leading, *cache]))
    chosen, highest, seen = choose(logits.float().flatten(), seen, numbers, method)
    return [chosen, highest, *cache, seen]
