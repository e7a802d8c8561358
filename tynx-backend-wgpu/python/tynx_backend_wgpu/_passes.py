"""Passes over a list of steps: fusion, dead code, and what can be prepared ahead of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import cast

from . import _values as values
from ._planner import MAX_COST, Step, Stores
from ._values import Load, Slot, Value

_MAX_DISTANCE = 64
"""How many steps apart two may be and still be fused."""


def without_dead(steps: Sequence[Step], results: Collection[Slot]) -> list[Step]:
    live, kept = set(results), []
    for step in reversed(steps):
        if not step.checks:
            step.stores = [store for store in step.stores if store[0].slot in live]
        if step.stores or step.scattered in live:
            live |= step.reads()
            kept.append(step)
    return kept[::-1]


def split_stable(steps: Sequence[Step], stable: Collection[Slot]) -> tuple[list[Step], list[Step]]:
    """The steps that depend on stable slots alone, as packing weights does, and the rest."""
    known, changing = set(stable), set[Slot]()
    for step in steps:
        reads = step.reads()
        is_steady = reads and reads <= known and not reads & changing and not step.transient
        (known if is_steady else changing).update(step.writes())
    # Only the last steps of a plan write several slots, and no other step writes those.
    ahead = [step for step in steps if step.writes() and not step.writes() & changing]
    early = set(ahead)
    return ahead, [step for step in steps if step not in early]


def _in_order(load: Load, size: int) -> bool:
    """Whether a load walks a whole slot of `size` elements from start to end."""
    return (
        values.is_row_major(load)
        and load.address.offset == 0
        and load.slot is not None
        and load.slot.count == size
    )


def _joined(producer: Step, consumer: Step) -> Stores | None:
    """The consumer's stores, computed from the producer's values instead of from memory."""
    written, stores = producer.writes(), consumer.stores
    made = {t.slot: value for t, value in producer.stores if _in_order(t, producer.size)}
    if written & consumer.writes() or any(
        isinstance(value, values.Term) and value.tables & written for _, value in stores
    ):
        return None
    loads = {load for _, value in stores for load in values.loads_of(value)}
    ours = [load for load in loads if load.slot in written]
    if not all(load.slot in made for load in ours):
        return None
    if not all(_in_order(load, consumer.size) for load in ours):
        # A consumer can walk in the producer's order instead, unless that scatters its other reads.
        order = values.memory_order(ours[0])
        others = [x for x in loads if x.slot not in written and _in_order(x, consumer.size)]
        if others or not all(
            _in_order(cast(Load, values.permute(x, order)), consumer.size) for x in ours
        ):
            return None
        stores = [
            (cast(Load, values.permute(t, order)), values.permute(v, order)) for t, v in stores
        ]

    def inline(load: Load) -> Value:
        return made.get(load.slot, load)

    return [(target, values.rewrite(value, value.shape, inline)) for target, value in stores]


def fuse(steps: Sequence[Step], max_bindings: int) -> list[Step]:
    """Fold each pointwise step into the last kernel that feeds it, as that kernel's epilogue."""
    writers = Counter(slot for step in steps for slot in step.writes())
    fused: list[Step] = []
    touched: dict[Step, tuple[set[Slot], set[Slot]]] = {}

    def absorbed(step: Step) -> bool:
        reads, writes = touched[step]
        for position in reversed(range(max(len(fused) - _MAX_DISTANCE, 0), len(fused))):
            producer = fused[position]
            needs, makes = touched[producer]
            shared = makes & reads
            if not shared or producer.size != step.size or producer.checks:
                continue
            if any(writers[slot] > 1 for slot in shared) or not (stores := _joined(producer, step)):
                continue
            stores = producer.stores + stores
            computed = [value for _, value in stores]
            if max(map(values.cost_of, computed)) > MAX_COST or len(stores) > 6:
                continue
            if values.bindings_of([*producer.operands, *computed]) + len(stores) > max_bindings:
                continue
            between = [touched[other] for other in fused[position + 1 :]]
            if any(made & (reads | writes) for _, made in between):
                # The consumer cannot move up, so the producer has to move down.
                if any((needed | made) & makes for needed, made in between):
                    continue
                fused.append(fused.pop(position))
            producer.stores = stores
            producer.name += "" if step.name in producer.name else f" + {step.name}"
            touched[producer] = (needs | reads - makes, makes | writes)
            return True
        return False

    for step in steps:
        touched[step] = (step.reads(), step.writes())
        if step.core is not None or step.checks or not absorbed(step):
            fused.append(step)
    return fused
