"""Updating a target network."""

from __future__ import annotations

from tynx._engine.state import committing, no_grad
from tynx._engine.tensor import Tensor
from tynx.nn.module import Module


@no_grad()
def soft_update_(target: Module, source: Module, tau: float) -> None:
    """Move `target`'s parameters and buffers the fraction `tau` of the way to `source`'s.

    Integer buffers are copied, and so is everything when `tau` is 1.
    """
    if not 0 <= tau <= 1:
        raise ValueError(f"soft_update: expected tau in [0, 1], got {tau}")
    old, new = (dict([*x.named_parameters(), *x.named_buffers()]) for x in (target, source))
    shared = [name for name in old if name in new and old[name].shape == new[name].shape]
    if misfits := sorted((old.keys() | new.keys()) - set(shared)):
        raise ValueError(f"soft_update: expected modules alike, but they differ in {misfits}")

    def moved(here: Tensor, there: Tensor) -> Tensor:
        blends, there = tau < 1 and here.dtype.is_floating_point, there.to(here.device)
        # This form keeps an infinite mask as it is, where a difference would make it NaN.
        return here * (1 - tau) + there * tau if blends else there.clone()

    writes = [(tensor, moved(tensor, new[name])) for name, tensor in old.items() if tau]
    with committing():
        for tensor, value in writes:
            tensor.copy_(value)


def hard_update_(target: Module, source: Module) -> None:
    """Copy `source`'s parameters and buffers into `target`'s."""
    soft_update_(target, source, 1.0)
