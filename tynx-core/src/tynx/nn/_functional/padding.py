"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

from tynx._dim import same, size_max
from tynx._engine.composites import composite
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._ops.arguments import as_shape
from tynx._ops.arithmetic import where
from tynx._primitives import movement
from tynx._primitives.indexing import take
from tynx._primitives.sources import fit, positions


def _constant(x: Tensor, before: Shape, after: Shape, value: float) -> Tensor:
    added = [tuple([size_max(n, 0) for n in side]) for side in (before, after)]
    padded = movement.pad(x, before=added[0], after=added[1], value=fit(value, x.dtype))
    if same(added, (before, after)):
        return padded
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    return movement.unpad(padded, tuple([size_max(-n, 0) for n in before]), shape)


def _sources(mode: str, at: Tensor, size: int, before: int, after: int) -> Tensor:
    """The element that each position from `-before` to `size + after` copies."""
    if mode == "replicate":
        return at.clamp(0, size - 1)
    limit = size - (mode == "reflect")
    if before > limit or after > limit:
        raise ShapeError(
            f"pad: expected {mode} padding of at most {limit} for an axis of size {size}, got "
            f"{before} and {after}"
        )
    return at % size if mode == "circular" else where(at < size, at.abs(), 2 * limit - at)


@composite
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad by (before, after) pairs, starting from the last axis. A negative amount crops.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    amounts, rank = as_shape((pad,)), len(input.shape)
    if len(amounts) % 2 or len(amounts) > 2 * rank:
        raise ShapeError(f"pad: expected up to {rank} pairs for shape {input.shape}, got {pad}")
    amounts += (0,) * (2 * rank - len(amounts))
    before, after = amounts[::2][::-1], amounts[1::2][::-1]
    if mode == "constant":
        return _constant(input, before, after, 0 if value is None else value)
    if mode not in ("reflect", "replicate", "circular") or value:
        raise ValueError(
            'pad: expected the mode "constant", or without a value "reflect", "replicate" or '
            f'"circular"; got {mode!r}'
        )
    x = input.clone()
    for axis, (size, first, last) in enumerate(zip(input.shape, before, after, strict=True)):
        if not same((first, last), (0, 0)):
            if mode == "circular" and (first < 0 or last < 0):
                raise ShapeError(f"pad: expected no negative amount in circular mode, got {pad}")
            at = positions(first + size + last, x.device) - first
            x = take(x, _sources(mode, at, size, first, last), axis=axis)
    return x
