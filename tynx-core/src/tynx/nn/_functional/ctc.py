"""Connectionist temporal classification (Graves et al., ICML 2006)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.arithmetic import where
from tynx._ops.creation import as_tensor
from tynx._ops.shapes import stack
from tynx._ops.validation import checked
from tynx._primitives.elementwise import keep_where, widened
from tynx._primitives.sources import positions
from tynx.nn._functional.loss import reduced
from tynx.nn._functional.padding import pad

_IMPOSSIBLE = -1e30
"""Stands for log 0. With -inf, the gradients of states that cannot be reached would be NaN."""


def _states(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Each target's labels, with a blank before, between and after them."""
    if targets.ndim == 1:  # The targets are joined end to end.
        offsets = positions(targets.shape[0], targets.device)
        places = (lengths.cumsum(0) - lengths).unsqueeze(1) + offsets
        targets = targets[keep_where(offsets < lengths.unsqueeze(1), places)]
    inside = positions(targets.shape[1], targets.device) < lengths.unsqueeze(1)
    labels = keep_where(inside, targets.long(), blank)
    return pad(pad(labels.unsqueeze(2), (1, 0), value=blank).flatten(1), (0, 1), value=blank)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of each target, over all alignments with (steps, batch, classes).

    "mean" first divides each loss by its target's length.
    """
    scores = widened(log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs)
    steps, lengths = (
        as_tensor(each, _dtypes.int64, scores.device).ravel()
        for each in (input_lengths, target_lengths)
    )
    if scores.ndim != 3 or not steps.shape == lengths.shape == scores.shape[1:2]:
        raise ShapeError(
            "ctc_loss: expected (steps, batch, classes) and two lengths for each sample, got "
            f"shapes {log_probs.shape}, {steps.shape} and {lengths.shape}"
        )
    fits = (
        (steps >= 0) & (steps <= scores.shape[0]) & (lengths >= 0) & (lengths <= targets.shape[-1])
    )
    lengths = checked(lengths, fits.all(), "ctc_loss: expected lengths that fit the tensors")
    states = _states(targets.to(scores.device), lengths, blank)
    may_skip = states != pad(states, (2, 0), value=blank)[:, :-2]
    emissions = scores.gather(2, states.expand(scores.shape[0], -1, -1)).clamp(min=_IMPOSSIBLE)
    # Before the first step, all the probability is on the first blank.
    order = positions(states.shape[1], scores.device)
    paths = keep_where(order == 0, scores.new_zeros(states.shape), _IMPOSSIBLE)
    for step, emitted in enumerate(emissions.unbind()):
        padded = pad(paths, (2, 0), value=_IMPOSSIBLE)
        sources = paths, padded[:, 1:-1], keep_where(may_skip, padded[:, :-2], _IMPOSSIBLE)
        paths = where(steps.unsqueeze(1) > step, stack(sources).logsumexp(0) + emitted, paths)
    remaining = 2 * lengths.unsqueeze(1) - order
    losses = -keep_where((remaining == 0) | (remaining == 1), paths, _IMPOSSIBLE).logsumexp(1)
    losses = keep_where(~(losses > -_IMPOSSIBLE / 2), losses, 0 if zero_infinity else math.inf)
    if reduction == "mean":
        losses = losses / lengths.clamp(min=1)
    return reduced(losses.reshape(log_probs.shape[1:-1]), reduction).to(log_probs.dtype)
