"""Recurrent cells in tensor code, for those that the `recurrent` primitive lacks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tynx import Tensor
from tynx.extend.arrays import keep_where, positions, slice_axis, transposed, zeros_as
from tynx.extend.graph import Staged, is_tracing
from tynx.extend.primitives import concat, flip, where
from tynx_onnx._operators import activations, legacy
from tynx_onnx._operators.common import along, clamped, reshaped
from tynx_onnx._operators.shapes import pieces

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": activations.relu,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "affine": legacy.affine,
    "leakyrelu": activations.leaky_relu,
    "thresholdedrelu": activations.thresholded_relu,
    "scaledtanh": legacy.scaled_tanh,
    "hardsigmoid": activations.hard_sigmoid,
    "elu": activations.elu,
    "softsign": activations.softsign,
    "softplus": activations.softplus,
}
_RUN_LENGTHS = (16, 4, 1)
"""A sequence goes in runs of so many steps, so that three traces serve every length."""


class Activation(NamedTuple):
    name: str
    settings: tuple[tuple[str, float], ...]

    def __call__(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.name](x, **dict(self.settings))


@functools.cache
def _parameters(name: str) -> frozenset[str]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"expected an activation among {list(_ACTIVATIONS)}, got {name!r}")
    return frozenset(inspect.signature(_ACTIVATIONS[name]).parameters)


def activations_of(names: list[str], alphas: list[float], betas: list[float]) -> list[Activation]:
    """Each activation that has an alpha or a beta takes the next one in the list."""
    given, found = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        takes = _parameters(name)
        settings = [(key, left.pop(0)) for key, left in given.items() if left and key in takes]
        found.append(Activation(name, tuple(settings)))
    return found


def _blocks(x: Tensor, size: int, axis: int) -> list[Tensor]:
    return pieces(x, [size] * (x.shape[axis] // size), axis)


@dataclass(frozen=True)
class Cell:
    """Its `weights` are the hidden weight, the hidden bias, and perhaps the peepholes."""

    kind: str
    functions: tuple[Activation, ...]
    clip: float | None
    variant: bool
    """GRU's `linear_before_reset`, or LSTM's `input_forget`."""

    def _activated(self, function: int, x: Tensor) -> Tensor:
        return self.functions[function](
            x if self.clip is None else clamped(x, -self.clip, self.clip)
        )

    def _step(
        self, fed: Tensor, h: Tensor, c: Tensor, weights: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        size, recalled = h.shape[1], h @ transposed(weights[0]) + weights[1]
        if self.kind == "RNN":
            return self._activated(0, fed + recalled), c
        if self.kind == "GRU":
            keep, reset = (self._activated(0, x) for x in _blocks(fed + recalled, size, 1)[:2])
            if self.variant:
                memory = reset * _blocks(recalled, size, 1)[2]
            else:
                weight, bias = (_blocks(x, size, 0)[2] for x in weights)
                memory = (reset * h) @ transposed(weight) + bias
            return (1 - keep) * self._activated(1, _blocks(fed, size, 1)[2] + memory) + keep * h, c
        admit, emit, keep, candidate = _blocks(fed + recalled, size, 1)
        peeps = pieces(weights[2], [size] * 3, 0) if len(weights) > 2 else None
        if peeps:
            admit, keep = admit + peeps[0] * c, keep + peeps[2] * c
        admit = self._activated(0, admit)
        keep = 1 - admit if self.variant else self._activated(0, keep)
        c = keep * c + admit * self._activated(1, candidate)
        return self._activated(0, emit + peeps[1] * c if peeps else emit) * self.functions[2](c), c

    def unrolled(
        self, fed: Tensor, live: Tensor | None, h: Tensor, c: Tensor, *weights: Tensor
    ) -> list[Tensor]:
        """Every step's output, and the last states."""
        outputs = []
        for step, own in enumerate(pieces(fed, [1] * int(fed.shape[0]), 0)):
            output, new_c = self._step(own[0], h, c, weights)
            if live is None:
                h, c = output, new_c
            else:
                h, c = where(live[step], output, h), where(live[step], new_c, c)
                output = keep_where(live[step], output)
            outputs.append(reshaped(output, 1, *h.shape))
        return [concat(zeros_as(h, (0, *h.shape)), *outputs, axis=0), h, c]

    def run(
        self,
        fed: Tensor,
        h: Tensor,
        c: Tensor,
        weights: Sequence[Tensor],
        lengths: Tensor | None,
        reverse: bool,
    ) -> Sequence[Tensor]:
        """`fed` is the input's share of every step's gates."""
        steps, series = fed.shape[0], [fed]
        if lengths is not None:
            series.append(along(positions(steps, fed.device), 0, 3) < along(lengths, 1, 3))
        series = [flip(x, axes=(0,)) for x in series] if reverse else series
        if is_tracing() or not steps:
            y, h, c = self.unrolled(
                series[0], None if lengths is None else series[1], h, c, *weights
            )
        else:
            staged, runs, done = _staged(self, lengths is not None), [], 0
            while done < steps:
                count = next(length for length in _RUN_LENGTHS if length <= steps - done)
                y, h, c = staged(*(slice_axis(x, 0, done, count) for x in series), h, c, *weights)
                runs.append(y)
                done += count
            y = concat(*runs, axis=0)
        return flip(y, axes=(0,)) if reverse else y, h, c


@functools.lru_cache(maxsize=32)
def _staged(cell: Cell, has_lengths: bool) -> Staged:
    dynamic = [{1: "batch"}] * (1 + has_lengths) + [{0: "batch"}] * 2
    if has_lengths:
        return Staged(lambda *operands: cell.unrolled(*operands), dynamic, frozen=True)
    return Staged(lambda fed, *rest: cell.unrolled(fed, None, *rest), dynamic, frozen=True)
