"""What planning needs to know about a GPU."""

from __future__ import annotations

from typing import NamedTuple

MAX_ELEMENTS = 2**31 - 1
"""Kernels count in 32 bits."""
MAX_SECONDS = 0.1
"""The longest that one launch may be estimated to take. Windows resets a GPU after 2."""
_SOFTWARE_TURNS = 50_000
_TURN_SECONDS = 2e-7


class Adapter(NamedTuple):
    kind: str
    api: str
    features: frozenset[str]
    max_buffer_bytes: int
    max_bindings: int
    shared_bytes: int
    units: int
    """How many workgroups it takes to give each of its multiprocessors one."""
    matrix_side: int
    """The side of the matrices that its matrix units multiply, if it has that feature."""
    rate: float
    """Operations a second that it surely reaches, to bound the time of a launch by."""

    @property
    def max_turns(self) -> int:
        """Of a thread's loops. Software drivers cut long ones off, and so does a watchdog."""
        return _SOFTWARE_TURNS if self.kind == "software" else int(MAX_SECONDS / _TURN_SECONDS)
