"""Reading sizes and axes as PyTorch does."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from tynx._dim import Dim
from tynx._engine.tensor import Shape
from tynx._errors import ShapeError

Sizes: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def numpy_names(function: _Function) -> _Function:
    """Let a function take `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch's do."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            for theirs, ours in _NUMPY_NAMES.items():
                if theirs in kwargs and ours not in kwargs:
                    kwargs[ours] = kwargs.pop(theirs)
        return function(*args, **kwargs)

    return cast(_Function, call)


def as_size(size: Any) -> int:
    """An int from anything that is one. A dynamic size stays dynamic."""
    return size if type(size) is Dim else operator.index(size)  # type: ignore[return-value]


def as_shape(sizes: Sequence[Any]) -> Shape:
    """A shape from `f(2, 3)` or `f((2, 3))`."""
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list | range):
        sizes = sizes[0]
    return tuple([size if type(size) is int else as_size(size) for size in sizes])


def as_axis(dim: int, rank: int, operation: str) -> int:
    """An axis counted from the front. As in PyTorch, a 0-d tensor takes 0 and -1."""
    axis, limit = operator.index(dim), rank or 1
    if not -limit <= axis < limit:
        raise IndexError(f"{operation}: expected a dim from {-limit} to {limit - 1}, got {dim}")
    return axis % limit


def as_axes(dim: Axes, rank: int, operation: str) -> Shape:
    """Sorted, distinct axes. None and the empty tuple mean all of them."""
    dims = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
    axes = sorted(as_axis(each, rank, operation) for each in dims)
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{operation}: expected each dim once, got {dim}")
    return tuple(axes) if axes and rank else tuple(range(rank))
