"""Values that depend only on weights, computed once and kept until a weight changes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from tynx._capture.builder import SMALL, settings_key
from tynx._capture.evaluation import compute
from tynx._capture.host_calls import HostCall
from tynx._capture.program import Op, Value, used_values
from tynx._devices import Device
from tynx._dim import is_dynamic
from tynx._engine.tensor import Cell
from tynx._primitives.movement import expand
from tynx.backend import Buffer

_MAX_GROWTH = 8
"""Unpacking 4-bit weights is worth keeping; an outer product is cheaper to redo than to store."""


class _Recipe:
    """One way of deriving a value. Graphs that derive a value alike share its recipe."""

    __slots__ = ("__weakref__", "cached", "cells", "parts")

    def __init__(self, parts: object, cells: frozenset[Cell]) -> None:
        self.parts = parts
        """What the key names by id, kept alive so that no id is reused."""
        self.cells = cells
        self.cached: tuple[Any, Buffer] = (None, None)


_recipes: weakref.WeakValueDictionary[Any, _Recipe] = weakref.WeakValueDictionary()


def _recipe(key: Any, parts: object, cells: frozenset[Cell]) -> _Recipe:
    return _recipes.setdefault(key, _Recipe(parts, cells))


def _constant_recipe(value: Value, device: Device) -> _Recipe:
    assert value.array is not None
    elements = value.array.tobytes() if value.array.size <= SMALL else id(value.array)
    return _recipe((device, value.shape, value.dtype, elements), value.array, frozenset())


def _is_worth_keeping(op: Op) -> bool:
    if op.primitive is expand or type(op.primitive) is HostCall:
        return False
    if any(map(is_dynamic, op.settings.values())):
        return False
    limit = _MAX_GROWTH * sum(math.prod(value.shape) for value in op.inputs) + SMALL
    return all(math.prod(value.shape) <= limit for value in op.outputs)


class Derived:
    """The values of a program that depend only on constants and on slots that it doesn't write."""

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[Value],
        slots: Mapping[Value, Cell],
        device: Device,
    ) -> None:
        recipes = {
            value: _recipe(id(cell), cell, frozenset([cell])) for value, cell in slots.items()
        }
        remaining = []
        for op in ops:
            if all(v in recipes or v.array is not None for v in op.inputs) and _is_worth_keeping(
                op
            ):
                parts = [recipes.get(v) or _constant_recipe(v, device) for v in op.inputs]
                cells = frozenset[Cell]().union(*(part.cells for part in parts))
                how = device, op.primitive, settings_key(op.settings), tuple(map(id, parts))
                for index, value in enumerate(op.outputs):
                    recipes[value] = _recipe((how, index), parts, cells)
            else:
                remaining.append(op)
        self.values = [v for v in used_values(remaining, outputs) if v in recipes and v.op]
        self._recipes = [recipes[value] for value in self.values]
        needed = frozenset[Cell]().union(*(recipe.cells for recipe in self._recipes))
        self._slots = {value: cell for value, cell in slots.items() if cell in needed}
        self.cells = list(self._slots.values())
        self.cached: tuple[list[int] | None, list[Buffer]] = (None if self.values else [], [])
        """The versions of `cells`, and the buffers of `values` at those versions."""
        self._device = device

    def update(self, versions: list[int], buffers: Sequence[Buffer]) -> list[Buffer]:
        """The buffers of `values`, given one snapshot of `cells`."""
        self.cached = None, []
        version_of = dict(zip(self.cells, versions, strict=True))
        stamps = [{cell: version_of[cell] for cell in recipe.cells} for recipe in self._recipes]
        entries = [recipe.cached for recipe in self._recipes]
        stale = [i for i, entry in enumerate(entries) if entry[0] != stamps[i]]
        given = dict(zip(self._slots, buffers, strict=True))
        fresh = compute([self.values[i] for i in stale], given, {}, self._device)
        for i, buffer in zip(stale, fresh, strict=True):
            entries[i] = self._recipes[i].cached = stamps[i], buffer
        results = [buffer for _, buffer in entries]
        self.cached = versions, results
        return results
