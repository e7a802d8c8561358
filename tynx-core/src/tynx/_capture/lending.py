"""Taking buffers out of their cells, so that a backend may overwrite them.

A buffer is given up only if nothing else refers to it once its cell is closed. A thread that comes
to a closed cell waits for the commit, so no reader ever sees a buffer that is being written.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tynx._engine.state import state_lock
from tynx._engine.tensor import Cell
from tynx.backend import Buffer

_slot: Any = vars(Cell)["buffer"]


class _ClosedCell(Cell):
    __slots__ = ()

    @property
    def buffer(self) -> Buffer:
        with state_lock:
            return _slot.__get__(self)

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        with state_lock:
            _slot.__set__(self, buffer)


def _references(buffers: list[Buffer]) -> list[int]:
    return list(map(sys.getrefcount, buffers))


# Measured, because it differs between Python versions. The two more are the cell's and the table's.
_UNSHARED = _references([object()])[0] + 2


@contextmanager
def lending(operands: list[Buffer], offers: Sequence[tuple[int, Cell]]) -> Iterator[list[int]]:
    """Close the cells, and give the positions of the operands that only they and a table hold.

    The caller holds the state lock, and binds the cells anew, with `rebind`, inside the block.
    """
    try:
        for _, cell in offers:
            cell.__class__ = _ClosedCell
        counts = _references(operands)
        yield [
            index
            for index, cell in offers
            if counts[index] == _UNSHARED and _slot.__get__(cell) is operands[index]
        ]
    finally:
        for _, cell in offers:
            cell.__class__ = Cell


rebind = _slot.__set__
"""Sets a cell's buffer, whether the cell is closed or not."""
