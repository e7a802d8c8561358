"""A primitive: one operation, declared once with all of its rules."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tynx._engine.dispatch import apply, apply_many

if TYPE_CHECKING:
    from tynx._dtypes import DType
    from tynx._engine.tensor import Shape, Tensor


class Operand(Protocol):
    """What a shape rule may look at."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


Result: TypeAlias = "tuple[Shape, DType]"
GradientRule: TypeAlias = "Callable[..., Sequence[Tensor | None]]"


class Keeps(enum.Flag):
    """The values that a gradient rule reads. Indices and masks are always kept."""

    NOTHING = 0
    INPUTS = enum.auto()
    OUTPUT = enum.auto()
    OTHER_FACTOR = enum.auto()
    """Each of the first two operands, if the other one needs a gradient."""


PRIMITIVES: dict[str, Primitive] = {}


class Primitive:
    """Calling one applies it: tensors by position, settings by name.

    - `rule(*operands, **settings)` checks them and gives the result's shape and dtype, or a list of
      those if there are several `results`.
    - `gradient(g, y, needs, *operands, **settings)` is tensor code that gives one gradient per
      operand, which may still be broadcast. `y` is the result.
    - `decomposition(*operands, **settings)` is tensor code, and makes the primitive optional. It is
      also differentiated in place of a missing `gradient`, and for the operands after the first
      `differentiable`.
    - `write_back(parent, value, **settings)` gives the parent of a view after a write to the view.
    - `updates` lists the operands that the results replace, for an update that may run in place.
    """

    def __init__(
        self,
        name: str,
        rule: Callable[..., Any],
        gradient: GradientRule | None = None,
        keeps: Keeps = Keeps.NOTHING,
        *,
        decomposition: Callable[..., Any] | None = None,
        differentiable: int | None = None,
        results: int = 1,
        write_back: Callable[..., Tensor] | None = None,
        updates: tuple[int, ...] = (),
    ) -> None:
        self.name, self.rule, self.gradient = name, rule, gradient
        self.keeps_inputs = Keeps.INPUTS in keeps
        self.keeps_output = Keeps.OUTPUT in keeps
        self.keeps_other_factor = Keeps.OTHER_FACTOR in keeps
        self.decomposition, self.results = decomposition, results
        self.differentiable = 0 if gradient is None else differentiable
        self.write_back, self.updates = write_back, updates
        self._declare()

    def _declare(self) -> None:
        if self.name in PRIMITIVES:
            raise ValueError(f"the primitive {self.name!r} is already declared")
        PRIMITIVES[self.name] = self

    def __call__(self, *operands: Tensor, **settings: Any) -> Tensor:
        result: Tensor = apply(self, operands, settings)
        return result

    def many(self, *operands: Tensor, **settings: Any) -> Sequence[Tensor]:
        """Apply a primitive that has several results."""
        return apply_many(self, operands, settings)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"


def each(*rules: Callable[..., Tensor] | None) -> GradientRule:
    """A gradient rule from one `rule(g, y, *operands, **settings)` per operand."""

    def gradient(
        g: Tensor, y: Tensor, needs: Sequence[bool], *operands: Tensor, **settings: Any
    ) -> list[Tensor | None]:
        return [
            rule(g, y, *operands, **settings) if need and rule else None
            for rule, need in zip(rules, needs, strict=False)
        ]

    return gradient
