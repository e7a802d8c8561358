"""The shapes that a graph takes, with a symbol for each size that varies."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tynx._dim import SizeScope, evaluate, hint
from tynx._engine.tensor import Shape

DynamicAxes = Sequence[Mapping[int, Hashable]]
"""For each argument, a name for each axis whose size varies. Axes of one name share a symbol."""


def varying_axes(calls: Sequence[Sequence[Shape]]) -> DynamicAxes:
    """The axes whose sizes differ among these calls. Those that always agree share a name."""
    return [
        {axis: sizes for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
        for shapes in zip(*calls, strict=True)
    ]


class ShapePattern:
    """These shapes, and all that differ from them only along the `dynamic` axes."""

    def __init__(self, shapes: Sequence[Shape], dynamic: DynamicAxes) -> None:
        self._origins: dict[str, tuple[int, int]] = {}
        named: dict[Hashable, list[tuple[int, str]]] = {}

        def symbol(name: Hashable, position: int, axis: int) -> str:
            size, others = shapes[position][axis], named.setdefault(name, [])
            found = next((other for value, other in others if value == size), None)
            if found is None:
                found = f"s{len(self._origins)}"
                self._origins[found] = position, axis
                others.append((size, found))
            return found

        def entries(position: int, shape: Shape) -> tuple[int | str, ...]:
            axes = dynamic[position] if position < len(dynamic) else {}
            return tuple(
                [symbol(axes[a], position, a) if a in axes else int(n) for a, n in enumerate(shape)]
            )

        self.entries = tuple([entries(position, shape) for position, shape in enumerate(shapes)])
        self._ranks = list(map(len, shapes))
        self._formula = "".join(f"({''.join(f'{n},' for n in each)})," for each in self.entries)

    def symbols(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The value of each symbol, for shapes that fit."""
        return {name: shapes[position][axis] for name, (position, axis) in self._origins.items()}

    def match(self, shapes: tuple[Shape, ...]) -> dict[str, int] | None:
        """The value of each symbol, or None if the shapes do not fit."""
        if list(map(len, shapes)) != self._ranks:
            return None
        sizes = self.symbols(shapes)
        return sizes if evaluate(self._formula or "()", sizes) == shapes else None

    def reading(self, expression: str) -> str:
        """Source for a function from arrays to an expression of symbols, or None at other ranks."""
        reads = (f"({name} := x[{i}].shape[{axis}])," for name, (i, axis) in self._origins.items())
        has_ranks = f"[array.ndim for array in x] == {self._ranks}"
        return f"lambda x: ({''.join(reads)} {expression},)[-1] if {has_ranks} else None"

    def in_scope(self, scope: SizeScope, sizes: Mapping[str, int]) -> list[Shape]:
        """The shapes in new symbols of a trace, whose values there are `sizes`."""
        dims: dict[Any, Any] = {name: scope.symbol(hint(size)) for name, size in sizes.items()}
        return [tuple([dims.get(size, size) for size in each]) for each in self.entries]
