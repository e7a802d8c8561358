"""The kernel of a step that only has stores."""

from __future__ import annotations

from .._planner import VECTOR_THRESHOLD, Stores
from .._source import Launch, Source
from . import ceil_div

_THREADS = 256


def pointwise(source: Source, stores: Stores, size: int) -> Launch:
    width = 4 if size % 4 == 0 and size >= VECTOR_THRESHOLD else 1
    source.storer(stores, width == 4, None)
    main = f"""
        let i = (group * {_THREADS}u + thread) * {width}u;
        if (i < {source.parameter(size)}) {{ store(i); }}"""
    return source.launch(_THREADS, ceil_div(size, width * _THREADS), main)
