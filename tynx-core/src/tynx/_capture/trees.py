"""Taking the tensors out of nested containers, and putting others back."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tynx._dim import Dim
from tynx._engine.tensor import Tensor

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
    return type(value), parts[0], tuple([flatten(child, tensors) for child in parts[1]])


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
