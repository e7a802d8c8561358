"""Taking the tensors out of nested containers, and putting others back."""

from __future__ import annotations

import copy
import dataclasses
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from tynx._dim import Dim
from tynx._engine.tensor import Tensor

__all__ = ["Static", "Tree", "flatten", "unflatten"]

Tree: TypeAlias = Any
"""None for a tensor, `(type, keys, children)` for a container, and a `Static` for anything else."""


class Static:
    """A value that a graph is specialised to. 1, 1.0 and True differ, as do 0.0 and -0.0."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _exact(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and bool(self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)


def _exact(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_exact, value))
    if type(value) is frozenset:
        return frozenset(map(_exact, value))
    if isinstance(value, complex | np.floating):
        return type(value), repr(value)
    if isinstance(value, Tensor):
        return Tensor, id(value)
    return type(value), value.hex() if isinstance(value, float) else value


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _parts(value: Any) -> tuple[tuple[Any, ...] | None, Any] | None:
    kind = type(value)
    if kind is tuple or kind is list or _is_record(kind):
        return None, value
    if kind is dict or kind is OrderedDict:
        return tuple(value), value.values()
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__") and not callable(value):
        return tuple(vars(value)), vars(value).values()
    return None


def flatten(value: Any, tensors: list[Tensor]) -> Tree:
    """The structure of `value`. Its tensors are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    parts = _parts(value)
    if parts is None:
        return Static(value)
    keys, children = parts
    if keys is not None:
        keys = tuple([key if type(key) is str else Static(key) for key in keys])
    return type(value), keys, tuple([flatten(child, tensors) for child in children])


def shows_all_sizes(tree: Tree) -> bool:
    """Whether no dynamic size can be hidden in an object that `unflatten` returns as it is."""
    if type(tree) is Static:
        return tree.value is None or isinstance(tree.value, int | float | str)
    return tree is None or all(map(shows_all_sizes, tree[2]))


def difference(old: Tree, new: Tree) -> str:
    """How the arguments of two calls differ, in words."""
    if type(old) is type(new) is Static:
        return (
            f"an argument changes, as from {reprlib.repr(old.value)} to {reprlib.repr(new.value)}"
        )
    if type(old) is type(new) is tuple and old[:2] == new[:2] and len(old[2]) == len(new[2]):
        return next(difference(a, b) for a, b in zip(old[2], new[2], strict=True) if a != b)
    return "the number, keys or types of its arguments change"


def unflatten(tree: Tree, tensors: Iterator[Any], size: Callable[[Any], int] | None = None) -> Any:
    """The value of a structure, around other tensors. `size` resolves a dynamic size."""
    if tree is None:
        return next(tensors)
    if type(tree) is Static:
        return size(tree.value) if size and type(tree.value) is Dim else tree.value
    kind, keys, branches = tree
    children = [unflatten(branch, tensors, size) for branch in branches]
    if keys is None:
        return kind(*children) if _is_record(kind) else kind(children)
    keys = [key.value if type(key) is Static else key for key in keys]
    if issubclass(kind, dict):
        return kind(zip(keys, children, strict=True))
    record = object.__new__(kind)
    vars(record).update(zip(keys, children, strict=True))
    return record


class ContainerWatch:
    """Notices changes to the copies of its containers that a traced function was given."""

    def __init__(self, original: Any, given: Any) -> None:
        self._pairs: list[tuple[Any, Any, Any]] = []
        self._originals: dict[int, Any] = {}
        pending = [(original, given)]
        while pending:
            mine, theirs = pending.pop()
            self._originals[id(theirs)] = mine
            if mine is not theirs and (parts := _parts(theirs)) is not None:
                if not isinstance(theirs, tuple):
                    self._pairs.append((mine, theirs, copy.copy(_contents(theirs))))
                pending += zip((_parts(mine) or parts)[1], parts[1], strict=True)

    def changed(self) -> bool:
        return any(_identities(_contents(now)) != _identities(then) for _, now, then in self._pairs)

    def copy_back(self) -> None:
        """Make the same changes to the caller's containers."""
        for original, given, _ in self._pairs:
            target, source = _contents(original), _contents(given)
            if isinstance(target, list):
                target[:] = [self._originals.get(id(item), item) for item in source]
            else:
                target.clear()
                target.update(
                    {k: self._originals.get(id(item), item) for k, item in source.items()}
                )


def _contents(container: Any) -> Any:
    return container if isinstance(container, list | dict) else vars(container)


def _identities(contents: Any) -> list[Any]:
    if isinstance(contents, list):
        return list(map(id, contents))
    return [(key, id(item)) for key, item in contents.items()]
