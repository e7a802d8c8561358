"""The table of operators: for each domain, name and opset, the tensor code that it lowers to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._operators._binding.signature import Signature

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """One operator, over a range of opsets. `lowers` describes the fields."""

    function: Callable[..., Any]
    op_type: str
    domain: str = ""
    since: int = 1
    until: int | None = None
    gradient: bool | tuple[int, ...] = True
    eager: bool | Callable[[OnnxNode], bool] = False
    moves: bool = False
    ignores: Collection[str] = ()
    by_user: bool = False

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function)

    def covers(self, opset: int) -> bool:
        return self.since <= opset and (self.until is None or opset < self.until)

    def passes_gradient(self, position: int) -> bool:
        """Whether a gradient can reach this input, if it and an output are floats."""
        declared = self.signature.input(position)
        if declared is None or declared.reads:
            return False
        return self.gradient if isinstance(self.gradient, bool) else position in self.gradient


_LOWERINGS: dict[tuple[str, str], list[Lowering]] = {}


def _add(lowering: Lowering) -> None:
    versions = _LOWERINGS.setdefault((lowering.domain, lowering.op_type), [])
    # A user's come first, even if the built-in ones are imported later.
    versions.insert(0 if lowering.by_user else sum(each.by_user for each in versions), lowering)


def lowers(
    op_type: str,
    *,
    domain: str = "",
    since: int = 1,
    until: int | None = None,
    gradient: bool | tuple[int, ...] = True,
    eager: bool | Callable[[OnnxNode], bool] = False,
    moves: bool = False,
    ignores: Collection[str] = (),
) -> Callable[[_Function], _Function]:
    """Register a built-in lowering, for opsets from `since` up to but not including `until`.

    - `gradient`: False if none passes through it, or the positions of the inputs that get one.
    - `eager`: its results' shapes depend on its inputs' values, so it runs outside any capture.
      A function says for which nodes that holds.
    - `moves`: it only rearranges or compares elements, so it also serves strings and narrow types.
    - `ignores`: attributes that cannot change its result.
    """

    def register(function: _Function) -> _Function:
        _add(Lowering(function, op_type, domain, since, until, gradient, eager, moves, ignores))
        return function

    return register


def register_operator(
    op_type: str, domain: str = "", *, since: int = 1, eager: bool = False
) -> Callable[[_Function], _Function]:
    """Define an ONNX operator as tensor code, for every model that is loaded afterwards.

        @tynx.onnx.register_operator("ScaledTanh", domain="com.example")
        def scaled_tanh(x, *, alpha=1.0):
            return alpha * x.tanh()

    Positional parameters are the node's inputs, and keyword-only ones its attributes. An input
    arrives as a Tensor, unless it is annotated `int`, `float`, `list[int]` or `list[float]`.
    Return a Tensor, or a tuple for several outputs. Gradients follow from the code.

    `since` is the first opset of `domain` that the function serves. Pass `eager=True` if it reads
    a tensor's values. The latest registration wins, also over tynx's own operators.
    """
    if not isinstance(op_type, str):
        raise TypeError(
            'expected the operator\'s name, as in @register_operator("MyOp", "my.domain")'
        )
    domain = "" if domain == "ai.onnx" else domain

    def register(function: _Function) -> _Function:
        lowering = Lowering(function, op_type, domain, since, eager=eager, by_user=True)
        lowering.signature  # noqa: B018  (a bad annotation is reported now, not at some load)
        _add(lowering)
        return function

    return register


def find(domain: str, op_type: str, opset: int) -> Lowering | None:
    for lowering in _LOWERINGS.get((domain, op_type), ()):
        if lowering.covers(opset):
            return lowering
    return None


def all_lowerings() -> Iterator[Lowering]:
    for _, versions in sorted(_LOWERINGS.items()):
        yield from sorted(versions, key=lambda lowering: lowering.since)


def has_lowering(domain: str, op_type: str, opset: int) -> bool:
    return find(domain, op_type, opset) is not None
