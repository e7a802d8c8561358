"""The conditions, besides its signature, under which a graph does what its function would."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from typing import Any


class Guards:
    """Attributes that must be the same objects, and readings that must be equal."""

    __slots__ = ("_expected", "_names", "_owners", "_settled", "values")

    def __init__(self) -> None:
        self._owners: list[object] = []
        self._names: list[str] = []
        self._expected: list[object] = []
        self._settled: set[tuple[int, str]] = set()
        self.values: list[tuple[Callable[[], Any], Any]] = []

    def add(self, owner: object, name: str) -> None:
        """Guard an attribute, unless it is guarded or the function itself has set it."""
        if (id(owner), name) not in self._settled:
            self.exempt(owner, name)
            self._owners.append(owner)
            self._names.append(name)
            self._expected.append(getattr(owner, name))

    def exempt(self, owner: object, name: str) -> None:
        """The caller must keep `owner` alive, so that its id is not reused."""
        self._settled.add((id(owner), name))

    def include(self, other: Guards) -> None:
        """Take on guards that hold now."""
        for owner, name in zip(other._owners, other._names, strict=True):
            self.add(owner, name)
        self.values += other.values

    def hold(self) -> bool:
        if not all(map(is_, map(getattr, self._owners, self._names), self._expected)):
            return False
        return not self.values or all(read() == expected for read, expected in self.values)
