"""The bounded caches of graphs, and the lock under which one is filled."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, TypeVar

MAX_SIGNATURES = 64
MAX_GRAPHS_PER_SIGNATURE = 8

_Cache = TypeVar("_Cache", bound=dict[Any, Any])


def remember(cache: dict[Any, list[Any]], key: Any, item: Any) -> None:
    """Add to a bounded cache of lists. The signature added to longest ago goes first."""
    cache[key] = [item, *cache.pop(key, ())][:MAX_GRAPHS_PER_SIGNATURE]
    while len(cache) > MAX_SIGNATURES:
        del cache[next(iter(cache))]


def with_room(cache: _Cache) -> _Cache:
    """The cache, or once it is full a copy of its newer half. This needs no lock."""
    if len(cache) < MAX_SIGNATURES:
        return cache
    return type(cache)(list(cache.items())[MAX_SIGNATURES // 2 :])


class ForkSafeLock:
    """A re-entrant lock that a forked child finds free if a thread that it lacks was holding it."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks() -> None:
    for each in _locks:
        if not each._lock._is_owned():
            each._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
