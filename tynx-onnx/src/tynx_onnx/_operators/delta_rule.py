"""The recurrence of linear attention: a state that fades, and is corrected at each key."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tynx import Tensor
from tynx.extend.arrays import keep_where, pieces, slice_axis, transposed, zeros_as
from tynx.extend.primitives import concat
from tynx_onnx._operators.common import constant
from tynx_onnx._operators.padding import pad

_CHUNK = 64
_TIME = 3


class Sequences(NamedTuple):
    """Each is `[batch, heads, rows, time, size]`. The rows of `q` share a state."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor | None
    """Its logarithm, for each head or for each feature of a key."""
    rate: Tensor | None

    def cut(self, count: int, size: int) -> list[Sequences]:
        parts = [[None] * count if x is None else pieces(x, _TIME, [size] * count) for x in self]
        return list(map(Sequences._make, zip(*parts, strict=True)))


def scan(sequences: Sequences, state: Tensor, keeps_states: bool) -> tuple[Tensor, list[Tensor]]:
    """The outputs, and the states: all from the first if `keeps_states`, else at least the last."""
    q, _, v, decay, _ = sequences
    length, states, outputs = q.shape[_TIME], [state], []
    if length == 0:
        return zeros_as(q, (*q.shape[:4], v.shape[4])), states
    if keeps_states or length == 1 or (decay is not None and decay.shape[4] > 1):
        parts, advance = sequences.cut(int(length), 1), _step
    else:
        # One trace serves all the lengths of as many chunks. Zeros leave the state as it is.
        count = int(-(-length // _CHUNK))
        margin = [0, count * _CHUNK - length]
        padded = Sequences._make(
            x if x is None else pad(x, margin, axes=[_TIME]) for x in sequences
        )
        parts, advance = padded.cut(count, _CHUNK), _chunk
    for part in parts:
        output, state = advance(part, state)
        outputs.append(output)
        states = [*states, state] if keeps_states else [state]
    return slice_axis(concat(*outputs, axis=_TIME), _TIME, 0, length), states


def _step(tokens: Sequences, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, update, decay, rate = tokens
    state = state if decay is None else state * transposed(decay.exp())
    update = update if rate is None else rate * (update - k @ state)
    state = state + transposed(k) * update
    return q @ state, state


def _chunk(tokens: Sequences, state: Tensor) -> tuple[Tensor, Tensor]:
    """The same steps as matrix products. The updates solve a triangular system."""
    q, k, updates, decay, rate = tokens
    decay = zeros_as(k, (*k.shape[:4], 1)) if decay is None else decay
    earlier, so_far = (constant(np.tri(_CHUNK, k=n), k, "bool") for n in (-1, 0))
    # Each sum is taken by itself: a difference of two long ones would lose a small one's digits.
    fading = keep_where(so_far, keep_where(earlier, decay).cumsum(_TIME).exp())
    from_start, to_end = decay.cumsum(_TIME).exp(), transposed(fading[..., -1:, :])
    if rate is not None:
        overlaps = rate * (k @ transposed(k)) * fading
        updates = _inverse(overlaps) @ (rate * (updates - (k * from_start) @ state))
    output = (q * from_start) @ state + ((q @ transposed(k)) * fading) @ updates
    return output, state * from_start[..., -1:, :] + transposed(k * to_end) @ updates


def _inverse(matrix: Tensor) -> Tensor:
    """That of 1 plus the part below the diagonal, by joining blocks that double in size."""
    rows, columns = np.indices((_CHUNK, _CHUNK))
    inverse, size = constant(np.eye(_CHUNK), matrix), 1
    while size < _CHUNK:
        corners = (rows // size == columns // size + 1) & (rows // size % 2 == 1)
        inverse = (
            inverse - inverse @ keep_where(constant(corners, matrix, "bool"), matrix) @ inverse
        )
        size *= 2
    return inverse
